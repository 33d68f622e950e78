# Qwen2.5-0.5B, with its size's settings. SFT starts from the base model, the other stages from the Instruct one.
path: Qwen/Qwen2.5-0.5B-Instruct
shape:  # Source: Lightning-AI/litgpt @26857050
  family: qwen2
  parameters: 494032768
  hidden_size: 896
  layers: 24
  heads: 14
  kv_heads: 2
  head_dim: 64
  intermediate_size: 4864
  vocab_size: 151936
  max_positions: 32768
  tied_embeddings: true
  biases: qkv
stages:
  sft:
    model: {path: Qwen/Qwen2.5-0.5B, template: chatml}

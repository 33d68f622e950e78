# Qwen2.5-7B, with its size's settings. SFT starts from the base model, the other stages from the Instruct one.
path: Qwen/Qwen2.5-7B-Instruct
shape:  # Source: Lightning-AI/litgpt @26857050
  family: qwen2
  parameters: 7615616512
  hidden_size: 3584
  layers: 28
  heads: 28
  kv_heads: 4
  head_dim: 128
  intermediate_size: 18944
  vocab_size: 152064
  max_positions: 131072
  biases: qkv
stages:
  sft:
    model: {path: Qwen/Qwen2.5-7B, template: chatml}

# Llama-3.2-3B, with its size's settings. SFT starts from the base model, the other stages from the Instruct one.
path: meta-llama/Llama-3.2-3B-Instruct
shape:  # Source: Lightning-AI/litgpt @26857050
  family: llama
  parameters: 3212749824
  hidden_size: 3072
  layers: 28
  heads: 24
  kv_heads: 8
  head_dim: 128
  intermediate_size: 8192
  vocab_size: 128256
  max_positions: 131072
  tied_embeddings: true
stages:
  sft:
    model: {path: meta-llama/Llama-3.2-3B, template: llama3}

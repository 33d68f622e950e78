# Llama 2 7B, with its size's settings. Run sft first, and give later stages that run as model.path.
path: meta-llama/Llama-2-7b-hf
template: zephyr
shape:  # Source: Lightning-AI/litgpt @26857050
  family: llama
  parameters: 6738415616
  hidden_size: 4096
  layers: 32
  heads: 32
  kv_heads: 32
  head_dim: 128
  intermediate_size: 11008
  vocab_size: 32000
  max_positions: 4096

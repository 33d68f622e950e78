# Llama 2 13B, with its size's settings. Run sft first, and give later stages that run as model.path.
path: meta-llama/Llama-2-13b-hf
template: zephyr
shape:  # Source: Lightning-AI/litgpt @26857050
  family: llama
  parameters: 13015864320
  hidden_size: 5120
  layers: 40
  heads: 40
  kv_heads: 40
  head_dim: 128
  intermediate_size: 13824
  vocab_size: 32000
  max_positions: 4096

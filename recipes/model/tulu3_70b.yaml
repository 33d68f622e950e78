# Tulu 3 70B. SFT starts from Llama 3.1, the other stages from the published SFT model.
# Settings: allenai/open-instruct @3dd7a07da, docs/tulu3.md.
path: allenai/Llama-3.1-Tulu-3-70B-SFT
shape:  # Source: Lightning-AI/litgpt @26857050
  family: llama
  parameters: 70553706496
  hidden_size: 8192
  layers: 80
  heads: 64
  kv_heads: 8
  head_dim: 128
  intermediate_size: 28672
  vocab_size: 128256
  max_positions: 131072
stages:
  all:
    data: tulu3_70b_preferences
    train: {schedule: linear, max_length: 2048}
  sft:
    model: {path: meta-llama/Llama-3.1-70B, template: tulu}
    data: tulu3_sft
    train: {epochs: 2, max_length: 4096, warmup_ratio: 0.03, seed: 456}
  dpo:
    loss: {type: sigmoid_norm, beta: 5}  # This beta belongs with length normalisation.

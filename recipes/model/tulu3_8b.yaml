# Tulu 3 8B. SFT starts from Llama 3.1, the other stages from the published SFT model.
# Settings: allenai/open-instruct @3dd7a07da, docs/tulu3.md.
path: allenai/Llama-3.1-Tulu-3-8B-SFT
shape:  # Source: Lightning-AI/litgpt @26857050
  family: llama
  parameters: 8030261248
  hidden_size: 4096
  layers: 32
  heads: 32
  kv_heads: 8
  head_dim: 128
  intermediate_size: 14336
  vocab_size: 128256
  max_positions: 131072
stages:
  all:
    data: tulu3_8b_preferences
    train: {schedule: linear, max_length: 2048}
  sft:
    model: {path: meta-llama/Llama-3.1-8B, template: tulu}
    data: tulu3_sft
    train: {epochs: 2, max_length: 4096, warmup_ratio: 0.03, seed: 123}
    full: {train: {lr: 5.0e-6}}
  reward:
    train: {global_batch: 256, warmup_ratio: 0.0, adam_epsilon: 1.0e-5}
  dpo:
    loss: {type: sigmoid_norm, beta: 5}  # This beta belongs with length normalisation.

# OPT-350m. Reward settings: huggingface/trl @e90e8d91d, examples/scripts/reward_modeling.py.
path: facebook/opt-350m
template: zephyr
shape:  # Source: copies of the model's config.json
  family: opt
  parameters: 331196416
  hidden_size: 1024
  layers: 24
  heads: 16
  kv_heads: 16
  head_dim: 64
  intermediate_size: 4096
  vocab_size: 50272
  max_positions: 2048
  tied_embeddings: true
  mlp: plain
  biases: all
  embedding_dim: 512
stages:
  reward:
    data: hh
    train: {global_batch: 1024, max_length: 512}
    full: {train: {lr: 1.41e-5}}

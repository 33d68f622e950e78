# OPT-13B, with its size's settings.
path: facebook/opt-13b
template: zephyr
shape:  # Source: a copy of the model's config.json
  family: opt
  parameters: 12853473280
  hidden_size: 5120
  layers: 40
  heads: 40
  kv_heads: 40
  head_dim: 128
  intermediate_size: 20480
  vocab_size: 50272
  max_positions: 2048
  tied_embeddings: true
  mlp: plain
  biases: all

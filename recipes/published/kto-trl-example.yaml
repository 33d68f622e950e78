defaults: [shared/rows@_here_, _self_]
title: TRL's KTO example
source: huggingface/trl @e90e8d91d, examples/scripts/kto.py
hardware: 1 GPU of a type not stated
recipe:
  stage: kto
  method: full
  model.path: trl-lib/qwen1.5-1.8b-sft
  # Source: copies of Qwen1.5-1.8B's config values.
  model.shape: {family: qwen2, parameters: 1836828672, hidden_size: 2048, layers: 24, heads: 16, kv_heads: 16,
    head_dim: 128, intermediate_size: 5504, vocab_size: 151936, max_positions: 32768, biases: qkv}
  data: kto_mix
  train: {global_batch: 16, lr: 1.0e-5}
  loss: {desirable_weight: 1.0, undesirable_weight: 1.0}
ours: [train.max_length, train.max_prompt_length, train.weight_decay]

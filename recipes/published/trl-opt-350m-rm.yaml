defaults: [shared/rows@_here_, _self_]
title: TRL's reward-model example
source: huggingface/trl @e90e8d91d, examples/scripts/reward_modeling.py
hardware: 1 GPU of a type not stated
recipe:
  stage: reward
  method: full
  model: opt_350m
  model.template: raw
  data.overlong: drop
  train: {warmup_ratio: 0.0, dropout: true}
ours: [train.weight_decay, train.dropout]
notes:
  - The example sets no mixed precision; `hw.precision=fp32` does the same. It leaves OPT's dropout as it finds it.

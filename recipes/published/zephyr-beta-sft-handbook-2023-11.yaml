defaults: [shared/stream@_here_, _self_]
title: Zephyr-7B-beta SFT, handbook of November 2023
source: huggingface/alignment-handbook @4c6226b, recipes/zephyr-7b-beta
hardware: 8 x A100 80GB
recipe:
  stage: sft
  method: full
  model: zephyr
  data.system: ''
  train: {global_batch: 512, warmup_ratio: 0.0}
ours: [train.weight_decay, data.system]

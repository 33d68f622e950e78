defaults: [shared/stream@_here_, _self_]
title: Zephyr-7B-beta SFT, handbook of January 2024
source: huggingface/alignment-handbook @f0ffa0d, recipes/zephyr-7b-beta; the result from a model card titled zephyr-7b-sft-full
hardware: 8 x A100 80GB
recipe:
  stage: sft
  method: full
  model: zephyr
  data.system: ''
ours: [train.weight_decay]
results:
  - {name: Held-out loss, value: 0.9353, figure: loss}
notes:
  - That model card reports 1,090 steps, and may be of a later run with the same settings.

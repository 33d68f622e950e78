defaults: [shared/stream@_here_, _self_]
title: Zephyr-7B-beta SFT with LoRA, handbook of November 2023
source: huggingface/alignment-handbook @4c6226b, recipes/zephyr-7b-beta
hardware: 1 x RTX 4090
recipe:
  stage: sft
  method: lora
  model: zephyr
  data.system: ''
  train: {global_batch: 512, lr: 2.0e-5, warmup_ratio: 0.0}
  lora: {r: 64, alpha: 16, dropout: 0.1, targets: [q_proj, k_proj, v_proj, o_proj]}
ours: [train.weight_decay, data.system]

defaults: [shared/pairs@_here_, _self_]
title: Zephyr-7B-beta DPO with LoRA, handbook of November 2023
source: huggingface/alignment-handbook @4c6226b, recipes/zephyr-7b-beta
hardware: 1 x RTX 4090
after: [zephyr-beta-sft-lora-2023-11]
recipe:
  stage: dpo
  method: lora
  model: zephyr
  model.path: alignment-handbook/zephyr-7b-sft-lora
  data.system: ''
  train: {global_batch: 64, lr: 5.0e-7, schedule: linear, epochs: 3, optimizer: rmsprop}
  loss.beta: 0.1
  lora: {r: 64, alpha: 16, dropout: 0.1, targets: [q_proj, k_proj, v_proj, o_proj]}
ours: [train.weight_decay, data.system]
deviations:
  data.path: UltraFeedback's labels were corrected after this run, so today's data set is not the one that it used

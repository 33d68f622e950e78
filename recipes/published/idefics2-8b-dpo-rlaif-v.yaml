defaults: [shared/pairs@_here_, _self_]
title: Idefics2 8B DPO on RLAIF-V
source: huggingface/blog @0967b4d, dpo_vlm.md
hardware: 1 GPU of 80 GB
recipe:
  stage: dpo
  method: lora
  model: idefics2_8b
  data: rlaif_v
  images: {train: [language, connector, tower], processor: {do_image_splitting: false}, max_side: 490, per_row: 1}
  train: {global_batch: 64, lr: 5.0e-5, schedule: linear, warmup_ratio: 0.0}
  lora: {r: 16, alpha: 16}
ours: [train.lr, train.schedule, train.warmup_ratio, train.max_length, train.max_prompt_length, train.weight_decay,
  loss.beta, lora.alpha, lora.dropout]
results:
  - {name: AMBER accuracy, value: 85.9}
  - {name: AMBER F1, value: 89.4}
notes:
  - The post names no rank. Rank 16 on every linear layer of all three parts gives the 55,348,736 trainable parameters
    that it prints.
  - The starting model has an AMBER accuracy of 85.8, so the run shows how images are trained on more than what that gains.

defaults: [shared/mezo@_here_, _self_]
title: MeZO on LoRA adapters of OPT-13B, for SST-2
recipe:
  stage: sft
  method: mezo
  mezo.lora: true
  adapter: {train: {lr: 5.0e-5}, mezo: {eps: 1.0e-2}}
  lora: {r: 8, targets: [q_proj, v_proj]}
ours: [train.weight_decay, lora.dropout]
notes:
  - The authors also tried a learning rate of 1e-4.

defaults: [shared/mezo@_here_, _self_]
title: MeZO on all weights of OPT-13B, for SST-2
recipe:
  stage: sft
  method: mezo
  mezo.eval_steps: 4000
  full: {train: {lr: 1.0e-7}, mezo: {eps: 1.0e-3}}
notes:
  - The authors also tried a learning rate of 1e-6. Their best variant came within a point of Adam on 7 of 11 tasks.

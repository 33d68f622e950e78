defaults: [shared/simpo@_here_, _self_]
title: SimPO on Zephyr's SFT model
after: [zephyr-beta-sft-handbook-2024]
recipe:
  model: zephyr
  data.system: ''
  train: {lr: 3.0e-7, max_prompt_length: 512}
  loss: {beta: 2.0, gamma_beta_ratio: 0.8}
results:
  - {name: AlpacaEval 2 length-controlled win %, value: 21.4}
  - {name: AlpacaEval 2 win %, value: 20.8}
  - {name: Arena-Hard win %, value: 16.6}
notes:
  - On AlpacaEval 2, length-controlled, the authors report 8.4 for the SFT model and 15.1 for DPO from it.

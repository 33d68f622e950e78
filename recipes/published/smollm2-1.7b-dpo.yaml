defaults: [shared/smollm2_dpo@_here_, _self_]
title: SmolLM2-1.7B DPO
after: [smollm2-1.7b-sft]
recipe:
  stage: dpo
  method: full
  model: smollm2_1_7b
results:
  - {name: MT-Bench, value: 6.13}
  - {name: IFEval, value: 56.7}

defaults: [shared/smollm2_dpo@_here_, _self_]
title: SmolLM2-360M DPO
after: [smollm2-360m-sft]
recipe:
  stage: dpo
  method: full
  model: smollm2_360m
results:
  - {name: MT-Bench, value: 3.66}
  - {name: IFEval, value: 41.0}

defaults: [shared/tulu_dpo@_here_, _self_]
title: Tulu 3 70B DPO
hardware: 64 GPUs of a type not stated, with offload
after: [tulu3-70b-sft]
recipe:
  stage: dpo
  method: full
  model: tulu3_70b
results:
  - {name: Average of Tulu's suite, value: 75.9}
  - {name: AlpacaEval 2 length-controlled win %, value: 49.6}
  - {name: IFEval, value: 82.6}
  - {name: GSM8K, value: 93.5}

defaults: [shared/tulu_sft@_here_, _self_]
title: Tulu 3 8B SFT
hardware: 64 x H100
recipe:
  stage: sft
  method: full
  model: tulu3_8b
results:
  - {name: Average of Tulu's suite, value: 60.4}
  - {name: AlpacaEval 2 length-controlled win %, value: 12.4}
  - {name: IFEval, value: 72.8}
  - {name: GSM8K, value: 76.2}

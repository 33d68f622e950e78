defaults: [shared/smollm2_sft@_here_, _self_]
title: SmolLM2-360M SFT
recipe:
  stage: sft
  method: full
  model: smollm2_360m
  full: {model: {tokenizer: HuggingFaceTB/SmolLM2-360M-Instruct, template: null}}

defaults: [shared/smollm2_sft@_here_, _self_]
title: SmolLM2-135M SFT
recipe:
  stage: sft
  method: full
  model: smollm2_135m
  full: {model: {tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct, template: null}}

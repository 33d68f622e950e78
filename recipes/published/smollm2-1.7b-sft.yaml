defaults: [shared/smollm2_sft@_here_, _self_]
title: SmolLM2-1.7B SFT
recipe:
  stage: sft
  method: full
  model: smollm2_1_7b
  full: {model: {tokenizer: HuggingFaceTB/SmolLM2-1.7B-Instruct, template: null}}

defaults: [shared/stream@_here_, _self_]
title: Zephyr-7B-Gemma SFT
source: huggingface/alignment-handbook @ff618a4, recipes/zephyr-7b-gemma
hardware: 8 GPUs of 80GB
recipe:
  stage: sft
  method: full
  model: zephyr_gemma
  model.tokenizer: philschmid/gemma-tokenizer-chatml
ours: [train.weight_decay, data.system]
deviations:
  model.template: the original's also wrote EOS after the last turn's end marker

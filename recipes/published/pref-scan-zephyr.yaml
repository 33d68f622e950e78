defaults: [shared/pairs@_here_, _self_]
title: The comparison of DPO, IPO and KTO on Zephyr, at DPO's best beta
source: huggingface/alignment-handbook @cbcb3f6, recipes/pref_align_scan; huggingface/blog @062647c, pref-tuning.md
hardware: 8 GPUs of a type not stated
after: [zephyr-beta-sft-handbook-2024]
recipe:
  stage: dpo
  method: full
  model: zephyr
  data.system: ''
  train.max_length: 512
ours: [train.max_length, train.weight_decay, data.system]
deviations:
  train.max_length: the original left it unset, and TRL then took 512, the same as the prompt limit; here a long prompt
    gives up to half of the row to its answer
notes:
  - "The scan also ran IPO and nine other betas: add `--multirun loss.type=sigmoid,ipo loss.beta=0.01,0.1,0.2`."
  - Its third loss, `kto_pair`, is gone from TRL and is not offered. Scores were published as charts only.

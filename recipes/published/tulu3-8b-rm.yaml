defaults: [shared/rows@_here_, _self_]
title: Tulu 3 8B reward model
source: allenai/open-instruct @3dd7a07da, docs/tulu3.md
hardware: 8 GPUs of a type not stated
after: [tulu3-8b-sft]
recipe:
  stage: reward
  method: full
  model: tulu3_8b
  data: tulu3_8b_preferences
  data.eval_path: allenai/ultrafeedback_binarized_cleaned
  data.eval_split: test_prefs
  data.eval_rows: null
  train.max_prompt_length: 2048
ours: [train.weight_decay, train.max_grad_norm, train.seed, data.overlong]

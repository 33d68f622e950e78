defaults: [shared/pairs@_here_, _self_]
title: The comparison of DPO, IPO and KTO on OpenHermes, at DPO's best beta
source: huggingface/alignment-handbook @cbcb3f6, recipes/pref_align_scan; huggingface/blog @062647c, pref-tuning.md
hardware: 8 GPUs of a type not stated
recipe:
  stage: dpo
  method: full
  model.path: teknium/OpenHermes-2.5-Mistral-7B
  # Mistral-7B's, with two more tokens.
  model.shape: {family: mistral, parameters: 7241748480, hidden_size: 4096, layers: 32, heads: 32, kv_heads: 8,
    head_dim: 128, intermediate_size: 14336, vocab_size: 32002, max_positions: 32768, sliding_window: 4096}
  data: orca_pairs
  train: {max_length: 512, max_prompt_length: 512}
  loss.beta: 0.6
ours: [train.max_length, train.weight_decay, data.system]
deviations:
  train.max_length: the original left it unset, and TRL then took 512, the same as the prompt limit; here a long prompt
    gives up to half of the row to its answer
notes:
  - "The scan also ran IPO and nine other betas: add `--multirun loss.type=sigmoid,ipo loss.beta=0.01,0.1,0.2`."
  - Its third loss, `kto_pair`, is gone from TRL and is not offered. Scores were published as charts only.

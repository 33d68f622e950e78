defaults: [shared/rows@_here_, _self_]
title: Archangel KTO of LLaMA 7B, without SFT
source: arXiv 2402.01306; the defaults of ContextualAI/HALOs @83d93ee, config/
hardware: 8 x A100
recipe:
  stage: kto
  method: full
  model: llama_7b
  model.template: tulu
  data: shp_hh
  train: {max_length: 2048, max_prompt_length: 1024, optimizer: rmsprop, max_grad_norm: 10.0}
  train.schedule: constant_with_warmup
  train.warmup_steps: 150
  loss: {desirable_weight: 1.0, undesirable_weight: 1.0}
ours: [train.schedule, train.weight_decay, train.seed, model.template]
deviations:
  data.mix: OpenAssistant/oasst1 is left out, since it holds trees of messages; SHP is used whole, where HALOs keeps at
    most five pairs of a prompt, with scores at least twofold apart
  weights: the original trained bf16 weights; here trainable weights are fp32
notes:
  - Win rates were published as charts only.

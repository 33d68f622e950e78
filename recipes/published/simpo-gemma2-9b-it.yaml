defaults: [shared/simpo@_here_, _self_]
title: SimPO on Gemma-2-9B-it
hardware: 4 GPUs of a type not stated
recipe:
  model.path: google/gemma-2-9b-it
  # Source: Lightning-AI/litgpt, litgpt/config.py.
  model.shape: {family: gemma2, parameters: 9241705984, hidden_size: 3584, layers: 42, heads: 16, kv_heads: 8,
    head_dim: 256, intermediate_size: 14336, vocab_size: 256000, max_positions: 8192, tied_embeddings: true,
    sliding_window: 4096}
  data: gemma2_ultrafeedback
  train: {lr: 8.0e-7, max_length: 2048, max_prompt_length: 1800}
  loss: {beta: 10, gamma_beta_ratio: 0.5}
deviations:
  model.template: the original changed Gemma's template to take a system turn; here it is the model's own
results:
  - {name: AlpacaEval 2 length-controlled win %, value: 72.4}
  - {name: AlpacaEval 2 win %, value: 65.9}
  - {name: Arena-Hard win %, value: 59.1}
notes:
  - On AlpacaEval 2, length-controlled, the authors report 51.1 for the starting model and 67.8 for DPO from it.

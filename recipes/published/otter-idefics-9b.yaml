defaults: [shared/rows@_here_, _self_]
title: Otter's instruction tuning, on Idefics 9B
source: Luodian/Otter @efeb32a, README.md, and @4724453, docs/model_card.md
recipe:
  stage: sft
  method: freeze
  model: idefics_9b
  data.path: DC_instruction.json
  images: {train: [language, connector], per_row: 3}
  freeze.modules: [embed_tokens, lm_head]
  train: {global_batch: 16, lr: 1.0e-5, warmup_ratio: 0.01, epochs: 9, max_length: 1024}
ours: [train.global_batch, train.max_length, train.weight_decay]
deviations:
  model: Otter starts from OpenFlamingo 9B, which transformers lacks; Idefics 9B is of the same kind
  model.template: Otter writes `<image>User:... GPT:<answer>...<|endofchunk|>`; here the format is that of Idefics
notes:
  - The perceiver, the cross-attention layers, the embeddings and the head train. The rest is frozen.
  - The source's example trains on MIMIC-IT's dense captions, from local files. Give yours as `data.path`.
  - It takes 4 rows a GPU, and does not say how many GPUs. Our batch is that of four.

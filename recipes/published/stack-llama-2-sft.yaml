defaults: [shared/stream@_here_, _self_]
title: StackLLaMA 2 SFT
source: huggingface/trl @77b0cc170 and @e90e8d91d, examples/research_projects/stack_llama_2
recipe:
  stage: sft
  method: qlora
  model: llama2_7b
  model.template: question_answer
  data: stack_exchange_sft
  train: {global_batch: 8, lr: 1.0e-4, warmup_steps: 100, max_steps: 500, max_length: 1024, packing: true}
  train.optimizer: paged_adamw_32bit
  train.weight_decay: 0.05
  lora: {r: 8, dropout: 0.05, targets: [q_proj, v_proj]}
ours: [train.global_batch]
notes:
  - The number of GPUs is not stated. Our batch is that of one.

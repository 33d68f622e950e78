defaults: [shared/pairs@_here_, _self_]
title: StackLLaMA 2 DPO
source: huggingface/trl @77b0cc170 and @e90e8d91d, examples/research_projects/stack_llama_2
after: [stack-llama-2-sft]
stand_in: true
recipe:
  stage: dpo
  method: qlora
  model: llama2_7b
  model.template: question_answer
  data: stack_exchange_rl
  data.overlong: drop
  train: {global_batch: 16, lr: 5.0e-4, warmup_steps: 100, max_steps: 1000, max_prompt_length: 512}
  train.optimizer: paged_adamw_32bit
  lora: {r: 8, dropout: 0.05, targets: [q_proj, k_proj, v_proj]}
ours: [train.global_batch, train.weight_decay, quant.type]
deviations:
  data.overlong: the original dropped pairs of over 1,024 characters; here the limits count tokens, so more are kept
  adapter: the original merged the SFT adapter into unquantized weights; here it stays frozen on the base that it was
    trained on, with that base's rounding
notes:
  - The number of GPUs is not stated. Our batch is that of one.
  - The script names four more LoRA targets, which Llama lacks, and a weight decay that never reaches its trainer.

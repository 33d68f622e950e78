defaults: [shared/rows@_here_, _self_]
title: StackLLaMA's RL stage, with RLOO in place of PPO
source: huggingface/trl @d8ae4d08c, examples/stack_llama; huggingface/blog @06fa50f, stackllama.md
hardware: 24 x A100 80GB, 20 hours
after: [stackllama-sft, stackllama-rm]
stand_in: true
for_stages: {ppo: stackllama-rl}
recipe:
  stage: rloo
  method: int8
  model: stackllama
  data.overlong: drop
ours: [train.global_batch, train.schedule, train.warmup_ratio, train.epochs, train.max_length, train.weight_decay,
  train.max_grad_norm, online.samples_per_prompt, data.eval_data_dir, data.eval_first_rows]
deviations:
  algorithm: RLOO in place of PPO, which published=stackllama-rl runs. There is no value head, and each batch of
    samples trains once, not four times
  loss.beta: fixed at 0.2, where PPO's KL coefficient began at 0.2 and adapted towards a KL of 6
  online.max_new_tokens: a sample ends by itself or at 128 tokens, where the original drew each length from 32 to 128
  reward: the original loaded its reward model in 8 bits
  adapter: the original merged the SFT adapter into unquantized weights; here it stays frozen on the base that it was
    trained on, with that base's rounding
notes:
  - The reward was published as a chart, which levels off near step 1,000.

defaults: [shared/rows@_here_, _self_]
title: StackLLaMA's RL stage, by PPO
source: huggingface/trl @d8ae4d08c, examples/stack_llama; huggingface/blog @06fa50f, stackllama.md
hardware: 24 x A100 80GB, 20 hours
after: [stackllama-sft, stackllama-rm]
stand_in: true
recipe:
  stage: ppo
  method: int8
  model: stackllama
  data.overlong: drop
ours: [train.schedule, train.warmup_ratio, train.epochs, train.max_length, train.weight_decay,
  data.eval_data_dir, data.eval_first_rows]
deviations:
  advantages: whitened over the step, where the original whitened each reply alone. A reply's score comes after its
    last token, as in TRL's last PPO trainer, and not on it
  value head: it starts at the first step's mean reward and has no dropout, where the original's started random and
    had a dropout of 0.1
  online.stop_kl: held against half the squared log-ratio, where the original took the log-ratio itself
  online.max_new_tokens: a sample ends by itself or at 128 tokens, where the original drew each length from 32 to 128
  reward: the original loaded its reward model in 8 bits
  adapter: the original merged the SFT adapter into unquantized weights; here it stays frozen on the base that it was
    trained on, with that base's rounding
notes:
  - The reward was published as a chart, which levels off near step 1,000.
  - The batch is that of the published command, 8 prompts on each of 8 GPUs. The post's run had 24 GPUs.

# @package _global_
# GRPO against online.reward: rewards are standardized within each prompt's samples. The batch counts prompts.
data: ultrafeedback
loss: {type: dapo, beta: 0.04}  # TRL's default type. Its beta is 0, which leaves a reward model free to be gamed.
online: {samples_per_prompt: 8}  # TRL's default.
train: {global_batch: 16, schedule: linear, warmup_ratio: 0.03}

# @package _global_
# PPO against online.reward, with a learned value as the baseline. The batch counts prompts.
data: ultrafeedback
loss: {type: ppo, beta: 0.05}  # The KL coefficient, the epochs and the `ppo.*` defaults are those of TRL 1.12.
online: {samples_per_prompt: 1, epochs: 4}
train: {global_batch: 64, schedule: linear, warmup_ratio: 0.03}

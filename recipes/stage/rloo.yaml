# @package _global_
# REINFORCE against online.reward, with a prompt's other samples as the baseline. The batch counts prompts.
data: ultrafeedback
loss: {type: rloo, beta: 0.05}  # TRL's default beta.
train: {global_batch: 16, schedule: linear, warmup_ratio: 0.03}

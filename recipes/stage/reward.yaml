# @package _global_
# A reward model: one score for a conversation, trained on pairs.
data: ultrafeedback
loss: {type: pairwise}
train: {schedule: linear}

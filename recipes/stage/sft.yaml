# @package _global_
# Supervised fine-tuning on conversations.
data: ultrachat
loss: {type: nll}
train: {max_length: 2048}

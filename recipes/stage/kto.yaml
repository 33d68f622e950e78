# @package _global_
# KTO on answers marked good or bad. Pairs are split into one of each.
data: ultrafeedback
loss: {type: kto}
train: {global_batch: 32}  # ContextualAI/HALOs @83d93ee, config/

# @package _global_
# Direct preference optimization on pairs.
data: ultrafeedback
loss: {type: sigmoid}

# @package _global_
# LoRA on weights quantized to 8 bits.
method: int8

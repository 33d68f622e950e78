# @package _global_
# LoRA on weights quantized to 4 bits.
method: qlora

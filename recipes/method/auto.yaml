# @package _global_
# The first of full, lora and qlora that fits without offload.
method: auto

# @package _global_
# Low-rank adapters train on frozen weights.
method: lora

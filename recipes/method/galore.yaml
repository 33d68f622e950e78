# @package _global_
# Every weight trains, with the optimizer's state held at low rank. The learning rates are those of full fine-tuning.
# The default rank and scale are those of the LlamaFactory paper's fine-tuning of Llama 2.
method: galore

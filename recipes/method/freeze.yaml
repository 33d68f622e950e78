# @package _global_
# Only the last layers, or the modules that you name, train. The learning rates are those of full fine-tuning.
method: freeze

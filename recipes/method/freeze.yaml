# @package _global_
# Only the last layers, or the modules that you name, train. The rates are those of full tuning.
method: freeze

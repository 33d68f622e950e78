# @package _global_
# Every weight trains.
method: full

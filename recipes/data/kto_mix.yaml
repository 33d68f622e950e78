# The thumbs of TRL's KTO example.
path: trl-lib/kto-mix-14k
split: train
eval_split: test

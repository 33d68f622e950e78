# The thumbs of TRL's KTO example.
path: trl-lib/kto-mix-14k
split: train
eval_split: test
about: {rows: 13500, pairs: false}  # For planning. As `datasets` prints the split, in public logs.

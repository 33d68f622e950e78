# Anthropic's helpful and harmless transcripts, as in TRL's reward-model example. data.data_dir=helpful-base picks a part.
path: Anthropic/hh-rlhf
split: train
eval_split: test
about: {rows: 160800, pairs: true}  # For planning. As `datasets` prints the split, in public logs.

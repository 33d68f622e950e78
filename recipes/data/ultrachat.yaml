# Zephyr's SFT data, with the splits of the alignment handbook's zephyr-7b-beta recipe.
path: HuggingFaceH4/ultrachat_200k
split: train_sft
eval_split: test_sft
about: {rows: 207865, pairs: false}  # For planning. As `datasets` prints the split, in public logs.

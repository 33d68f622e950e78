# Zephyr-Gemma's SFT data, from the alignment handbook's zephyr-7b-gemma recipe.
path: HuggingFaceH4/deita-10k-v0-sft
split: train_sft
eval_split: test_sft

# Zephyr-Gemma's preference pairs, from the alignment handbook's zephyr-7b-gemma recipe.
path: argilla/dpo-mix-7k
split: train
eval_split: test

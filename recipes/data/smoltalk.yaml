# The SFT data of SmolLM2-1.7B, from the alignment handbook's smollm2 recipes.
path: HuggingFaceTB/smoltalk
config: all
split: train
eval_split: test

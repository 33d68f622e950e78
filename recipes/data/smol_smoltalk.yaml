# The SFT data of SmolLM2-135M and 360M, from the alignment handbook's smollm2 recipes.
path: HuggingFaceTB/smol-smoltalk
split: train
eval_split: test

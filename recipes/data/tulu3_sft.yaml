# Tulu 3's SFT mixture, from open-instruct's docs/tulu3.md. That run names no held-out split.
path: allenai/tulu-3-sft-mixture
split: train
eval_rows: 1000  # Ours.

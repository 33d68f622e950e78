# Tulu 3 8B's preference mixture, from open-instruct's docs/tulu3.md. That run names no held-out split.
path: allenai/llama-3.1-tulu-3-8b-preference-mixture
split: train
eval_rows: 1000  # Ours.

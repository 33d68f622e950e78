# Tulu 3 70B's preference mixture, from open-instruct's docs/tulu3.md. That run names no held-out split.
path: allenai/llama-3.1-tulu-3-70b-preference-mixture
split: train
eval_rows: 1000  # Ours.

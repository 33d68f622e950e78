# The part that StackLLaMA 2 used for DPO, from TRL's research scripts.
path: lvwerra/stack-exchange-paired
data_dir: data/rl
eval_data_dir: data/evaluation
eval_first_rows: 1000

# StackLLaMA's reward-model part and its subset sizes, from TRL's research scripts.
path: lvwerra/stack-exchange-paired
data_dir: data/reward
first_rows: 100000
eval_data_dir: data/evaluation
eval_first_rows: 50000

# The questions that StackLLaMA's PPO run sampled answers to, from TRL's research scripts.
path: lvwerra/stack-exchange-paired
data_dir: data/rl
first_rows: 100000
eval_data_dir: data/evaluation  # Ours, with its size: that run held nothing out.
eval_first_rows: 1000

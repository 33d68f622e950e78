# StackLLaMA's SFT part, from TRL's research scripts. The preferred answer is the demonstration.
path: lvwerra/stack-exchange-paired
data_dir: data/finetune
eval_rows: 4000

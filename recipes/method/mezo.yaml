# @package _global_
# Forward passes only. The settings are those of OPT-13B in princeton-nlp/MeZO @552cb1b, large_models/.
method: mezo
train: {optimizer: sgd, schedule: constant, warmup_ratio: 0, max_grad_norm: 0}

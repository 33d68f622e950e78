# @package _global_
# Forward passes only. The settings are those of OPT-13B in princeton-nlp/MeZO @552cb1b, large_models/, whose search
# for all weights covers 1e-6 and 1e-7. They are published for SFT alone.
method: mezo
methods:
  mezo:
    train: {optimizer: sgd, schedule: constant, warmup_ratio: 0, max_grad_norm: 0}
    full: {train: {lr: 1.0e-7}}
    adapter: {train: {lr: 5.0e-5}, mezo: {eps: 1.0e-2}}

# @package _global_
# Over 20B parameters.
# SFT's and DPO's learning rates for full fine-tuning are Tulu 3 70B's (allenai/open-instruct @3dd7a07da).
# The others are our own choice.
max_parameters: .inf
stages:
  sft:
    full: {train: {lr: 2.0e-6}}
    adapter: {train: {lr: 1.0e-4}}
  reward:
    full: {train: {lr: 1.0e-6}}
    adapter: {train: {lr: 1.0e-5}}
  dpo:
    full: {train: {lr: 2.0e-7}}
    adapter: {train: {lr: 2.0e-6}}
  kto:
    full: {train: {lr: 2.0e-7}}
    adapter: {train: {lr: 2.0e-6}}
  orpo:  # Ours
    full: {train: {lr: 2.0e-6}}
    adapter: {train: {lr: 2.0e-5}}
  simpo:  # Ours
    full: {train: {lr: "${loss.by_type: {simpo: 2.0e-7, cpo: 5.0e-7}}"}}
    adapter: {train: {lr: "${loss.by_type: {simpo: 2.0e-6, cpo: 1.0e-5}}"}}
  rloo:  # Ours
    full: {train: {lr: 3.0e-7}}
    adapter: {train: {lr: 5.0e-6}}
  grpo:  # Ours
    full: {train: {lr: 3.0e-7}}
    adapter: {train: {lr: 5.0e-6}}
  ppo:  # Ours
    full: {train: {lr: 3.0e-7}}
    adapter: {train: {lr: 5.0e-6}}

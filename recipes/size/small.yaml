# @package _global_
# Up to 1B parameters.
# DPO's learning rate for full fine-tuning is SmolLM2's (huggingface/alignment-handbook @ae3f44f).
# The others are our own choice.
max_parameters: 1.0e+9
stages:
  sft:
    full: {train: {lr: 1.0e-4}}
    adapter: {train: {lr: 3.0e-4}}
  reward:
    full: {train: {lr: 1.0e-5}}
    adapter: {train: {lr: 1.0e-4}}
  dpo:
    full: {train: {lr: 1.0e-6}}
    adapter: {train: {lr: 2.0e-5}}
  kto:
    full: {train: {lr: 1.0e-6}}
    adapter: {train: {lr: 2.0e-5}}
  orpo:  # Ours
    full: {train: {lr: 2.0e-5}}
    adapter: {train: {lr: 2.0e-4}}
  simpo:  # Ours
    full: {train: {lr: "${loss.by_type: {simpo: 1.0e-6, cpo: 1.0e-5}}"}}
    adapter: {train: {lr: "${loss.by_type: {simpo: 2.0e-5, cpo: 1.0e-4}}"}}
  rloo:  # Ours
    full: {train: {lr: 3.0e-6}}
    adapter: {train: {lr: 3.0e-5}}
  grpo:  # Ours
    full: {train: {lr: 3.0e-6}}
    adapter: {train: {lr: 3.0e-5}}
  ppo:  # Ours
    full: {train: {lr: 3.0e-6}}
    adapter: {train: {lr: 3.0e-5}}

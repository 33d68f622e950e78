# @package _global_
# 1B to 4B parameters.
# DPO's learning rate for full fine-tuning is SmolLM2's (huggingface/alignment-handbook @ae3f44f).
# The others are our own choice.
max_parameters: 4.0e+9
stages:
  sft:
    full: {train: {lr: 2.0e-5}}
    adapter: {train: {lr: 2.0e-4}}
  reward:
    full: {train: {lr: 5.0e-6}}
    adapter: {train: {lr: 5.0e-5}}
  dpo:
    full: {train: {lr: 1.0e-6}}
    adapter: {train: {lr: 1.0e-5}}
  kto:
    full: {train: {lr: 1.0e-6}}
    adapter: {train: {lr: 1.0e-5}}
  orpo:  # Ours
    full: {train: {lr: 8.0e-6}}
    adapter: {train: {lr: 1.0e-4}}
  simpo:  # Ours
    full: {train: {lr: "${loss.by_type: {simpo: 1.0e-6, cpo: 2.0e-6}}"}}
    adapter: {train: {lr: "${loss.by_type: {simpo: 1.0e-5, cpo: 5.0e-5}}"}}
  rloo:  # Ours
    full: {train: {lr: 1.0e-6}}
    adapter: {train: {lr: 1.0e-5}}
  grpo:  # Ours
    full: {train: {lr: 1.0e-6}}
    adapter: {train: {lr: 1.0e-5}}
  ppo:  # Ours
    full: {train: {lr: 1.0e-6}}
    adapter: {train: {lr: 1.0e-5}}

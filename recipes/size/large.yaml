# @package _global_
# 4B to 20B parameters.
max_parameters: 2.0e+10
stages:
  sft:
    full: {train: {lr: 2.0e-5}}  # Zephyr: huggingface/alignment-handbook @f0ffa0d
    adapter: {train: {lr: 2.0e-4}}  # Zephyr's QLoRA, same source
  reward:
    full: {train: {lr: 3.0e-6}}  # Tulu 3: allenai/open-instruct @3dd7a07da
    adapter: {train: {lr: 2.0e-5}}  # StackLLaMA: huggingface/trl @d8ae4d08c
  dpo:
    full: {train: {lr: 5.0e-7}}  # Zephyr and Tulu 3
    adapter: {train: {lr: 5.0e-6}}  # Ours: no published run gives Zephyr a LoRA rate at global batch 128.
  kto:
    full: {train: {lr: 5.0e-7}}  # ContextualAI/HALOs @83d93ee
    adapter: {train: {lr: 5.0e-6}}  # Ours
  rloo:  # Ours
    full: {train: {lr: 5.0e-7}}
    adapter: {train: {lr: 1.0e-5}}
  grpo:  # Ours
    full: {train: {lr: 5.0e-7}}
    adapter: {train: {lr: 1.0e-5}}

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
    adapter: {train: {lr: 5.0e-6}}  # Ours: no published run gives Zephyr a LoRA learning rate at global batch 128.
  kto:
    full: {train: {lr: 5.0e-7}}  # ContextualAI/HALOs @83d93ee
    adapter: {train: {lr: 5.0e-6}}  # Ours
  orpo:
    full: {train: {lr: 5.0e-6}}  # Mistral-ORPO-beta: xfactlab/orpo @208d2d6
    adapter: {train: {lr: 5.0e-5}}  # Ours
  simpo:  # Ours. SimPO's runs of this size take 3e-7 to 1e-6 in full: princeton-nlp/SimPO @1b3e8f3.
    full: {train: {lr: "${loss.by_type: {simpo: 5.0e-7, cpo: 1.0e-6}}"}}
    adapter: {train: {lr: "${loss.by_type: {simpo: 5.0e-6, cpo: 2.0e-5}}"}}
  rloo:  # Ours
    full: {train: {lr: 5.0e-7}}
    adapter: {train: {lr: 1.0e-5}}
  grpo:  # Ours
    full: {train: {lr: 5.0e-7}}
    adapter: {train: {lr: 1.0e-5}}
  ppo:  # Ours
    full: {train: {lr: 5.0e-7}}
    adapter: {train: {lr: 1.0e-5}}

# Zephyr-7B-beta. SFT and ORPO start from Mistral-7B, the other stages from the published SFT model.
# Settings: huggingface/alignment-handbook @f0ffa0d; adapter shapes from its QLoRA recipes @87cc800.
path: alignment-handbook/zephyr-7b-sft-full
template: zephyr
shape:  # Source: Lightning-AI/litgpt @26857050
  family: mistral
  parameters: 7241732096
  hidden_size: 4096
  layers: 32
  heads: 32
  kv_heads: 8
  head_dim: 128
  intermediate_size: 14336
  vocab_size: 32000
  max_positions: 32768
  sliding_window: 4096
stages:
  sft:
    model: {path: mistralai/Mistral-7B-v0.1}
    train: {packing: true}
    lora: {dropout: 0.05}
  dpo:
    train: {max_prompt_length: 512}
    loss: {beta: 0.01}
    lora: {r: 128, alpha: 128}
  orpo:
    model: {path: mistralai/Mistral-7B-v0.1}

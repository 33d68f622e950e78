# Zephyr-7B-Gemma. SFT starts from Gemma-7B, the other stages from the published SFT model.
# Settings: huggingface/alignment-handbook @ff618a4, recipes/zephyr-7b-gemma.
path: HuggingFaceH4/zephyr-7b-gemma-sft-v0.1
shape:  # Source: Lightning-AI/litgpt @26857050
  family: gemma
  parameters: 8537680896
  hidden_size: 3072
  layers: 28
  heads: 16
  kv_heads: 16
  head_dim: 256
  intermediate_size: 24576
  vocab_size: 256000
  max_positions: 8192
  tied_embeddings: true
stages:
  sft:
    model: {path: google/gemma-7b, template: chatml_bos}
    data: deita
    train: {epochs: 3, packing: true}
  dpo:
    data: dpo_mix
    train: {epochs: 2, max_prompt_length: 512}
    loss: {beta: 0.05}

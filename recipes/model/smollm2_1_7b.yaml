# SmolLM2-1.7B. SFT starts from the base model, the other stages from the Instruct one.
# Settings: huggingface/alignment-handbook @ae3f44f, recipes/smollm2.
path: HuggingFaceTB/SmolLM2-1.7B-Instruct
shape:  # Source: Lightning-AI/litgpt @26857050
  family: llama
  parameters: 1711376384
  hidden_size: 2048
  layers: 24
  heads: 32
  kv_heads: 32
  head_dim: 64
  intermediate_size: 8192
  vocab_size: 49152
  max_positions: 8192
  tied_embeddings: true
stages:
  sft:
    model: {path: HuggingFaceTB/SmolLM2-1.7B, template: chatml}
    data: smoltalk
    train: {epochs: 2, max_length: 8192, packing: true}
    full: {train: {lr: 3.0e-4}}
  dpo:
    train: {epochs: 3, max_prompt_length: 512}
    loss: {beta: 0.5}

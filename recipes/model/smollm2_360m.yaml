# SmolLM2-360M. SFT starts from the base model, the other stages from the Instruct one.
# Settings: huggingface/alignment-handbook @ae3f44f, recipes/smollm2.
path: HuggingFaceTB/SmolLM2-360M-Instruct
shape:  # Source: Lightning-AI/litgpt @26857050
  family: llama
  parameters: 361821120
  hidden_size: 960
  layers: 32
  heads: 15
  kv_heads: 5
  head_dim: 64
  intermediate_size: 2560
  vocab_size: 49152
  max_positions: 8192
  tied_embeddings: true
stages:
  sft:
    model: {path: HuggingFaceTB/SmolLM2-360M, template: chatml}
    data: smol_smoltalk
    train: {epochs: 2, max_length: 8192, packing: true}
    full: {train: {lr: 1.0e-3}}
  dpo:
    train: {epochs: 2, max_prompt_length: 512}
    loss: {beta: 0.5}

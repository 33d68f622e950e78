# SmolLM2-135M. SFT starts from the base model, the other stages from the Instruct one.
# Settings: huggingface/alignment-handbook @ae3f44f, recipes/smollm2.
path: HuggingFaceTB/SmolLM2-135M-Instruct
shape:  # Source: Lightning-AI/litgpt @26857050
  family: llama
  parameters: 134515008
  hidden_size: 576
  layers: 30
  heads: 9
  kv_heads: 3
  head_dim: 64
  intermediate_size: 1536
  vocab_size: 49152
  max_positions: 8192
  tied_embeddings: true
stages:
  sft:
    model: {path: HuggingFaceTB/SmolLM2-135M, template: chatml}
    data: smol_smoltalk
    train: {epochs: 2, max_length: 8192, packing: true}
    full: {train: {lr: 1.0e-3}}
  dpo:
    train: {epochs: 2, max_prompt_length: 512}
    loss: {beta: 0.5}

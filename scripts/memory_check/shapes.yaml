# Dimensions of the models that published memory figures name.
# Sources: Lightning-AI/litgpt @26857050, litgpt/config.py; for OPT, public copies of the published config.json.
# `also` lists other names under which a model of the same dimensions is reported.
mistralai/Mistral-7B-v0.1:
  {family: mistral, parameters: 7241732096, hidden_size: 4096, layers: 32, heads: 32, kv_heads: 8, head_dim: 128,
    intermediate_size: 14336, vocab_size: 32000}
meta-llama/Llama-2-7b-hf:
  {family: llama, parameters: 6738415616, hidden_size: 4096, layers: 32, heads: 32, kv_heads: 32, head_dim: 128,
    intermediate_size: 11008, vocab_size: 32000, also: [LLaMA 7B]}
meta-llama/Llama-2-13b-hf:
  {family: llama, parameters: 13015864320, hidden_size: 5120, layers: 40, heads: 40, kv_heads: 40, head_dim: 128,
    intermediate_size: 13824, vocab_size: 32000, also: [LLaMA 13B]}
meta-llama/Llama-2-70b-hf:
  {family: llama, parameters: 68976648192, hidden_size: 8192, layers: 80, heads: 64, kv_heads: 8, head_dim: 128,
    intermediate_size: 28672, vocab_size: 32000}
meta-llama/Llama-3.1-8B:
  {family: llama, parameters: 8030261248, hidden_size: 4096, layers: 32, heads: 32, kv_heads: 8, head_dim: 128,
    intermediate_size: 14336, vocab_size: 128256}
meta-llama/Llama-3.1-70B:
  {family: llama, parameters: 70553706496, hidden_size: 8192, layers: 80, heads: 64, kv_heads: 8, head_dim: 128,
    intermediate_size: 28672, vocab_size: 128256}
meta-llama/Llama-3.2-1B:
  {family: llama, parameters: 1235814400, hidden_size: 2048, layers: 16, heads: 32, kv_heads: 8, head_dim: 64,
    intermediate_size: 8192, vocab_size: 128256, tied_embeddings: true}
meta-llama/Llama-3.2-3B:
  {family: llama, parameters: 3212749824, hidden_size: 3072, layers: 28, heads: 24, kv_heads: 8, head_dim: 128,
    intermediate_size: 8192, vocab_size: 128256, tied_embeddings: true}
Qwen/Qwen2.5-0.5B:
  {family: qwen2, parameters: 494032768, hidden_size: 896, layers: 24, heads: 14, kv_heads: 2, head_dim: 64,
    intermediate_size: 4864, vocab_size: 151936, tied_embeddings: true, biases: qkv}
Qwen/Qwen2.5-1.5B:
  {family: qwen2, parameters: 1543714304, hidden_size: 1536, layers: 28, heads: 12, kv_heads: 2, head_dim: 128,
    intermediate_size: 8960, vocab_size: 151936, tied_embeddings: true, biases: qkv}
Qwen/Qwen2.5-7B:
  {family: qwen2, parameters: 7615616512, hidden_size: 3584, layers: 28, heads: 28, kv_heads: 4, head_dim: 128,
    intermediate_size: 18944, vocab_size: 152064, biases: qkv}
google/gemma-7b:
  {family: gemma, parameters: 8537680896, hidden_size: 3072, layers: 28, heads: 16, kv_heads: 16, head_dim: 256,
    intermediate_size: 24576, vocab_size: 256000, tied_embeddings: true}
facebook/opt-350m:
  {family: opt, parameters: 331196416, hidden_size: 1024, layers: 24, heads: 16, kv_heads: 16, head_dim: 64,
    intermediate_size: 4096, vocab_size: 50272, tied_embeddings: true, mlp: plain, biases: all, embedding_dim: 512}
facebook/opt-13b:
  {family: opt, parameters: 12853473280, hidden_size: 5120, layers: 40, heads: 40, kv_heads: 40, head_dim: 128,
    intermediate_size: 20480, vocab_size: 50272, tied_embeddings: true, mlp: plain, biases: all, embedding_dim: 5120}
HuggingFaceTB/SmolLM2-135M:
  {family: llama, parameters: 134515008, hidden_size: 576, layers: 30, heads: 9, kv_heads: 3, head_dim: 64, intermediate_size: 1536,
    vocab_size: 49152, tied_embeddings: true}
HuggingFaceTB/SmolLM2-360M:
  {family: llama, parameters: 361821120, hidden_size: 960, layers: 32, heads: 15, kv_heads: 5, head_dim: 64,
    intermediate_size: 2560, vocab_size: 49152, tied_embeddings: true}
HuggingFaceTB/SmolLM2-1.7B:
  {family: llama, parameters: 1711376384, hidden_size: 2048, layers: 24, heads: 32, kv_heads: 32, head_dim: 64,
    intermediate_size: 8192, vocab_size: 49152, tied_embeddings: true}

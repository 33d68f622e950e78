"""What one decoder layer and the output head hold, counted tensor by tensor. All figures are bytes."""

from alignment.planning.step_sizes import Linear, Step

HEAD_CHUNK = 512  # Scored tokens in one chunk of our output head.
CPU_HEAD_BLOCK = 2048  # Words in one block of its logits on CPU.
TRL_TILE = (4096, 32768)  # Tokens and vocabulary entries in one tile of TRL's.
_FP32 = 4
_FUSED_NORM_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_SHARED_INPUTS = (("q_proj", "k_proj", "v_proj"), ("o_proj",), ("gate_proj", "up_proj"), ("down_proj",))


def layer_saved(step: Step) -> float:
    """What a layer keeps from its forward pass for its backward pass."""
    norms = _normalized(step) * norm_saved(step)
    # The gradient of DoRA's magnitudes needs each output as it was before they scaled it.
    unscaled = step.dora * sum(each.outputs for each in step.adapted) * step.compute
    return step.tokens * (norms + _attention_saved(step) + _mlp_saved(step) + _linear_inputs_saved(step) + unscaled)


def layer_input(step: Step) -> float:
    """All that a checkpointed layer keeps."""
    return step.tokens * step.shape.hidden_size * step.residual


def layer_scratch(step: Step) -> float:
    """The most that a layer holds for an instant, beyond what it keeps. That instant is in the MLP, as a rule."""
    shape = step.shape
    narrow, wide = shape.hidden_size * step.compute, shape.intermediate_size * step.compute
    down = next((each for each in step.adapted if each.name == "down_proj"), None)
    if shape.mlp == "gated":
        # The gradients of the product and of its two factors. A kept product is released as its gradient appears.
        backward = narrow + wide * (2 if any(each.name == "down_proj" for each in step.trained_linears) else 3)
    else:
        backward = narrow + wide * (3 if down else 2)
    forward = 0.0
    if down and _private_copy(step, down) and not step.own_adapters:
        # PEFT widens the product for the adapter, and dropout copies that, while the residual, the normalized input
        # and the frozen layer's result wait.
        forward = 3 * narrow + wide + shape.intermediate_size * step.adapter * (1 + step.adapter_dropout)
    return layer_input(step) + step.tokens * max(backward, forward, 2 * _attention_matrix(step) * _FP32)


def layer_passing(step: Step) -> float:
    """The most that a layer holds when no backward pass will follow, which is in its MLP.

    The embeddings, the layer's input, that input with attention's result added, and its normalized copy all wait.
    """
    shape = step.shape
    wide = {"gated": 3, "plain": 4 if shape.family == "gpt2" else 2}[shape.mlp] * shape.intermediate_size * step.compute
    return 4 * layer_input(step) + step.tokens * max(wide, 2 * _attention_matrix(step) * _FP32)


def _normalized(step: Step) -> float:
    """Widths that a layer normalizes, in hidden sizes. Gemma 2 also normalizes outputs, Qwen3 queries and keys."""
    shape = step.shape
    heads = (shape.heads + shape.kv_heads) * shape.head_dim / shape.hidden_size
    return {"gemma2": 4, "qwen3": 2 + heads}.get(shape.family, 2)


def norm_keeps_its_input(step: Step) -> bool:
    """Whether a norm is one kernel, which keeps nothing else. LayerNorm always is."""
    return step.shape.biases == "all" or (step.fused_layers and step.shape.family in _FUSED_NORM_FAMILIES)


def norm_saved(step: Step) -> float:
    """Per token. transformers' RMSNorm keeps its input in fp32, and the normalized input when its weight trains."""
    hidden = step.shape.hidden_size
    if norm_keeps_its_input(step):
        return hidden * step.residual
    return hidden * (_FP32 + (0 if step.rank or (step.subset and not step.subset.linears) else step.residual))


def _attention_matrix(step: Step) -> int:
    """Scores per token."""
    return step.shape.heads * step.length if step.attention_matrix else 0


def _attention_saved(step: Step) -> float:
    """Queries, keys, values and output, with one fp32 statistic a head; or the softmax in fp32 and cast down."""
    shape = step.shape
    kv_heads = shape.heads if step.attention_matrix or step.repeats_keys else shape.kv_heads
    vectors = 2 * (shape.heads + kv_heads) * shape.head_dim * step.compute
    softmax = _attention_matrix(step) * (_FP32 + (step.compute if step.compute < _FP32 else 0))
    return vectors + shape.heads * _FP32 + softmax


def _mlp_saved(step: Step) -> float:
    """Gate, its activation and the up projection; without a gate, the activation's input."""
    tensors = 3 if step.shape.mlp == "gated" else 1
    if step.shape.family == "gpt2":
        tensors = 4  # Its GELU is written out in single operations.
    elif step.shape.family == "opt":
        # ReLU keeps its output, which the next layer may be keeping too.
        down = next((each for each in step.trained_linears if each.name == "down_proj"), None)
        tensors = 0 if down and not _private_copy(step, down) else 1
    return tensors * step.shape.intermediate_size * step.compute


def _linear_inputs_saved(step: Step) -> float:
    """A linear layer keeps its input only if it or its adapter trains. Layers share one unless each casts its own."""
    linears = {each.name: each for each in step.trained_linears}
    total = 0.0
    for names in _SHARED_INPUTS:
        users = [linears[name] for name in names if name in linears]
        if not users:
            continue
        if copy := _private_copy(step, users[0]):
            total += len(users) * users[0].inputs * copy
        elif names != ("o_proj",) or step.joins_rows:  # Otherwise this is the output that attention keeps.
            total += users[0].inputs * step.compute
        total += len(users) * step.rank * step.compute
    return total


def _private_copy(step: Step, linear: Linear) -> int:
    """Bytes per element of the input that this layer keeps for itself alone, or 0."""
    if not step.rank:
        follows_norm = linear.name not in ("o_proj", "down_proj")
        # A norm's output is as wide as its input or its weight.
        return step.compute if follows_norm and (step.residual > step.compute or step.casts_weights) else 0
    # PEFT's own layer first copies its input to the adapter's dtype.
    given = step.compute if step.own_adapters or step.sharding == "fsdp" else step.adapter
    width = step.compute if step.autocast else given
    if step.adapter_dropout:
        # CUDA keeps a mask of bytes; on CPU it is as wide as the input.
        return width + (1 if step.device == "cuda" else given)
    return width if given > step.compute else 0


def head_working(step: Step) -> float:
    """The most that the head holds at once, its own weight's gradient aside."""
    vocabulary = step.shape.vocab_size
    if step.head == "score":
        return 0
    if step.head == "full":
        # The logits as computed, and three fp32 tensors: log-softmax, its gradient and the gradient of the logits.
        return step.tokens * vocabulary * (step.compute + 3 * _FP32)
    hidden = step.tokens * step.shape.hidden_size * (step.residual + _FP32)  # The scored rows and their gradient.
    if step.head == "tiled":
        tile = min(step.tokens, TRL_TILE[0]) * min(vocabulary, TRL_TILE[1])
        # Wider weights are cast for each tile, and the next tile's are made before the last are dropped.
        casts = min(2, vocabulary / TRL_TILE[1]) * TRL_TILE[1] * step.shape.hidden_size * step.compute
        return hidden + tile * step.compute + casts * (step.casts_weights and step.trains_whole_head)
    words = min(vocabulary, step.head_block or vocabulary)
    # A head that trains adds each block's share of its gradient, and the block itself where that must be cast.
    copies = step.trains_head + (step.casts_weights and step.trains_whole_head)
    block = copies * step.head_parameters * words / vocabulary * step.compute
    return hidden + min(step.tokens, HEAD_CHUNK) * words * 2 * _FP32 + block


def head_scoring(step: Step) -> float:
    """The same when no backward pass will follow: the scored rows, and the logits of one block."""
    if step.head == "score":
        return 0
    hidden = step.tokens * step.shape.hidden_size * step.residual
    if step.head == "tiled":
        return hidden + min(step.tokens, TRL_TILE[0]) * min(step.shape.vocab_size, TRL_TILE[1]) * step.compute
    words = min(step.shape.vocab_size, step.head_block or step.shape.vocab_size)
    return hidden + min(step.tokens, HEAD_CHUNK) * words * 2 * _FP32


def head_kept(step: Step) -> float:
    """Full logits are part of the model's output, so they outlive the head's backward pass."""
    return step.tokens * step.shape.vocab_size * step.compute if step.head == "full" else 0

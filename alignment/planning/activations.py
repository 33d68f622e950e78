"""What one decoder layer and the output head hold, counted tensor by tensor. All figures are bytes."""

from alignment.planning.step import Linear, Step, layer_linears

HEAD_CHUNK = 512  # Scored tokens in one chunk of our output head.
CPU_HEAD_BLOCK = 2048  # Words in one block of its logits on CPU.
_TRL_TILE = (4096, 32768)  # Tokens and vocabulary entries in one tile of TRL's.
_FP32 = 4
_SHARED_INPUTS = (("q_proj", "k_proj", "v_proj"), ("o_proj",), ("gate_proj", "up_proj"), ("down_proj",))


def layer_saved(step: Step) -> float:
    """What a layer keeps from its forward pass for its backward pass."""
    per_token = 2 * norm_saved(step) + _attention_saved(step) + _mlp_saved(step) + _linear_inputs_saved(step)
    return step.tokens * per_token


def layer_input(step: Step) -> float:
    """All that a checkpointed layer keeps."""
    return step.tokens * step.shape.hidden_size * step.residual


def layer_scratch(step: Step) -> float:
    """The most that a layer's backward pass adds: the gradient of its output and those of the MLP's wide tensors."""
    shape = step.shape
    wide = 3 if shape.mlp == "gated" else 2
    if _keeps_input(step, "down_proj"):
        wide -= 1  # That input is released as its gradient appears.
    mlp = step.tokens * wide * shape.intermediate_size * step.compute
    return layer_input(step) + max(mlp, 2 * _attention_matrix(step) * step.tokens * _FP32)


def norm_saved(step: Step) -> float:
    """Per token. transformers' RMSNorm keeps its input in fp32, and the normalized input when its weight trains."""
    hidden = step.shape.hidden_size
    if step.shape.biases == "all":  # LayerNorm is one kernel.
        return hidden * step.residual
    return hidden * (_FP32 + (0 if step.rank else step.residual))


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
    return (3 if step.shape.mlp == "gated" else 1) * step.shape.intermediate_size * step.compute


def _keeps_input(step: Step, name: str) -> bool:
    return not step.rank or any(each.name == name for each in step.adapted)


def _linear_inputs_saved(step: Step) -> float:
    """A linear layer keeps its input only if it or its adapter trains. Layers share one unless each casts its own."""
    linears = {each.name: each for each in layer_linears(step.shape) if _keeps_input(step, each.name)}
    total = 0.0
    for names in _SHARED_INPUTS:
        users = [linears[name] for name in names if name in linears]
        if not users:
            continue
        if copy := _private_copy(step, users[0]):
            total += len(users) * users[0].inputs * copy
        elif names != ("o_proj",):  # Attention already keeps its output.
            total += users[0].inputs * step.compute
        total += len(users) * step.rank * step.compute
    return total


def _private_copy(step: Step, linear: Linear) -> int:
    """Bytes per element of the input that this layer keeps for itself alone, or 0."""
    if not step.rank:
        follows_norm = linear.name not in ("o_proj", "down_proj")
        return step.compute if follows_norm and step.residual > step.compute else 0
    width = step.compute if step.autocast else step.adapter
    if step.adapter_dropout:
        # CUDA keeps a mask of bytes; on CPU it is as wide as the input.
        return width + (1 if step.device == "cuda" else step.adapter)
    return width if step.adapter > step.compute and step.sharding != "fsdp" else 0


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
        tile = min(step.tokens, _TRL_TILE[0]) * min(vocabulary, _TRL_TILE[1])
        return hidden + tile * step.compute
    return hidden + min(step.tokens, HEAD_CHUNK) * min(vocabulary, step.head_block or vocabulary) * 2 * _FP32


def head_kept(step: Step) -> float:
    """Full logits are part of the model's output, so they outlive the head's backward pass."""
    return step.tokens * step.shape.vocab_size * step.compute if step.head == "full" else 0

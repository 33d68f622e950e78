"""What a decoder layer and the output head hold. All figures are bytes.

A layer's own tensors are those that `models.survey` traced. Here they are joined by what a step's settings add.
Without a `layer`, a function answers for the kind that holds most.
"""

from alignment.planning.step_sizes import Step
from alignment.recipe.anatomy import Input, Layer, Norm, Weight

HEAD_CHUNK = 512  # Scored tokens in one chunk of our output head.
CPU_HEAD_BLOCK = 2048  # Words in one block of its logits on CPU.
TRL_TILE = (4096, 32768)  # Tokens and vocabulary entries in one tile of TRL's.
_FP32 = 4


def layer_saved(step: Step, layer: Layer | None = None) -> float:
    """What a layer keeps from its forward pass for its backward pass."""
    if layer is None:
        return max(layer_saved(step, kind) for kind in step.anatomy.kinds)
    norms = sum(_kept_by_norm(step, norm) for norm in layer.norms)
    inputs = sum(_kept_for_weights(step, given, users) for given, users in _trained_inputs(step, layer))
    own = layer.kept.at(step.compute) + layer.scores_kept.at(step.compute) * step.length
    return step.tokens * (own + norms + inputs + _attention_saved(step, layer))


def layer_input(step: Step) -> float:
    """All that a checkpointed layer keeps."""
    return step.tokens * step.width * step.residual


def before_layers(step: Step) -> float:
    """What is made once for all layers, and waits while they work."""
    return step.tokens * max(0, step.anatomy.before.at(step.residual))


def layer_scratch(step: Step, layer: Layer | None = None) -> float:
    """The most that a layer holds for an instant, beyond what it keeps."""
    if layer is None:
        return max(layer_scratch(step, kind) for kind in step.anatomy.kinds)
    narrow, backward, forward = step.width * step.compute, layer.scratch.at(step.compute), 0.0
    if kept := [given for given, _ in _trained_inputs(step, layer) if not given.source]:
        # An input that is kept for its weights is released as its gradient appears.
        widest = max(kept, key=lambda given: given.width)
        wide = widest.width * step.compute
        backward = max(backward - wide, narrow + wide)
        if step.rank and _private_copy(step, widest) and not step.own_adapters:
            # PEFT widens it for the adapter, and dropout copies that, while the residual, the normalized input and
            # the frozen layer's result wait.
            forward = 3 * narrow + wide + widest.width * step.adapter * (1 + step.adapter_dropout)
    return layer_input(step) + step.tokens * max(backward, forward, _scores_scratch(step, layer))


def layer_passing(step: Step) -> float:
    """The most that a layer holds when no backward pass will follow. The embeddings and its own input wait."""
    # The trace has the stream between layers in the compute dtype, and a layer holds two more copies of that.
    wider = 2 * step.shape.hidden_size * (step.residual - step.compute)
    own = max(max(kind.passing.at(step.compute) + wider, _scores_scratch(step, kind)) for kind in step.anatomy.kinds)
    return before_layers(step) + 2 * layer_input(step) + step.tokens * own


def _stream_norm(step: Step) -> Norm:
    """A norm of the stream between layers, as the last one is."""
    norms = (norm for kind in step.anatomy.kinds for norm in kind.norms if norm.width == step.shape.hidden_size)
    return next(norms, Norm(step.shape.hidden_size, True, False, 0))


def norm_keeps_its_input(step: Step, norm: Norm | None = None) -> bool:
    """Whether a norm is one kernel, which keeps nothing else. LayerNorm always is."""
    norm = norm or _stream_norm(step)
    return norm.keeps_input or (step.fused_layers and norm.fusable)


def norm_saved(step: Step) -> float:
    """Per token, by the norm that follows the last layer."""
    return _kept_by_norm(step, _stream_norm(step))


def _kept_by_norm(step: Step, norm: Norm) -> float:
    """transformers' RMSNorm keeps its input in fp32, and the normalized input when its weight trains."""
    given = norm.width * (step.residual if norm.width == step.width else step.compute)
    if norm_keeps_its_input(step, norm):
        return given
    return norm.fixed + given * step.trains_norms


def _scores(step: Step, layer: Layer) -> int:
    """Per token, where attention is computed by transformers' eager function."""
    return sum(each.heads for each in layer.attention) * step.length * step.attention_matrix


def _scores_scratch(step: Step, layer: Layer) -> float:
    return 2 * _scores(step, layer) * _FP32 + layer.scores_scratch.at(step.compute) * step.length


def _attention_saved(step: Step, layer: Layer) -> float:
    """Beyond queries, keys, values and output: one fp32 statistic a head, or the softmax in fp32 and cast down."""
    total = _scores(step, layer) * (_FP32 + (step.compute if step.compute < _FP32 else 0))
    for each in layer.attention:
        copies = (each.heads - each.kv_heads) * (step.attention_matrix or step.repeats_keys)
        total += each.heads * _FP32 + copies * (each.width + each.value_width) * step.compute
    return total


def _trained_inputs(step: Step, layer: Layer) -> list[tuple[Input, list[Weight]]]:
    """Each input with those of its weights that train, or whose adapters do."""
    trained = {each.name: each for each in layer.weights if step.trains(each)}
    found = [(given, [trained[name] for name in given.weights if name in trained]) for given in layer.inputs]
    return [(given, users) for given, users in found if users]


def _kept_for_weights(step: Step, given: Input, users: list[Weight]) -> float:
    """Weights share their input unless each casts its own."""
    # The gradient of DoRA's magnitudes needs each output as it was before they scaled it.
    reduced = given.rows * step.compute * sum(step.rank + step.dora * each.sizes[-2] for each in users)
    if copy := _private_copy(step, given):
        return reduced + len(users) * given.width * copy
    is_kept = given.source == "kept" or (given.source == "attention" and not step.joins_rows)
    return reduced + (0 if is_kept else given.width * step.compute)


def _private_copy(step: Step, given: Input) -> int:
    """Bytes per element of the copy of an input that each of its weights keeps for itself, or 0."""
    if not step.rank:
        # A norm's output is as wide as its input or its weight.
        return step.compute if given.source == "norm" and (step.residual > step.compute or step.casts_weights) else 0
    # PEFT's own layer first copies its input to the adapter's dtype.
    cast = step.compute if step.own_adapters or step.sharding == "fsdp" else step.adapter
    width = step.compute if step.autocast else cast
    if step.adapter_dropout:
        # CUDA keeps a mask of bytes; on CPU it is as wide as the input.
        return width + (1 if step.device == "cuda" else cast)
    return width if cast > step.compute else 0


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
    # The logits, their exponentials, and those cast down for the product that gives the gradient.
    return hidden + min(step.tokens, HEAD_CHUNK) * words * (2 * _FP32 + step.compute % _FP32) + block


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

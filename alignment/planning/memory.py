"""Peak memory of one step on one device: the fullest of six moments, each a sum of named terms.

The terms do not peak together (activations are gone by the time gradients are complete), so adding up each term's
own maximum would refuse plans that fit.
"""

import itertools
from collections import Counter
from dataclasses import dataclass, replace

from alignment.planning import activations, image_memory, methods
from alignment.planning.step_sizes import QUANTIZED_BYTES, Step

TERMS = ("weights", "gradients", "optimizer", "activations", "head", "reference", "buffers")
_FP32 = 4
_GATHERED_LAYERS = 2  # The one at work and the one fetched ahead.
_ZERO3_REUSE_DISTANCE = 1e9  # DeepSpeed's `stage3_max_reuse_distance`, in elements.
_ZERO3_SUBGROUP = 1e9  # DeepSpeed's `sub_group_size`: parameters updated at a time.


@dataclass(frozen=True)
class Estimate:
    moment: str
    terms: dict[str, float]  # Bytes on the device.
    offloaded: float  # Bytes that this rank keeps in host RAM.

    @property
    def peak(self) -> float:
        return sum(self.terms.values())


def estimate(step: Step) -> Estimate:
    return max(moments(step), key=lambda each: each.peak)


def moments(step: Step) -> list[Estimate]:
    if step.perturbation:
        return _forward_moments(step)
    if step.value:
        return _with_value(step, step.value)
    resident = {"weights": _weights(step), "optimizer": _optimizer(step), "reference": _reference(step)}
    offloaded = 0.0
    if step.offload and step.shards_weights:
        offloaded = resident["weights"] - step.frozen_adapter if step.offloads_state else _matrix_shards(step)
        resident["weights"] -= offloaded
    if step.offloads_state:
        # The host also holds the fp32 gradients that its optimizer reads.
        offloaded += resident.pop("optimizer") + step.trainable * _FP32 / _state_split(step)
    reached = range(min(step.lowest_layer, step.depth - 1), step.depth)
    passing = {
        "forward pass, output head": _at_head(step, backward=False),
        "backward pass, output head": _at_head(step, backward=True),
        "backward pass, last layer": _at_fullest(step, reached),
        "backward pass, first layer": _at_fullest(step, reached[::-1]),
        "backward pass, embeddings": _at_embeddings(step),
        "optimizer step": _at_update(step),
    }
    if step.lowest_layer:
        passing["forward pass, frozen layers"] = _at_frozen_layer(step)
    if step.seen:
        passing = {moment: terms | {"images": image_memory.kept(step)} for moment, terms in passing.items()}
        passing |= {"optimizer step": _at_update(step)} | _at_images(step)
    if step.projection and step.projection.layerwise:
        del passing["optimizer step"]
    names = _terms(step)
    loading = Estimate("loading", dict.fromkeys(names, 0.0) | _at_loading(step), offloaded)
    return [loading] * (step.packs_matrices or step.loads_whole or (step.expands and not step.shards_weights)) + [
        Estimate(moment, {name: resident.get(name, 0) + terms.get(name, 0) for name in names}, offloaded)
        for moment, terms in passing.items()
    ]


def _terms(step: Step) -> tuple[str, ...]:
    return (*TERMS, "images") if step.seen else TERMS


def _with_value(step: Step, value: Step) -> list[Estimate]:
    """Its forward and backward passes both come between the policy's two. At other times it only holds its state."""
    own, theirs = moments(replace(step, value=None)), {each.moment: each for each in moments(value)}
    theirs.pop("loading", None)  # The reward model, which is as large, is not loaded yet.
    resting = min(theirs["backward pass, embeddings"], theirs["optimizer step"], key=lambda each: each.peak)

    def joined(moment: Estimate, other: Estimate) -> Estimate:
        # Its embeddings are its own wherever a run has added a token.
        gradients, shared = other.terms["gradients"], sum(value.bytes_by_layer) * step.value_shares_base
        terms = {"gradients": moment.terms["gradients"] + gradients, "value": other.peak - gradients - shared}
        return Estimate(moment.moment, moment.terms | terms, moment.offloaded + other.offloaded)

    waiting = next(each for each in own if each.moment == "forward pass, output head")
    waiting = Estimate(
        "passes of the value model", waiting.terms | {"head": activations.head_kept(step)}, waiting.offloaded
    )
    beside = [joined(each, theirs["optimizer step"] if each.moment == "optimizer step" else resting) for each in own]
    return [*beside, joined(waiting, max(theirs.values(), key=lambda each: each.peak))]


def _forward_moments(step: Step) -> list[Estimate]:
    """MeZO. Under a device map, the GPU with the most weights is taken to hold the head's work as well."""
    assert step.perturbation is not None
    edges = list(itertools.accumulate(step.perturbation.layers_per_card, initial=0))
    first, *others = (
        sum(step.bytes_by_layer[start:end]) + (step.trainable_in(range(start, end)) * step.adapter if step.rank else 0)
        for start, end in itertools.pairwise(edges)
    )
    weights = max([step.bytes_of(step.outer) + first, *others])
    # Two spans of fp32 noise, and two of random bits for rounding.
    noise = methods.noise_span(step.trainable) * 2 * _FP32 * (1 + (step.trained < _FP32))
    aside = 0 if step.rank else step.outer_parameters * step.perturbation.lost * (step.weight + _FP32)
    # PEFT writes the rows of new tokens into a copy of the matrix.
    rows = step.token_rows * step.head_parameters * step.weight
    passing = {
        "forward pass, a layer": {
            "activations": activations.layer_passing(step),
            "buffers": noise + aside + step.trainable_per_layer * step.trained,
        },
        "forward pass, output head": {
            "activations": activations.layer_input(step),
            "head": activations.head_scoring(step) + rows,
            "buffers": noise + aside,
        },
    }
    if step.seen:
        passing = {moment: terms | {"images": image_memory.features(step)} for moment, terms in passing.items()}
        encoding = image_memory.features(step) + image_memory.passing(step)
        passing["forward pass, vision tower"] = {"images": encoding, "buffers": noise + aside}
        weights += step.trainable_by_layer[-1] * (step.adapter if step.rank else step.trained - step.weight)
    resident = dict.fromkeys(_terms(step), 0.0) | {"weights": weights + step.frozen_adapter}
    return [Estimate(moment, resident | terms, 0.0) for moment, terms in passing.items()]


def _weight_split(step: Step) -> int:
    return step.world_size if step.shards_weights else 1


def _state_split(step: Step) -> int:
    return step.world_size if step.sharding in ("zero2", "zero3", "fsdp") else 1


def _weights(step: Step) -> float:
    # Beyond the base: adapters, or the wider dtype of a subset.
    adapters = step.trainable * (step.adapter if step.rank else step.trained - step.weight)
    # Sharding splits parameters, and in bitsandbytes' own layer the scales of 4-bit weights are not parameters.
    scales = 0.0
    if step.quantization in ("4bit", "4bit_double") and not step.packs_matrices:
        scales = step.quantized_bytes * (1 - 0.5 / QUANTIZED_BYTES[step.quantization])
    return (step.base_bytes - scales + adapters) / _weight_split(step) + scales + step.frozen_adapter


def _matrix_shards(step: Step) -> float:
    return step.quantized_bytes / step.world_size


def _at_loading(step: Step) -> dict[str, float]:
    """4-bit matrices are quantized, and split, one by one. Everything else is whole until the model is wrapped."""
    # One matrix as it was read, and quantized: as bitsandbytes returns it, padded, and joined with its scales.
    # A stack may be read as single experts, which are then stacked, and joined with their other halves. Or it is
    # expanded from a stored format, and transposed.
    packed = 3 * QUANTIZED_BYTES.get(step.quantization or "", 0)
    matrices = (each for kind in step.anatomy.kinds for each in kind.weights if step.is_quantized(each) or step.expands)
    matrix = max((each.size * (step.weight * (1 + 2 * each.is_stack) + packed) for each in matrices), default=0)
    if not step.splits_on_load:
        return {"weights": step.base_bytes, "buffers": matrix * (step.packs_matrices or step.expands)}
    whole = step.base_bytes - step.quantized_bytes + step.trainable * _FP32 + step.frozen_adapter
    return {"weights": whole + (0 if step.offload else _matrix_shards(step)), "buffers": matrix}


def _optimizer(step: Step) -> float:
    if step.projection:
        return step.projection.state
    master = _FP32 if step.uses_deepspeed else 0
    table = step.head_parameters * (step.trains_whole_embedding and not step.perturbation)
    wider = table * max(0, step.embedding_state - step.optimizer_state)
    return (step.trainable * (step.optimizer_state + master) + wider) / _state_split(step)


def _reference(step: Step) -> float:
    return step.base_bytes / _weight_split(step) if step.reference_copy else 0


def _summed(step: Step) -> float:
    """Bytes for one gradient where it is accumulated over micro-batches."""
    return _FP32 if step.uses_deepspeed and step.sums_in_fp32 else step.trained


def _gradients(step: Step, share_done: float) -> float:
    """When the backward pass has been through this share of the trained parameters."""
    if step.offloads_state:
        return 0
    if step.projection and step.projection.layerwise:
        # Each is dropped as it arrives, but that of a tied head waits for the embedding's.
        return step.head_parameters * step.trained if step.shape.tied_embeddings and share_done else 0
    # Under FSDP this needs gradients to be reduced after every micro-batch. Deferring that would keep them whole.
    whole = step.trainable * _summed(step) / _state_split(step)
    if step.sharding == "zero2":  # This micro-batch's gradients are added to the earlier ones only when it ends.
        return whole * (step.accumulates + share_done)
    return whole if step.accumulates or step.sharding == "zero3" else whole * share_done


def communication(step: Step) -> float:
    """Buffers that last through the whole step."""
    if step.sharding == "ddp":
        return step.trainable * step.trained  # Its buckets are a second copy of the gradients.
    return step.bucket * step.trained if step.uses_deepspeed else 0


def _gathered(step: Step) -> float:
    """Whole weights that a sharded model holds while a layer works."""
    if not step.shards_weights:
        return 0
    layer = step.layer_bytes if step.quantization else step.layer_parameters * step.compute
    adapters = step.trainable_per_layer * step.compute if step.rank else 0
    layers: float = _GATHERED_LAYERS
    if step.sharding == "zero3":
        # DeepSpeed keeps what it will need again soon: the last layers, between the forward and the backward pass.
        elements = step.layer_bytes if step.packs_matrices else step.layer_parameters
        layers = max(layers, _ZERO3_REUSE_DISTANCE / 2 / max(1.0, elements))
    outer = step.outer_parameters - sum(each.size for each in step.outer if each.role == "crossing")
    return outer * step.compute + min(layers, step.depth) * (layer + adapters)


def _casts(step: Step, layers: range) -> float:
    """Autocast's half-precision copies of these layers' trained weights. None is kept of a stack of experts."""
    cast = step.trainable_in(layers) - sum(step.stacked_by_layer[layers.start : layers.stop])
    return cast * step.compute if step.casts_weights else 0


def _kept_by_layers(step: Step, layers: int) -> float:
    """By this many layers, counted from the first."""
    reached = range(step.lowest_layer, layers)
    crossing = image_memory.kept_by_crossing(step, reached)
    if step.checkpointing:
        return crossing + len(reached) * activations.layer_input(step)
    alike = Counter((step.anatomy.layers[n], bool(step.subset and not step.subset.per_layer[n])) for n in reached)
    return crossing + sum(
        count * activations.layer_saved(step.when_frozen if frozen else step, layer)
        for (layer, frozen), count in alike.items()
    )


def _updating(step: Step) -> float:
    """What a layer-wise update needs, in the midst of the backward pass."""
    return step.projection.scratch if step.projection and step.projection.layerwise else 0


def _at_frozen_layer(step: Step) -> dict[str, float]:
    return {
        "gradients": _gradients(step, 0),
        "activations": activations.layer_passing(step),
        "buffers": communication(step) + _gathered(step),
    }


def _at_images(step: Step) -> dict[str, dict[str, float]]:
    """Images are encoded one at a time before the language model begins, and their backward pass comes last."""
    buffers = communication(step) + _gathered(step)
    forward = {"gradients": _gradients(step, 0), "images": image_memory.encoding(step), "buffers": buffers}
    if not image_memory.trains(step):
        return {"forward pass, vision tower": forward}
    backward = {
        "gradients": _gradients(step, 1),
        "optimizer": _updating(step),
        "images": image_memory.backward(step),
        "head": activations.head_kept(step),
        "buffers": buffers,
    }
    return {"forward pass, vision tower": forward, "backward pass, images": backward}


def _at_head(step: Step, backward: bool) -> dict[str, float]:
    layers = step.depth
    final_norm = step.tokens * activations.norm_saved(step) + activations.layer_input(step)
    head = activations.head_working(step)
    if backward and step.trains_head and step.head != "full":
        head += step.head_parameters * _FP32
    if step.trains_head and not step.trains_whole_head:
        head += step.head_parameters * step.weight  # The trained rows are written into a copy of the matrix.
    # Autocast caches its casts until the forward pass ends, checkpointed or not.
    cached = not backward and not step.own_adapters
    casts = 0 if step.checkpointing and not cached else _casts(step, range(layers))
    casts += image_memory.cached_casts(step) * cached
    return {
        "gradients": _gradients(step, 0),
        "activations": activations.before_layers(step) + _kept_by_layers(step, layers) + final_norm,
        "head": head,
        "buffers": communication(step) + _gathered(step) + casts,
    }


def _at_fullest(step: Step, layers: range) -> dict[str, float]:
    """In the backward pass of the fullest kind of layer, where that kind is last among these."""
    last = {step.anatomy.order[layer]: layer for layer in layers}
    return max((_at_layer(step, layer) for layer in last.values()), key=lambda terms: sum(terms.values()))


def _at_layer(step: Step, below: int) -> dict[str, float]:
    """In the backward pass of a layer that has `below` others still to come."""
    above, layer = step.depth - below, step.anatomy.layers[below]
    done = step.trainable_in(range(below, step.depth)) + step.trains_whole_head * step.head_parameters
    held = activations.before_layers(step) + _kept_by_layers(step, below)
    own = activations.layer_saved(step, layer) + activations.layer_scratch(step, layer)
    held += max(own, image_memory.crossing_at_work(step))
    if step.checkpointing and step.residual < _FP32 and not activations.norm_keeps_its_input(step):
        held += activations.layer_input(step)  # Otherwise the first norm keeps this very tensor.
    if step.keeps_layer_gradients:
        held += 2 * (above - 1) * activations.layer_input(step)
    largest = max(each.size for each in layer.weights)
    widened = (
        each for each in layer.weights if step.is_quantized(each) or (each.is_stack and step.weight > step.compute)
    )
    dequantized = max(map(step.read_at_once, widened), default=0) * step.compute
    # A weight's gradient is whole before it is added to the earlier ones, or split among the ranks.
    fresh = 0.0
    if step.sharding == "fsdp":
        fresh = step.trainable_per_layer * (step.compute + step.trained)
    elif not step.rank and (step.accumulates or step.uses_deepspeed or _updating(step)):
        fresh = largest * step.trained
    casts = _casts(step, range(below if step.checkpointing else 0, below + 1))
    return {
        "gradients": _gradients(step, min(1.0, done / max(1, step.trainable))) + fresh,
        "optimizer": _updating(step),
        "activations": held,
        "head": activations.head_kept(step),
        "buffers": communication(step) + _gathered(step) + dequantized + casts,
    }


def _at_embeddings(step: Step) -> dict[str, float]:
    """The embeddings' gradient is dense, and made whole before it joins an earlier one or the head's."""
    copies = (step.accumulates or _state_split(step) > 1) + (step.shape.tied_embeddings and step.head != "score")
    if _updating(step):
        copies += 1
    size = copies * step.trained if step.trains_whole_embedding else step.token_rows * step.weight
    fresh = size * step.head_parameters
    if step.trains_whole_embedding and step.largest_table > step.head_parameters:
        fresh += step.largest_table * step.trained
    return {
        "optimizer": _updating(step),
        "gradients": _gradients(step, 1) + fresh,
        "activations": activations.layer_input(step),
        "head": activations.head_kept(step),
        "buffers": communication(step) + _gathered(step),
    }


def _at_update(step: Step) -> dict[str, float]:
    if step.offloads_state:
        return {"buffers": communication(step)}
    updated = step.trainable / _state_split(step)
    if step.sharding == "zero3":
        updated = min(updated, _ZERO3_SUBGROUP)
    # ZeRO-2 still holds the last micro-batch's gradients when it copies their running sum into one flat tensor.
    copies = 2 + step.accumulates if step.sharding == "zero2" else 1
    widened = updated * _FP32 if step.uses_deepspeed and _summed(step) < _FP32 else 0
    return {
        "gradients": copies * step.trainable * _summed(step) / _state_split(step) + widened,
        "optimizer": step.projection.scratch if step.projection else updated * step.optimizer_scratch,
        "buffers": communication(step),
    }

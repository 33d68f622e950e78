"""What the images of a micro-batch hold, in bytes.

A module of the tower or the connector is weighed as a decoder layer is, with units of an image for tokens.
"""

import math
from dataclasses import replace

from alignment.planning import activations
from alignment.planning.step_sizes import Seen, Step
from alignment.recipe.anatomy import Block
from alignment.recipe.image_schema import CONNECTOR, TOWER
from alignment.recipe.sight import UNIT

_FP32 = 4
_MOST_SHARE = 0.5  # Images that would hold more than this share of what the layers do are not packed by tokens.


def filled(step: Step, per_row: int, rows: int, most_rows: int) -> Step:
    """With the most images that a micro-batch can have: that of `rows` long rows, or of up to `most_rows` short ones.

    A token budget admits short rows until it is full of image tokens. Where those would cost too much, it is given up.
    """
    seen = _seen(step)
    counted = rows * max(1.0, min(per_row, step.length / seen.look.tokens))
    packed = max(counted, min(most_rows * per_row, step.tokens / seen.look.tokens))
    layers = step.depth * (activations.layer_input(step) if step.checkpointing else activations.layer_saved(step))
    is_cheap = (packed - counted) * _kept_by_one(step) <= _MOST_SHARE * layers
    within_budget = is_cheap and not step.anatomy.crossing  # There an image is one token.
    return replace(step, seen=replace(seen, count=packed if within_budget else counted, within_budget=within_budget))


def trains(step: Step) -> bool:
    """Whether images have a backward pass."""
    return (CONNECTOR in step.parts or TOWER in step.parts) and not step.perturbation


def features(step: Step) -> float:
    """What the language model is given."""
    return _seen(step).count * _features_of_one(step)


def kept(step: Step) -> float:
    """While the language model works."""
    casts = sum(_casts(step, block) for block in _reached(step) if not _is_recomputed(step, block))
    # Autocast makes one copy for a whole forward pass.
    return _seen(step).count * _kept_by_one(step) + casts


def cached_casts(step: Step) -> float:
    """Autocast's copies of the recomputed weights, which it holds until the forward pass ends."""
    return sum(_casts(step, block) for block in _reached(step) if _is_recomputed(step, block)) if step.seen else 0


def passing(step: Step) -> float:
    """The most that encoding one image holds when no backward pass will follow."""
    seen = _seen(step)
    streams = (2 * each.width * (_within(step, each).residual - step.compute) for each in seen.sight.blocks)
    return _units(step) * (seen.sight.passing.at(step.compute) + 2 * max(0, *streams)) + seen.look.values * _FP32


def encoding(step: Step) -> float:
    """As the last image is encoded."""
    if TOWER in step.parts and trains(step):
        return kept(step) + cached_casts(step) + passing(step) * step.checkpointing
    return max(kept(step) - _kept_by_one(step) + passing(step), kept(step))


def backward(step: Step) -> float:
    """In the backward pass of the fullest module, for the first image that it reaches."""

    def working(block: Block) -> float:
        own = _within(step, block)
        again = _saved(step, block) + _casts(step, block) / len(block.names) if _is_recomputed(step, block) else 0
        fresh = 0 if step.rank or block.part not in step.parts else max(each.size for each in block.layer.weights)
        return again + activations.layer_scratch(own, block.layer) + fresh * step.trained

    return kept(step) + max(map(working, _reached(step)), default=0)


def kept_by_crossing(step: Step, layers: range) -> float:
    """By the cross-attention layers that come before these decoder layers."""
    if not (block := step.anatomy.crossing):
        return 0
    own = replace(step, block=block)
    each = activations.layer_input(own) if step.checkpointing else activations.layer_saved(own, block.layer)
    return each * sum(layer in layers for layer in block.precedes)


def crossing_at_work(step: Step) -> float:
    """In the backward pass of one cross-attention layer."""
    if not (block := step.anatomy.crossing):
        return 0
    own = replace(step, block=block)
    return activations.layer_saved(own, block.layer) + activations.layer_scratch(own, block.layer)


def _seen(step: Step) -> Seen:
    assert step.seen is not None
    return step.seen


def _units(step: Step) -> int:
    return math.ceil(_seen(step).look.values / UNIT)


def _within(step: Step, block: Block) -> Step:
    """The step as this module sees it, for one image."""
    return replace(step, block=block, sequences=1, length=_units(step))


def _reached(step: Step) -> list[Block]:
    """By the backward pass."""
    blocks = _seen(step).sight.blocks if trains(step) else ()
    return [each for each in blocks if each.part == CONNECTOR or TOWER in step.parts]


def _is_recomputed(step: Step, block: Block) -> bool:
    return step.checkpointing and block.recomputed


def _saved(step: Step, block: Block) -> float:
    # On a GPU, autocast runs LayerNorm in fp32.
    widens = step.autocast and step.device == "cuda" and any(norm.keeps_input for norm in block.layer.norms)
    return activations.layer_saved(replace(_within(step, block), fp32_residual=widens), block.layer)


def _features_of_one(step: Step) -> float:
    seen = _seen(step)
    return seen.look.image_tokens * seen.sight.features * step.residual


def _kept_by_one(step: Step) -> float:
    total = _features_of_one(step)
    for block in _reached(step):
        each = activations.layer_input(_within(step, block)) if _is_recomputed(step, block) else _saved(step, block)
        total += len(block.names) * each
    if trains(step) and TOWER in step.parts and not step.rank:
        total += _units(step) * _seen(step).sight.kept.at(step.compute)
    return total


def _casts(step: Step, block: Block) -> float:
    is_cast = step.casts_weights and not step.rank and block.part in step.parts
    return is_cast * len(block.names) * sum(each.size for each in block.layer.weights) * step.compute

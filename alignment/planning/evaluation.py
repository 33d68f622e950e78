"""The memory of a model that only scores and answers, and where its layers go: on one GPU, several, or the host.

The plan asks with the GPUs' budgets, and the loader with what is free on them when it loads.
"""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from alignment.planning import activations, image_memory, images, online
from alignment.planning.hardware import PROCESS_GIB, Machine
from alignment.planning.host import GIB
from alignment.planning.step_sizes import Step
from alignment.recipe.quantization import left_unquantized
from alignment.recipe.schema import Recipe
from alignment.recipe.shape import anatomy_of

SCORED_TOKENS = 2048  # In one batch, unless a pair is longer.
SAMPLED_TOKENS = 8192  # In the key-value cache at once, where there is room.
LEAST_ROW_TOKENS = 64  # A row that is answered counts as this many, since its logits span the vocabulary.
_REPLY_TOKENS = 512  # The most that eval.max_new_tokens comes to by default.


@dataclass(frozen=True)
class Footprint:
    """In bytes."""

    outer: float  # The weights outside the layers, which stay on the first GPU.
    layers: tuple[float, ...]
    working: dict[int, float]  # What is held besides weights, by the tokens that are sampled at once. Largest first.

    @property
    def weights(self) -> float:
        return self.outer + sum(self.layers)


@dataclass(frozen=True)
class Placement:
    layers_per_card: tuple[int, ...]
    offloaded: int  # The last layers wait in host RAM, and each is copied to the last of those GPUs for its turn.
    sampled_tokens: int
    peak: float  # Bytes on the fullest GPU.


def footprint(
    recipe: Recipe, precision: str, quantization: dict[str, Any] | None, adapter: float = 0, device: str = "cuda"
) -> Footprint:
    """`quantization` is the run's `base_quantization`, and `adapter` the number of parameters in all its adapters."""
    shape, width = recipe.model.shape, 4 if precision == "fp32" else 2
    assert shape is not None
    kept = quantization if recipe.method_spec.bits else None
    length = recipe.train.max_length
    step = Step(
        shape,
        sequences=2 * max(1, SCORED_TOKENS // (2 * length)),
        length=length,
        device=device,
        compute=width,
        weight=width,
        quantization=("int8" if kept["bits"] == 8 else "4bit" + "_double" * kept.get("double", 0)) if kept else None,
        left_whole=left_unquantized(kept, anatomy_of(shape)) if kept else frozenset(),
        head="score" if recipe.stage_spec.is_scorer else "tiled",
        repeats_keys=True,
        seen=images.largest(recipe),
    )
    widened = (each for kind in step.anatomy.kinds for each in kind.weights if step.is_quantized(each))
    dequantized = max(map(step.read_at_once, widened), default=0) * width
    scoring = max(activations.layer_passing(step), activations.head_scoring(step) + activations.layer_input(step))
    encoding = image_memory.passing(step) if step.seen else 0

    def sampling(tokens: int) -> float:
        if recipe.stage_spec.is_scorer:
            return 0
        reading = activations.layer_passing(dataclasses.replace(step, sequences=-(-tokens // length)))
        logits = online.logit_bytes(shape) * tokens / LEAST_ROW_TOKENS
        cache = online.cache_bytes(shape, width, tokens)
        if device == "cpu":  # A GPU that runs out of memory samples fewer at a time. A CPU gets no such warning.
            most = online.MOST_ROWS[False] * online.cache_bytes(shape, width, row)
            cache = max(cache, min(most, online.cache_room(device, 0))) + online.copied_bytes(step)
        return cache + max(reading, logits)

    row = length + (recipe.eval.max_new_tokens or _REPLY_TOKENS)
    sizes = (SAMPLED_TOKENS, SAMPLED_TOKENS // 2, SAMPLED_TOKENS // 4)
    return Footprint(
        step.bytes_of(step.outer),
        tuple(size + adapter * width / step.depth for size in step.bytes_by_layer),
        {tokens: dequantized + max(encoding, scoring, sampling(max(tokens, row))) for tokens in sizes},
    )


def place(model: Footprint, cards: int, room_on: Callable[[int], float]) -> Placement | None:
    """On the fewest GPUs; failing that with smaller batches of replies; and only then with layers on the host.

    None if a GPU cannot hold even one layer beside what must stay on it.
    """
    rooms: list[float] = []
    for card in range(cards):
        rooms.append(room_on(card))  # To ask is to open a CUDA context, so only those that are needed are asked.
        if found := _filled(model, rooms, SAMPLED_TOKENS, offload=False):
            return found
    tries = (_filled(model, rooms, tokens, offload) for offload in (False, True) for tokens in model.working)
    return next(filter(None, tries), None)


def _filled(model: Footprint, rooms: Sequence[float], tokens: int, offload: bool) -> Placement | None:
    waiting, counts, loads = list(model.layers), [], []
    for card, room in enumerate(rooms):
        visiting = max(model.layers) if offload and card == len(rooms) - 1 else 0
        load, count = model.working[tokens] + visiting + (0 if card else model.outer), 0
        if load > room:
            return None
        while waiting and load + waiting[0] <= room:
            load, count = load + waiting.pop(0), count + 1
        counts.append(count)
        loads.append(load)
        if not waiting:
            break
    return Placement(tuple(counts), len(waiting), tokens, max(loads)) if offload or not waiting else None


def planned(machine: Machine, model: Footprint) -> dict[str, Any]:
    """A plan's `evaluation`. It runs in one process, on the first node."""
    found: Placement | None = Placement((), 0, SAMPLED_TOKENS, model.weights + model.working[SAMPLED_TOKENS])
    if not machine.is_cpu:
        alone = dataclasses.replace(machine, devices=1, nodes=1).budget_gib("none") * GIB
        found = place(model, machine.devices, lambda card: alone)
    where, ram = "none", PROCESS_GIB
    if found:
        cards = len(found.layers_per_card)
        where = "cpu" if not cards else "offload" if found.offloaded else "one_gpu" if cards == 1 else "several_gpus"
        # A model that is offloaded is first put together on the host.
        ram += {"cpu": found.peak, "offload": model.weights}.get(where, 0) / GIB
    if where == "offload" and (machine.shares_host_memory or ram > (machine.host_ram_gib or ram)):
        where, found = "none", None
    return {
        "placement": where,
        "devices": len(found.layers_per_card) if found else 0,
        "layers": len(model.layers),
        "offloaded_layers": found.offloaded if found else 0,
        "weights_gib": round(model.weights / GIB, 3),
        "peak_gib": round(found.peak / GIB, 3) if found else None,
        "host_ram_gib": round(ram, 3),
    }

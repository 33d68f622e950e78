"""When nothing fits: why, and the nearest things that do."""

import dataclasses
from collections.abc import Callable, Iterator

from alignment.errors import UserError
from alignment.planning import hardware, images, settings
from alignment.planning.hardware import Machine
from alignment.planning.host import GIB
from alignment.planning.methods import is_layerwise
from alignment.planning.search import Trial, search
from alignment.recipe.schema import Recipe

_PINS = ("sharding", "micro_batch", "checkpointing", "precision", "offload")
_CARDS_PER_NODE = 8
_MOST_NODES = 32
_SHORTEST_USEFUL_LENGTH = 128
_WHY_SO_MUCH = {
    "ddp": "DDP keeps a whole copy of the weights, gradients and optimizer state on every device, so more devices "
    "do not help.",
    "zero2": "ZeRO-2 splits gradients and optimizer state, but keeps all the weights on every device.",
}


def explain(recipe: Recipe, machine: Machine, leanest: Trial, compose: Callable[[str | None], Recipe]) -> str:
    choice = leanest.choice
    terms = ", ".join(f"{name} {size / GIB:.1f}" for name, size in leanest.estimate.terms.items() if size > GIB / 20)
    checkpointing = "with" if choice.checkpointing else "without"
    why = _WHY_SO_MUCH.get(choice.strategy.sharding, "")
    if is_layerwise(recipe):
        why = "Layer-wise GaLore keeps no gradients, so the whole global batch must fit in one micro-batch."
    lines = [
        f"{recipe.stage} with method={recipe.method} does not fit on {machine.world_size} x {machine.card}. "
        f"The leanest plan ({choice.strategy}, micro-batch {choice.micro_batch}, "
        f"{checkpointing} gradient checkpointing) {leanest.shortfall}.",
        f"In GiB: {terms}. {why}".rstrip(),
    ]
    nearest = [
        *_without_pins(recipe, machine),
        *_more_devices(recipe, machine),
        *recipe.method_spec.leaner_forms(recipe, lambda other: _fit(other, machine)),
        *images.leaner_forms(recipe, lambda other: _fit(other, machine)),
        *_other_method(recipe, machine, compose),
        *_shorter(recipe, machine),
        *_larger_card(recipe, machine),
    ]
    if not nearest:
        return "\n".join([*lines, "No single change makes it fit. Take a smaller model, or more and larger GPUs."])
    return "\n".join([*lines, "Any one of these fits:", *(f"  {line}" for line in nearest)])


def _fit(recipe: Recipe, machine: Machine) -> str | None:
    """How it would run, when it fits without offload."""
    if settings.method_obstacle(recipe.method, machine):
        return None
    try:
        best = search(recipe, machine, offload=False).best
    except UserError:  # A pin that the change makes impossible.
        return None
    return f"{best.choice.strategy}, {best.peak_gib:.1f} GiB" if best.fits else None


def _without_pins(recipe: Recipe, machine: Machine) -> Iterator[str]:
    pinned = [key for key in _PINS if getattr(recipe.hw, key) is not None]
    for groups in ([[key] for key in pinned], [pinned] if len(pinned) > 1 else []):
        found = False
        for keys in groups:
            freed = dataclasses.replace(recipe, hw=dataclasses.replace(recipe.hw, **dict.fromkeys(keys)))  # type: ignore[arg-type]
            if how := _fit(freed, machine):
                found = True
                yield f"leave out {' and '.join(f'hw.{key}' for key in keys)} ({how})"
        if found:
            return


def _more_devices(recipe: Recipe, machine: Machine) -> Iterator[str]:
    if machine.is_cpu:
        return
    per_node = max(machine.devices, 1 if machine.shares_host_memory else _CARDS_PER_NODE)
    sizes = [(count, machine.nodes) for count in range(machine.devices + 1, per_node + 1)]
    sizes += [(per_node, nodes) for nodes in range(machine.nodes + 1, _MOST_NODES + 1)]
    for devices, nodes in sizes:
        larger = dataclasses.replace(machine, devices=devices, nodes=nodes, host_ram_gib=None)
        if how := _fit(recipe, larger):
            keys = f"hw.devices={devices}" + (f" hw.nodes={nodes}" if nodes > 1 else "")
            more = larger.world_size - machine.world_size
            yield f"{keys}: {more} more GPU{'s' if more > 1 else ''} ({how})"
            return


def _other_method(recipe: Recipe, machine: Machine, compose: Callable[[str | None], Recipe]) -> Iterator[str]:
    for method in recipe.method_spec.leaner:
        if how := _fit(compose(method), machine):
            yield f"method={method}, which changes the experiment ({how})"
            return


def _shorter(recipe: Recipe, machine: Machine) -> Iterator[str]:
    length = recipe.train.max_length // 2
    while length >= _SHORTEST_USEFUL_LENGTH:
        shorter = dataclasses.replace(recipe, train=dataclasses.replace(recipe.train, max_length=length))
        if how := _fit(shorter, machine):
            prompt = recipe.train.max_prompt_length
            also = f" train.max_prompt_length={length // 2}" if prompt and prompt >= length else ""
            yield f"train.max_length={length}{also}, which changes the experiment ({how})"
            return
        length //= 2


def _larger_card(recipe: Recipe, machine: Machine) -> Iterator[str]:
    for card in hardware.shipped_cards():
        devices, nodes = (1, 1) if machine.is_cpu else (machine.devices, machine.nodes)
        other = hardware.resolve(dataclasses.replace(card, devices=devices, nodes=nodes, margin=machine.margin))
        if other.shares_host_memory:  # A whole small computer, and no GPU to put in this one.
            continue
        if (machine.is_cpu or other.memory_gib > machine.memory_gib) and (how := _fit(recipe, other)):
            yield f"hw={card.name} ({how})"
            return

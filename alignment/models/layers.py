"""Finds a model's decoder layers, and deals them out to GPUs."""

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from alignment.models.parts import parts_of
from alignment.models.speed import unwrap_adapter
from alignment.recipe.image_schema import LANGUAGE


def decoder_layers(model: nn.Module) -> dict[str, nn.Module]:
    """By name and in order. Empty for an architecture that keeps them in no list."""
    inner = unwrap_adapter(model)
    count = getattr(inner.config.get_text_config(), "num_hidden_layers", None)
    # A tower may have as many layers.
    idle = {inner.get_parameter(name) for name, part in parts_of(inner).items() if part != LANGUAGE}
    reached = [
        (name, module)
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and idle.isdisjoint(module.parameters())
    ]
    lists = [(name, module) for name, module in reached if len(module) == count]
    if not lists:  # A config may count each attention of a layer that has several.
        lists = [each for each in reached if any(isinstance(layer, GradientCheckpointingLayer) for layer in each[1])]
        if len(lists) != 1:
            return {}
    # The outermost, since a layer may hold as many experts as there are layers.
    prefix, layers = lists[0]
    return {f"{prefix}.{number}": layer for number, layer in enumerate(layers)}


def device_map(model: nn.Module, layers_per_card: list[int]) -> dict[str, int]:
    """All that is outside the layers goes on the first GPU: tied tables stay one, and the loss meets its labels."""
    cards = [card for card, count in enumerate(layers_per_card) for _ in range(count)]
    placed = dict(zip(decoder_layers(model), cards, strict=False))

    def outside(module: nn.Module, prefix: str) -> dict[str, int]:
        own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        found = {f"{prefix}{name}": 0 for name, _ in own}
        for name, child in module.named_children():
            holds_layers = any(layer.startswith(f"{prefix}{name}.") for layer in placed)
            found |= outside(child, f"{prefix}{name}.") if holds_layers else {f"{prefix}{name}": 0}
        return found

    return outside(model, "") | placed

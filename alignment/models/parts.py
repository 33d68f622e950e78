"""The parts of a model that sees images: its language model, its vision tower, and the connector between them."""

import re
from collections.abc import Iterable
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from alignment.recipe.image_schema import CONNECTOR, LANGUAGE, TOWER

OTHER = "other"  # Such as a tower for sound. It never trains.
_JOINS = re.compile("merger|resampler")  # Connectors that lie inside a tower, or inside the language model.
_CROSSES = "gated_cross_attn"  # Those that text passes through too.


def towers(model: Any, kind: str = "vision") -> list[nn.Module]:
    """The modules that were built from a config of this kind."""
    config = model.config
    configs = {type(getattr(config, name, None)) for name in config.sub_configs if kind in name}
    built = [each for each in model.modules() if type(getattr(each, "config", None)) in configs - {type(None)}]
    return [each for each in built if isinstance(each, PreTrainedModel)] or built[:1]


def textless_weights(model: Any) -> set[str]:
    """By name, the parameters that text never reaches: towers for images and sound, and their projectors."""
    reached = {*model.parameters()}
    if model.config.get_text_config() is not model.config:
        ends = model.get_input_embeddings(), model.get_output_embeddings(), getattr(model, "score", None)
        reached = {weight for part in (model.get_decoder(), *ends) if part is not None for weight in part.parameters()}
    # A tower may also sit inside the language model.
    for module in (*towers(model), *towers(model, "audio"), *_joins(model).values()):
        reached -= {*module.parameters()}
    return {name for name, weight in model.named_parameters(remove_duplicate=False) if weight not in reached}


def _joins(model: Any) -> dict[str, nn.Module]:
    named = model.named_modules() if towers(model) else ()
    return {name: each for name, each in named if _JOINS.search(name)}


def parts_of(model: Any) -> dict[str, str]:
    """Each parameter's part, by name."""
    textless = textless_weights(model)
    seeing, hearing = (
        {weight for tower in towers(model, kind) for weight in tower.parameters()} for kind in ("vision", "audio")
    )

    def part(name: str, weight: nn.Parameter) -> str:
        if name not in textless:
            return CONNECTOR if seeing and _CROSSES in name else LANGUAGE
        if weight in hearing or "audio" in name:
            return OTHER
        return TOWER if weight in seeing and not _JOINS.search(name) else CONNECTOR

    return {name: part(name, weight) for name, weight in model.named_parameters(remove_duplicate=False)}


def connectors(model: Any) -> dict[str, nn.Module]:
    """By name, the outermost modules that an image's features pass through after the tower, and text does not."""
    parts, textless = parts_of(model), textless_weights(model)
    found: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        own = [each for each, _ in module.named_parameters(name)]
        is_inner = name.startswith(tuple(f"{outer}." for outer in found))
        is_joining = own and all(parts[each] == CONNECTOR and each in textless for each in own)
        if is_joining and not is_inner and not isinstance(module, nn.ModuleList):
            found[name] = module
    return found


def crossing_layers(model: Any) -> dict[str, nn.Module]:
    """By name, the connector's layers that text passes through."""
    named = model.named_modules() if towers(model) else ()
    return {name: each for name, each in named if re.search(rf"{_CROSSES}\w*\.\d+$", name)}


def train_parts(model: Any, parts: Iterable[str]) -> None:
    """Says which parts are to train. Without this, it is the language model."""
    vars(model)["trained_parts"] = frozenset(parts)


def trained_parts(model: Any) -> frozenset[str]:
    return vars(model).get("trained_parts", frozenset([LANGUAGE]))


def frozen_weights(model: Any) -> set[str]:
    """By name, the parameters of the parts that do not train. A reward model's head always does."""
    trained = trained_parts(model)
    return {name for name, part in parts_of(model).items() if part not in trained and not name.startswith("score.")}


def note_changed(model: Any, names: Iterable[str]) -> None:
    """Records parameters that no longer hold the values of the checkpoint, as after merging an adapter."""
    vars(model)["changed_weights"] = changed_weights(model) | frozenset(names)


def changed_weights(model: Any) -> frozenset[str]:
    return vars(model).get("changed_weights", frozenset())

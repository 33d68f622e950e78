"""A model's dimensions and config, as shipped in recipes/model or read from its config.json."""

import functools
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from alignment.errors import UserError, suggest
from alignment.paths import shipped
from alignment.recipe.anatomy import Anatomy, surveyed

CODE = "_code"  # In a config, the repository and revision whose own Python the user has allowed to run.
# What a config.json calls each dimension. An architecture reads the names that it knows.
_CONFIG_NAMES = {
    "hidden_size": ("hidden_size",),
    "layers": ("num_hidden_layers",),
    "heads": ("num_attention_heads",),
    "kv_heads": ("num_key_value_heads",),
    "head_dim": ("head_dim",),
    "intermediate_size": ("intermediate_size", "ffn_dim", "n_inner"),
    "vocab_size": ("vocab_size",),
    "max_positions": ("max_position_embeddings",),
}


@dataclass
class Shape:
    family: str = "llama"  # The `model_type` of config.json.
    parameters: int = 0  # With a tied embedding counted once.
    hidden_size: int = 0
    layers: int = 0
    heads: int = 0
    kv_heads: int = 0
    head_dim: int = 0
    intermediate_size: int = 0
    vocab_size: int = 0
    max_positions: int = 0
    tied_embeddings: bool = False
    sliding_window: int | None = None
    mlp: str = "gated"  # gated or plain.
    biases: str = "none"  # none, qkv or all.
    embedding_dim: int | None = None  # Where it differs from hidden_size.
    config: str | None = None  # A name in recipes/configs, a config.json or its text. It gives what is left out here.


def shape_from_config(config: dict[str, Any], code: tuple[str, str | None] | None = None) -> Shape:
    """Read a transformers config.json. Raises UserError when it describes no model that can be trained.

    `code`: the repository and revision of an architecture that transformers lacks, if its Python may run.
    """
    config = {name: value for name, value in config.items() if not name.startswith("_")}
    config |= {CODE: code} if code and "auto_map" in config else {}
    return Shape(**surveyed(config).dimensions, config=_as_text(config))


def completed(shape: Shape) -> Shape:
    """With whatever a recipe leaves to its config, which it then holds itself unless that is shipped."""
    if not shape.config:
        return replace(shape, parameters=shape.parameters or count_parameters(shape))
    config = shape.config if shape.config in _shipped_names() else _as_text(_read(shape.config))
    return Shape(**anatomy_of(shape).dimensions, config=config)


def config_of(shape: Shape) -> dict[str, Any]:
    """The values of a config.json for a model of this shape."""
    if not shape.config:
        sizes = {name: getattr(shape, field) for field, names in _CONFIG_NAMES.items() for name in names}
        sizes |= {"word_embed_proj_dim": shape.embedding_dim or shape.hidden_size}
        config = {"model_type": shape.family, **{name: size for name, size in sizes.items() if size}}
        # The OPT with narrow embeddings normalizes after each layer, and so has no final norm.
        config |= {"do_layer_norm_before": False} if config.get("word_embed_proj_dim", 0) < shape.hidden_size else {}
        config |= {"sliding_window": shape.sliding_window} if shape.sliding_window else {}
        return config | {"tie_word_embeddings": shape.tied_embeddings}
    config = _read(shape.config)
    own, text = surveyed(config).dimensions, config.get("text_config") or config
    for field, names in _CONFIG_NAMES.items():
        if getattr(shape, field) not in (0, own[field]):
            text |= dict.fromkeys(names, getattr(shape, field))
    if 0 < shape.layers < own["layers"]:
        each_layer = (name for name, value in text.items() if isinstance(value, list) and len(value) == own["layers"])
        text |= {name: text[name][: shape.layers] for name in each_layer}
    return config


def anatomy_of(shape: Shape) -> Anatomy:
    return _anatomy(*vars(shape).values())


@functools.lru_cache(maxsize=64)
def _anatomy(*fields: Any) -> Anatomy:
    return surveyed(config_of(Shape(*fields)))


def is_shipped(shape: Shape) -> bool:
    return shape.config in _shipped_names()


def sees_images(shape: Shape) -> bool:
    has_towers = any(each.role == "idle" for each in anatomy_of(shape).outer)
    return has_towers and any("vision" in name for name in config_of(shape))


def count_parameters(shape: Shape) -> int:
    return anatomy_of(shape).dimensions["parameters"]


def vocabulary_size(config: dict[str, Any]) -> int:
    return (config.get("text_config") or config).get("vocab_size") or shape_from_config(config).vocab_size


def _as_text(config: dict[str, Any]) -> str:
    """With nothing in it that OmegaConf would resolve, or that would end a quoted override."""
    return json.dumps(config, separators=(", ", ":")).replace("$", "\\u0024").replace("'", "\\u0027")


@functools.cache
def _shipped_names() -> list[str]:
    return sorted(file.stem for file in (shipped("recipes") / "configs").glob("*.json"))


def _read(config: str) -> dict[str, Any]:
    file = shipped("recipes") / "configs" / f"{config}.json" if config in _shipped_names() else Path(config)
    try:
        if config.startswith("{"):
            return json.loads(config)
        values = json.loads(file.expanduser().read_bytes())
        return {name: value for name, value in values.items() if not name.startswith("_")}
    except (OSError, ValueError, AttributeError):
        raise UserError(
            f"model.shape.config={config[:80]} is no config.json that can be read, and no shipped one. "
            f"{suggest(config[:80], _shipped_names())}"
        ) from None

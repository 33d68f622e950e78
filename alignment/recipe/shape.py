"""A model's dimensions, as shipped in recipes/model or read from its config.json."""

from dataclasses import dataclass
from typing import Any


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


def shape_from_config(config: dict[str, Any]) -> Shape:
    """Read a transformers config.json. Raises UserError when it does not describe a decoder."""
    raise NotImplementedError

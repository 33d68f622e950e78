"""The `freeze.*`, `galore.*` and `mezo.*` keys."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from alignment.recipe.schema import Recipe


@dataclass
class Freeze:
    layers: int | None = None  # Train the last this many layers.


@dataclass
class Galore:
    rank: int = 128  # Of the projected gradients.


@dataclass
class Mezo:
    lora: bool = False  # Perturb LoRA adapters instead of all weights.


def check_method(recipe: "Recipe") -> None:
    pass

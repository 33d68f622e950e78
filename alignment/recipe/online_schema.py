"""The `online.*` keys, for rloo and grpo."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from alignment.recipe.schema import Recipe


@dataclass
class Online:
    reward: str | None = None  # A reward run, a sequence classifier, or FILE.py:FUNCTION.
    reward_label: str | None = None  # The classifier's label that means good, where its name does not say.
    max_new_tokens: int = 256  # Length limit of a sample.


def check_online(recipe: "Recipe") -> None:
    pass

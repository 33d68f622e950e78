"""A prompt as a model and as a judge see it."""

import functools
import json
from dataclasses import dataclass, field
from typing import Any

from alignment.data.gold import of_columns
from alignment.data.records import Turn


@dataclass(frozen=True)
class Prompt:
    ids: tuple[int, ...]  # In the answering model's template, ready for generation.
    turns: list[Turn]
    columns: dict[str, Any] = field(default_factory=dict)  # The rest of its row, such as a reference answer.
    raw: bool = False  # A reply continues its text, with no turn between.

    @classmethod
    def of(cls, row: dict[str, Any], raw: bool) -> "Prompt":
        """From a row of prepared prompts, in which turns and columns may be JSON text."""
        turns, columns = (
            json.loads(each) if isinstance(each, str) else each for each in (row["turns"], row["columns"])
        )
        return cls(tuple(row["prompt_ids"]), turns, columns, raw)

    @functools.cached_property
    def gold(self) -> Turn | None:
        """The answer that its row gives."""
        return of_columns(self.columns)

    @property
    def tools(self) -> list[dict[str, Any]] | None:
        tools = self.columns.get("tools")
        return tools if tools and isinstance(tools, list) else None

    @property
    def text(self) -> str:
        """The last thing asked."""
        return next((turn["content"] for turn in reversed(self.turns) if turn["role"] == "user"), "")

    @property
    def transcript(self) -> str:
        """All of it, for a judge that has no template."""
        if self.raw or len(self.turns) == 1:
            return "".join(turn["content"] for turn in self.turns)
        return "\n\n".join(f"{turn['role'].capitalize()}: {turn['content']}" for turn in self.turns if turn["content"])

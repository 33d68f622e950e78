"""A prompt as a model and as a judge see it."""

import functools
import json
from dataclasses import dataclass, field
from typing import Any, Protocol

from alignment.data.gold import of_columns
from alignment.data.image_marks import Mark, marks_in, readable
from alignment.data.records import Turn


class Pictures(Protocol):
    """Images by their codes, as an `ImageStore` has them."""

    def picture(self, code: int) -> Any: ...

    def content(self, code: int) -> bytes: ...


@dataclass(frozen=True)
class Prompt:
    ids: tuple[int, ...]  # In the answering model's template, ready for generation.
    turns: list[Turn]
    columns: dict[str, Any] = field(default_factory=dict)  # The rest of its row, such as a reference answer.
    raw: bool = False  # A reply continues its text, with no turn between.
    pictures: Pictures | None = field(default=None, compare=False, repr=False)  # Has the images that `turns` mark.

    @classmethod
    def of(cls, row: dict[str, Any], raw: bool, pictures: Pictures | None = None) -> "Prompt":
        """From a row of prepared prompts, in which turns and columns may be JSON text."""
        turns, columns = (
            json.loads(each) if isinstance(each, str) else each for each in (row["turns"], row["columns"])
        )
        return cls(tuple(row["prompt_ids"]), turns, columns, raw, pictures)

    @functools.cached_property
    def gold(self) -> Turn | None:
        """The answer that its row gives."""
        return of_columns(self.columns)

    @property
    def marks(self) -> list[Mark]:
        """Its images, in order."""
        return [mark for turn in self.turns for mark in marks_in(turn["content"])]

    def picture(self, mark: Mark) -> Any:
        """As the answering model's processor was given it."""
        assert self.pictures is not None, "a prompt with marks is made with its images"
        return self.pictures.picture(mark.code)

    @property
    def readable_turns(self) -> list[Turn]:
        """With `<image>` in the place of each image."""
        return [turn | {"content": readable(turn["content"])} for turn in self.turns]

    @property
    def tools(self) -> list[dict[str, Any]] | None:
        tools = self.columns.get("tools")
        return tools if tools and isinstance(tools, list) else None

    @property
    def text(self) -> str:
        """The last thing asked."""
        return next((turn["content"] for turn in reversed(self.readable_turns) if turn["role"] == "user"), "")

    @property
    def transcript(self) -> str:
        """All of it, for a judge that has no template."""
        turns = self.readable_turns
        if self.raw or len(turns) == 1:
            return "".join(turn["content"] for turn in turns)
        return "\n\n".join(f"{turn['role'].capitalize()}: {turn['content']}" for turn in turns if turn["content"])

"""Finds out whether a function wants prompts and completions as text, or as TRL's lists of turns.

Nothing in a signature need say so, and a function that catches its own errors would score text as 0 in silence. So it
is given text that notices `completion[0]["content"]` and the like, which no function for text could do.
"""

from collections.abc import Iterator
from typing import Any


class WantsTurns(BaseException):
    """Passes through the function's own `except Exception`."""


class Witness:
    def __init__(self) -> None:
        self.wants_turns = False  # Holds also where the function has caught the exception.
        self.read_images = False  # A signature with **kwargs does not say that either.

    def images(self, rows: list[Any]) -> list[Any]:
        watched = _Images(rows)
        watched.witness = self
        return watched

    def text(self, value: str, kind: type["_Text"] | None = None) -> str:
        text = (kind or _Text)(value)
        text.witness = self
        return text

    def notice(self) -> Any:
        self.wants_turns = True
        raise WantsTurns


class _Images(list[Any]):
    witness: Witness

    def __getitem__(self, key: Any) -> Any:
        self.witness.read_images = True
        return super().__getitem__(key)

    def __iter__(self) -> Iterator[Any]:
        self.witness.read_images = True
        return super().__iter__()


class _Text(str):
    witness: Witness

    def __getitem__(self, key: Any) -> str:
        if isinstance(key, slice):
            return self.witness.text(super().__getitem__(key))
        # An empty reply is still a list of one turn.
        return self.witness.text(super().__getitem__(key) if self or key not in (0, -1) else "", _Letter)

    def __iter__(self) -> Iterator[str]:
        return (self.witness.text(letter, _Letter) for letter in super().__iter__())

    def __add__(self, other: Any) -> str:
        if isinstance(other, list):
            return self.witness.notice()
        return self.witness.text(super().__add__(other)) if isinstance(other, str) else NotImplemented

    def __radd__(self, other: Any) -> str:
        return self.witness.notice() if isinstance(other, list) else NotImplemented

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (str(self),)


class _Letter(_Text):
    def __getitem__(self, key: Any) -> str:
        return self.witness.notice() if isinstance(key, str) else super().__getitem__(key)

    def get(self, *args: Any) -> Any:
        return self.witness.notice()

    keys = items = get

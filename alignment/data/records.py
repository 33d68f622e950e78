"""What flows through the data layer: rows as read, records as understood, and the ledger of their fates."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from alignment.data.encoded_images import encoded_length
from alignment.data.image_marks import Mark, marks_in
from alignment.errors import UserError

# About a million tokens, and far deeper than any tool schema.
MAX_ROW_CHARS = 4_000_000
MAX_DEPTH = 64
MAX_TURNS = 2_000
MAX_IMAGES = 1_000
MAX_IMAGE_BYTES = 64_000_000  # Of one file, and of all the images that stand in one row.
TOO_LARGE = f"the row is larger than the limit of {MAX_ROW_CHARS:,} characters"
TOO_DEEP = f"the row nests deeper than the limit of {MAX_DEPTH} levels"
_SMALL = 2_000  # Values that are not worth a look for images.

HELD_OUT = ("validation", "valid", "val", "dev", "eval", "evaluation", "heldout", "holdout", "test")

Turn = dict[str, Any]


class Malformed(Exception):
    """One row cannot be read. `data.on_error=skip` counts it."""


class Unclear(Exception):
    """One row shows that the whole source has two readings, so skipping it would hide a misreading of the others."""


class Dropped(Exception):
    """One row is well formed and of no use. The message is the reason under which it is counted."""


@dataclass(slots=True)
class Row:
    where: str  # Such as "pairs.csv, line 7".
    values: dict[str, Any]
    fault: str | None = None  # Why it could not be read.
    flat: bool = False  # From a table, where a list can only be spelt as text.
    origin: Any = None  # The file that its images' paths are relative to, or an `image_files.Shelf`.


@dataclass(slots=True)
class Record:
    """A prompt with one answer, with the chosen and then the rejected one, or with none; or else plain text."""

    prompt: list[Turn]
    answers: list[list[Turn]]
    label: bool | None = None  # The one answer's thumb.
    score: float | None = None  # The one answer's rating, to compare with the prompt's other answers.
    margin: float | None = None  # The chosen answer's score less the rejected one's.
    tools: list[dict[str, Any]] | None = None
    text: str | None = None
    held: bool = False  # Its own `split` column says that it is for evaluation.
    rows: tuple[int, ...] = ()  # Its places in the ledger.
    where: str = ""
    columns: dict[str, Any] = field(default_factory=dict)  # Its row without the prompt, for a reward or a judge.
    template_args: dict[str, Any] | None = None  # Its row's own `chat_template_kwargs`.
    gold: Turn | None = None  # The answer that was taken off the conversation, in a stage that samples its own.

    @property
    def marks(self) -> list[Mark]:
        """Its images, in order."""
        said = [turn["content"] for turns in (self.prompt, *self.answers) for turn in turns]
        return [mark for text in (*said, self.text or "") for mark in marks_in(text)]

    @property
    def topic(self) -> str:
        """The first thing asked. Rows that share it, such as cuts of one conversation, are held out together."""
        turns = self.prompt + (self.answers[0] if self.answers else [])
        asked = next((turn["content"] for turn in turns if turn["role"] == "user"), self.text or "")
        return " ".join(asked.lower().split())


def fingerprint(value: Any) -> bytes:
    return hashlib.blake2b(json.dumps(value, sort_keys=True, default=str).encode(), digest_size=16).digest()


def check_size(values: dict[str, Any]) -> int:
    """Refuse a row past the limits. Returns how much of it is images, which have a limit of their own."""
    size, images, level = 0, 0, list(values.values())
    for _ in range(MAX_DEPTH):
        inner: list[Any] = []
        for value in level:
            encoded = encoded_length(value) if isinstance(value, str | bytes) and len(value) > _SMALL else 0
            size += len(value) - encoded if isinstance(value, str) else 1
            images += encoded
            if isinstance(value, dict):
                inner.extend(value.values())
            elif isinstance(value, list):
                inner.extend(value)
        if size > MAX_ROW_CHARS:
            raise Malformed(TOO_LARGE)
        if images > MAX_IMAGE_BYTES:
            raise Malformed(f"the images in the row are larger than the limit of {MAX_IMAGE_BYTES:,} bytes; give paths")
        if not inner:
            return images
        level = inner
    raise Malformed(TOO_DEEP)


class Ledger:
    """The fate of every row read. A row is kept if anything made from it is."""

    def __init__(self, skip_malformed: bool) -> None:
        self.skips_malformed = skip_malformed
        self._fates: list[str | None] = []
        self._losses: list[tuple[tuple[int, ...], str]] = []
        self.examples: dict[str, str] = {}  # For each reason, where it was first met.
        self.notes: dict[str, int] = {}  # Remarks, with the number of rows that they concern; 0 if not about rows.

    @property
    def read(self) -> int:
        return len(self._fates)

    def enter(self) -> int:
        self._fates.append("unused")
        return len(self._fates) - 1

    def drop(self, rows: tuple[int, ...], reason: str, where: str = "") -> None:
        self._losses.append((rows, reason))
        for row in rows:
            self._fates[row] = reason
        if where:
            self.examples.setdefault(reason, where)

    def malformed(self, rows: tuple[int, ...], where: str, cause: str) -> None:
        if not self.skips_malformed:
            raise UserError(f"{where}: {cause}. Mend it, or add data.on_error=skip to count such rows and go on.")
        self.drop(rows, "malformed", f"{where}: {cause}")

    def note(self, remark: str, rows: int = 0) -> None:
        self.notes[remark] = self.notes.get(remark, 0) + rows

    def close(self, kept: Iterable[tuple[int, ...]]) -> dict[str, Any]:
        """The counts, given the rows behind every example that was kept."""
        for rows in kept:
            for row in rows:
                self._fates[row] = None
        fates = Counter(self._fates)
        partly = Counter(why for rows, why in self._losses if all(self._fates[row] is None for row in rows))
        return {
            "read": self.read,
            "kept": fates.pop(None, 0),
            "dropped": dict(fates.most_common()),
            "dropped_from_kept_rows": dict(partly.most_common()),
            "first_dropped": self.examples,
            "notes": [f"{remark} ({rows:,} of the rows)" if rows else remark for remark, rows in self.notes.items()],
        }

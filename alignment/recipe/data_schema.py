"""The `data.*` keys."""

from dataclasses import dataclass


@dataclass
class Data:
    path: str | None = None  # A file, folder, glob or Hub id; `bundled:NAME` is recipes/data/NAME.jsonl.
    config: str | None = None  # A Hub data set's config.
    split: str | None = None  # The split to train on.
    eval_split: str | None = None  # The source's own held-out split.
    revision: str | None = None  # A Hub data set's revision.
    eval_fraction: float = 0.05  # Share of prompts held out when the source has no such split; 0 holds nothing out.


def check_data(data: Data) -> None:
    """Refuse values that have the right type and still make no sense."""

"""The `data.*` keys."""

import codecs
import math
from dataclasses import dataclass, field, fields
from typing import Any

from alignment.errors import UserError, suggest

KEEPABLE = ("duplicates", "identical", "ties", "empty", "markers")
NUMBERINGS = ("turns_from_0", "turns_from_1", "answers_from_0", "answers_from_1")


@dataclass
class Columns:
    prompt: Any = None  # Column of the prompt; a list of columns is joined with blank lines.
    system: str | None = None  # Column of the system turn.
    history: str | None = None  # Column of the turns before the prompt.
    messages: str | None = None  # Column of a whole conversation.
    tools: str | None = None  # Column of tool definitions.
    completion: str | None = None  # Column of the one answer.
    label: str | None = None  # Column of that answer's thumb or rating.
    chosen: str | None = None  # Column of the preferred answer.
    rejected: str | None = None  # Column of the other answer.
    answers: Any = None  # Columns of competing answers, or one column that holds a list of them.
    winner: Any = None  # Column that names the better of two answers; a list of columns is a vote.
    scores: Any = None  # Columns of the answers' scores, or one that holds a list or a rating; higher is better.
    ranks: Any = None  # Like `scores`, but lower is better.
    text: str | None = None  # SFT: column of plain text, trained on every token.
    split: str | None = None  # Column that marks held-out rows as test or validation. For any role, '' means none.
    reasoning: Any = None  # Column of the reasoning that leads to the answer; for several answers, one for each.
    turn: str | None = None  # Column that names the turn that a label is about, by its id or its number.
    template_args: str | None = None  # Column of a row's own arguments to the chat template.
    images: Any = None  # Column, or list of columns, of a row's images. Default: image or images.


@dataclass
class Labels:
    good: Any = None  # Value, or list of values, that means thumbs-up.
    bad: Any = None  # Values that mean thumbs-down.
    threshold: float | None = None  # Ratings of at least this much are thumbs-up, the rest thumbs-down.
    first: Any = None  # Values of the winner column that name the first answer.
    second: Any = None  # Values that name the second answer.
    tie: Any = None  # Values that mean neither: the row is dropped as a tie.
    numbering: str | None = None  # How `columns.turn` counts: turns_from_0, turns_from_1, answers_from_0 or _1.


@dataclass
class Source:
    path: str | None = None  # A file, folder, glob or Hub id; `bundled:NAME` is recipes/data/NAME.jsonl.
    config: str | None = None  # A Hub data set's config.
    revision: str | None = None  # A Hub data set's revision.
    data_dir: str | None = None  # A sub-folder of the data set.
    split: str | None = None  # The split to train on. Default: train.
    first_rows: int | None = None  # Read only this many rows of it.
    eval_split: str | None = None  # The source's own held-out split. Default: validation or test, if there is one.
    eval_path: str | None = None  # Held-out rows from another file, folder, glob or Hub id.
    eval_data_dir: str | None = None  # Held-out rows from another sub-folder.
    eval_first_rows: int | None = None  # Read only this many rows of the source's own held-out set.
    sheet: str | None = None  # The sheet of a workbook that has several tables.
    encoding: str | None = None  # A text file's encoding. Default: detected, and printed unless it is UTF-8.
    weight: float = 1.0  # Share of this source's training rows to use; 2 uses each twice.
    columns: Columns = field(default_factory=Columns)
    labels: Labels = field(default_factory=Labels)
    parse_json: bool | None = field(default=None, kw_only=True)  # Read JSON text as turns? Default: by the values.
    image_dir: str | None = field(default=None, kw_only=True)  # The images' folder or zip; MIMIC-IT's file of them.


@dataclass
class Data(Source):
    mix: list[Source] = field(default_factory=list)  # Several sources in place of `path`, each with the keys above.
    eval_fraction: float = 0.05  # Share of rows held out, by prompt, if the source has no such split; 0 holds none.
    eval_rows: int | None = None  # A number of rows to hold out; takes precedence over `eval_fraction`.
    system: str | None = None  # A system turn for conversations that have none; '' adds an empty one.
    overlong: str = "truncate"  # What happens to a row over the length limits: truncate or drop.
    keep: list[str] = field(default_factory=list)  # Rows not to drop: duplicates, identical, ties, empty, markers.
    on_error: str = "stop"  # What a malformed row does: stop, or skip and be counted.


def check_data(data: Data) -> None:
    """Refuse values that have the right type and still make no sense."""
    if data.mix and data.path:
        raise UserError(f"data.mix takes the place of data.path ({data.path}). Add data.path=null, or list it there.")
    for key in fields(Source) if data.mix else ():
        if getattr(data, key.name) != getattr(Source(), key.name):
            raise UserError(f"data.{key.name} does not reach the sources of data.mix. Set it in each that needs it.")
    if not 0 <= data.eval_fraction < 1:
        raise UserError(f"data.eval_fraction={data.eval_fraction} must be at least 0 and below 1, such as 0.05.")
    if data.eval_rows is not None and data.eval_rows < 0:
        raise UserError(f"data.eval_rows={data.eval_rows} must be 0 or more.")
    _check_choice("data.overlong", data.overlong, ("truncate", "drop"))
    _check_choice("data.on_error", data.on_error, ("stop", "skip"))
    for kind in data.keep:
        _check_choice("data.keep", kind, KEEPABLE)
    _check_source("data", data)
    for index, source in enumerate(data.mix):
        if not source.path:
            raise UserError(f"data.mix.{index} has no path.")
        _check_source(f"data.mix.{index}", source)


def _check_choice(key: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise UserError(f"{key} cannot be '{value}'. {suggest(value, choices)}")


def _check_source(key: str, source: Source) -> None:
    if not 0 < source.weight <= 1000:
        raise UserError(f"{key}.weight={source.weight} must be above 0 and at most 1000.")
    for name in ("first_rows", "eval_first_rows"):
        if (rows := getattr(source, name)) is not None and rows < 1:
            raise UserError(f"{key}.{name}={rows} must be at least 1, or null for all rows.")
    if source.columns.scores is not None and source.columns.ranks is not None:
        raise UserError(f"Give {key}.columns.scores or {key}.columns.ranks, not both.")
    if source.labels.threshold is not None and not math.isfinite(source.labels.threshold):
        raise UserError(f"{key}.labels.threshold={source.labels.threshold} must be a finite number.")
    if source.labels.numbering is not None:
        _check_choice(f"{key}.labels.numbering", source.labels.numbering, NUMBERINGS)
    if source.encoding:
        try:
            codecs.lookup(source.encoding)
        except LookupError:
            raise UserError(f"{key}.encoding={source.encoding} is not an encoding; try utf-8 or gb18030.") from None

"""How many rows a recipe trains on and how long they are: counted once prepared, or estimated from local files."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from alignment.data.examples import prompt_room
from alignment.data.image_files import ImageReader
from alignment.data.image_marks import Mark, marks_in, readable
from alignment.data.pairing import for_stage
from alignment.data.records import Ledger, Record, Turn, fingerprint
from alignment.data.shapes import TableReader
from alignment.data.sources import resolve
from alignment.errors import UserError
from alignment.planning.timing import Lengths
from alignment.recipe.address import step_at
from alignment.recipe.data_schema import Source
from alignment.recipe.processors import processor_of, stand_ins
from alignment.recipe.rehearsal import has_local_data
from alignment.recipe.schema import Recipe
from alignment.recipe.shape import sees_images

_ROWS_READ = 20_000  # Of each file. The rest are only counted, and taken to be like these.
_ROWS_MEASURED = 1000
_BYTES_TO_A_TOKEN = 4.2  # Where the tokenizer is not on this machine. docs/hardware.md has the measurement.
_TOKENS_AROUND_A_TURN = 5  # A template's markers, the role and line breaks.


def counted_lengths(rows: Any, images: dict[str, Any] | None = None) -> Lengths:
    """Of a prepared `datasets.Dataset`. `images` is that entry of its summary."""
    table = rows.data.table
    sizes = {name: pc.list_value_length(table[name]).to_numpy() for name in table.column_names if name.endswith("_ids")}
    prompts = sizes.pop("prompt_ids", np.zeros(len(rows), dtype=int))
    distinct, shown = (images["count"], max(images["count"], images["rows"])) if images else (0, 0)
    return Lengths(len(rows), prompts, np.array([*sizes.values()] or [0 * prompts]).T, True, shown, distinct)


def is_here(recipe: Recipe) -> bool:
    sources = recipe.data.mix or [recipe.data]
    return has_local_data(recipe) or all(str(source.path).startswith("bundled:") for source in sources)


def estimated_lengths(recipe: Recipe) -> Lengths | None:
    """None for data on the Hub, or with no row to train on. It downloads nothing and imports no torch."""
    if not is_here(recipe):
        return None
    total, shown, distinct, parts = 0.0, 0.0, 0.0, []
    read = [training_records(recipe, source) for source in recipe.data.mix or [recipe.data]]
    measure = measurer(recipe, [mark for _, records in read for record in records for mark in record.marks])
    for rows, records in read:
        sample = records[:: len(records) // _ROWS_MEASURED + 1]
        sizes = [each for record in sample if (each := measure(record))]
        if marks := [mark for record in records for mark in record.marks]:
            shown, distinct = shown + len(marks) * rows / len(records), distinct + len({*marks}) * rows / len(records)
        if sizes:
            parts.append((rows * len(sizes) / len(sample), np.array(sizes)))
            total += parts[-1][0]
    if not parts:
        return None
    # Each source stands in the sample as it does in the mixture.
    most = max(len(sizes) / rows for rows, sizes in parts)
    table = np.concatenate(
        [np.resize(sizes, (min(round(rows * most), 10**5), sizes.shape[1])) for rows, sizes in parts]
    )
    if recipe.train.packing:
        length = recipe.train.max_length
        total, table = np.ceil(total * table.sum(1).mean() / length), np.array([[0, length]])
    return Lengths(max(1, round(total)), table[:, 0], table[:, 1:], False, shown, round(distinct))


def training_records(recipe: Recipe, source: Source, most: int | None = None) -> tuple[float, list[Record]]:
    """About how many rows of this source train, and those of them that were read. It stops after `most`."""
    data, (part, own_eval) = recipe.data, resolve(source, recipe.commits)
    ledger, rows = Ledger(skip_malformed=data.on_error == "skip"), 0

    def read() -> Iterator[Record]:
        nonlocal rows
        for table in part.tables:
            left = itertools.islice(table(ledger.note), None if part.first_rows is None else part.first_rows - rows)
            reader = TableReader(source, recipe.stage, recipe.model.template == "raw", ledger, images)
            before = ledger.read
            yield from reader.records(itertools.islice(left, most or _ROWS_READ))
            rows += ledger.read - before + (0 if most else sum(1 for _ in left))

    with contextlib.closing(ImageReader(recipe.images)) as images:
        records = list(for_stage(read(), recipe.stage, data, ledger))
    if "duplicates" not in data.keep:
        records = list(
            {fingerprint([r.prompt, r.answers, r.text, r.label, r.template_args]): r for r in records}.values()
        )
    training = [record for record in records if not record.held] or records
    total = len(training) * rows / max(1, ledger.read)
    if own_eval is None and len(training) == len(records):
        total -= round(data.eval_fraction * total) if data.eval_rows is None else min(data.eval_rows, total // 2)
    return max(1, total) * source.weight, training


def measurer(recipe: Recipe, marks: list[Mark]) -> Callable[[Record], list[int] | None]:
    """`_cut_to_length` for records whose images are among these."""
    count = _token_counter(recipe)
    if not marks:
        return lambda record: _cut_to_length(recipe, record, count)
    if not (recipe.model.shape and sees_images(recipe.model.shape)):
        raise UserError(f"It has images, and '{recipe.model.path}' reads text only.")
    processor, sizes = processor_of(recipe), stand_ins((mark.width, mark.height) for mark in marks)
    tokens = {size: processor.look(size).tokens for size in {*sizes.values()}}

    def of_images(marks: list[Mark]) -> int:
        return sum(tokens[sizes[mark.width, mark.height]] for mark in marks)

    def measure(record: Record) -> list[int] | None:
        if of_images(record.marks) >= recipe.train.max_length:  # An image is never cut.
            return None
        return _cut_to_length(recipe, record, lambda text: count(readable(text, "")) + of_images(marks_in(text)))

    return measure


def _cut_to_length(recipe: Recipe, record: Record, count: Callable[[str], int]) -> list[int] | None:
    """The tokens of the prompt and of each answer. None for a row that would be dropped as too long."""

    def tokens(turns: list[Turn]) -> int:
        calls = (json.dumps(turn["tool_calls"]) if "tool_calls" in turn else "" for turn in turns)
        said = (turn.get("reasoning_content", "") + turn["content"] for turn in turns)
        return count("".join([*said, *calls])) + _TOKENS_AROUND_A_TURN * len(turns)

    train = recipe.train
    prompt = tokens(record.prompt) + (count(json.dumps(record.tools)) if record.tools else 0)
    answers = [count(record.text) + 1] if record.text is not None else [tokens(answer) for answer in record.answers]
    if recipe.is_online:
        answers = [recipe.online.max_new_tokens]
    room = prompt_room(prompt, max(answers), train.max_length, train.max_prompt_length)
    kept = [room, *(min(answer, train.max_length - room) for answer in answers)]
    return None if kept != [prompt, *answers] and recipe.data.overlong == "drop" else kept


def _token_counter(recipe: Recipe) -> Callable[[str], int]:
    from huggingface_hub import errors, try_to_load_from_cache
    from tokenizers import Tokenizer

    source = str(recipe.model.tokenizer or recipe.model.path)
    if address := step_at(source):
        source = str(address.run)
    found: Any = next(filter(Path.is_file, (Path(source, each, "tokenizer.json") for each in ("", "tokenizer"))), None)
    try:
        found = found or try_to_load_from_cache(source, "tokenizer.json", revision=recipe.model.revision)
    except errors.HFValidationError:  # A folder that has none.
        found = None
    if not isinstance(found, str | Path):
        return lambda text: round(len(text.encode()) / _BYTES_TO_A_TOKEN)
    tokenizer = Tokenizer.from_file(str(found))
    tokenizer.no_truncation()
    return lambda text: len(tokenizer.encode(text, add_special_tokens=False))

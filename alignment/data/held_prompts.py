"""The held-out prompts as turns, in a file beside the ids. A judge has its own template, so ids are of no use to it.

Which rows are held out is known only once all are read, so every example's prompt is first written to a spool.
"""

import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from alignment.data import gold, store
from alignment.data.examples import Encoder
from alignment.data.records import Dropped, Ledger, Malformed, Record
from alignment.data.rendering import trained_turns
from alignment.data.tokenizer import Chat
from alignment.recipe.schema import Recipe
from alignment.specs import STAGES, Rows

MOST_PROMPTS = 5000
_FILE = "held_prompts.jsonl"


def as_json(record: Record, stage: str) -> list[str]:
    """The prompt's turns, the row's other columns with its gold answer, and the tools with the template's arguments.

    SFT's prompt ends at the first trained answer to a user. A greeting before that is the same in many rows.
    """
    turns, answer = record.prompt, record.gold
    if record.answers and record.label is not False and record.score is None:
        answer = gold.answer_in(record.answers[0][:1])
    if STAGES[stage].rows == Rows.CONVERSATIONS and record.answers:
        whole = record.prompt + record.answers[0]
        asked = next((index for index, turn in enumerate(whole) if turn["role"] == "user"), 0)
        turns = whole[: next((index for index in trained_turns(whole) if index > asked), 0)]
        answer = gold.answer_in(whole[: len(turns) + 1])
    rendered_with = {"tools": record.tools, "chat_template_kwargs": record.template_args}
    columns = gold.with_gold(record.columns or {}, answer)
    columns = columns | {name: value for name, value in rendered_with.items() if value}
    return [json.dumps(value, default=str) for value in (turns, columns, [record.tools, record.template_args])]


def write(spool: Path, held: Iterable[int], examples: Path, recipe: Recipe, chat: Chat) -> Path:
    """`held` marks the lines of `spool` that `examples` has, a row for each."""
    rows = (row for batch in store.batches(examples) for row in batch.to_pylist())
    file = spool.with_name(_FILE)
    with spool.open(encoding="ascii") as lines, file.open("w", encoding="ascii") as out:
        prompts = _distinct(zip(itertools.compress(lines, held), rows, strict=True), recipe, chat)
        out.writelines(json.dumps(prompt) + "\n" for prompt in itertools.islice(prompts, MOST_PROMPTS))
    return file


def read(folder: Path) -> list[dict[str, Any]] | None:
    file = folder / _FILE
    return list(map(json.loads, file.read_text(encoding="ascii").splitlines())) if file.is_file() else None


def _distinct(examples: Iterable[tuple[str, dict[str, Any]]], recipe: Recipe, chat: Chat) -> Iterator[dict[str, Any]]:
    encoder = Encoder(recipe, chat, Ledger(skip_malformed=True))
    seen = set()
    for line, row in examples:
        texts = line.split("\t")
        turns, columns, (tools, args) = map(json.loads, texts)
        if not turns or (texts[0], texts[2]) in seen:
            continue
        seen.add((texts[0], texts[2]))
        if "prompt_ids" in row:
            ids = row["prompt_ids"]
        elif recipe.train.assistant_only and not any(turn["role"] == "assistant" for turn in turns):
            ids = row["input_ids"][: row["loss_mask"].index(1)]
        else:
            try:
                ids = encoder.prompt_ids(Record(turns, [], tools=tools, template_args=args))
            except (Dropped, Malformed):
                continue
        yield {"prompt_ids": ids, "turns": turns, "columns": columns}

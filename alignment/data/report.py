"""Show prepared data: a summary for people, and the very ids for programs."""

import heapq
import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from alignment.console import printable
from alignment.data.image_marks import Mark
from alignment.data.prepare import Prepared
from alignment.data.tokenizer import Chat
from alignment.errors import UserError
from alignment.recipe.eval_schema import FEWEST_PROMPTS
from alignment.specs import STAGES

OPEN, CLOSE = "⟦", "⟧"
_SHOWN_CHARS = 600


def summary_text(prepared: Prepared, chat: Chat, samples: int, rehearsal: bool = False) -> str:
    """Counts, lengths and warnings, then the first `samples` training rows."""
    summary = prepared.summary
    lines = [*_counts(summary), *_images(summary), *_lengths(summary), *_balance(summary)]
    lines += [f"Note      {note.removesuffix('.')}." for note in [*chat.notes, *summary["notes"]]]
    held = len(prepared.held_prompts() or []) or summary["eval_examples"]
    if 0 < held < FEWEST_PROMPTS and not rehearsal:
        lines.append(
            f"Note      A verdict takes {FEWEST_PROMPTS} held-out prompts, and there are {held}. "
            "data.eval_fraction or data.eval_rows holds out more."
        )
    shown = min(samples, len(prepared.train))
    if shown > 0 and STAGES[summary["stage"]].is_online:
        lines += ["", "Decoded from the trainer's ids; the model writes the answers."]
    elif shown > 0:
        verb = "scored" if STAGES[summary["stage"]].is_scorer else "trained"
        lines += ["", f"Decoded from the trainer's ids; what is {verb} stands in {OPEN}brackets{CLOSE}."]
    sizes = {mark.code: mark for mark in prepared.images.marks()} if prepared.images and shown > 0 else {}
    for index in range(shown):
        lines += ["", *_sample(prepared.train[index], chat, sizes)]
    # Names, labels and paths come from the data, and a line break among them would forge a line of the summary.
    return _encodable("\n".join(printable(line).replace("\n", r"\n") for line in lines))


def _encodable(text: str) -> str:
    """Text that standard output can take, also where that is not UTF-8."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    if not OPEN.encode(encoding, "ignore"):
        text = text.replace(OPEN, "[[").replace(CLOSE, "]]")
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _counts(summary: dict[str, Any]) -> Iterator[str]:
    for part in summary["sources"]:
        revision = f" at {part['revision'][:10]}" if part["revision"] else ""
        yield f"{'Data' if part['split'] == 'train' else 'Held out':<10}{part['name']}{revision}"
    yield f"Shape     {summary['shape']}"
    if unused := list(dict.fromkeys(name for part in summary["sources"] for name in part["unused_columns"])):
        fate = "left to a reward function" if STAGES[summary["stage"]].is_online else "not used"
        yield f"          columns {fate}: {', '.join(unused[:12])}{', ...' if len(unused) > 12 else ''}"
    yield f"Rows      {summary['read']:,} read, {summary['kept']:,} kept, {sum(summary['dropped'].values()):,} dropped"
    for reason, count in summary["dropped"].items():
        first = summary["first_dropped"].get(reason)
        yield f"          {count:,} {reason}" + (f" (first: {first})" if first else "")
    for reason, count in summary["dropped_from_kept_rows"].items():
        yield f"          also left out of rows that were kept: {count:,} {reason}"
    packed = summary["train_rows"] != summary["train_examples"]
    into = f" (packed into {summary['train_rows']:,} rows)" if packed else ""
    yield f"Examples  {summary['train_examples']:,} to train on{into}, {summary['eval_examples']:,} held out"


def _images(summary: dict[str, Any]) -> Iterator[str]:
    if images := summary.get("images"):
        width, height = images["largest"]
        yield (
            f"Images    {images['count']:,} in {images['rows']:,} of the rows, at most {images['most_in_a_row']:,} "
            f"in one; the largest is {width} x {height}"
        )


def _lengths(summary: dict[str, Any]) -> Iterator[str]:
    yield f"Tokens    {'':<13}{'median':>8}{'90%':>8}{'99%':>8}{'max':>8}"
    for name, figures in summary["lengths"].items():
        yield f"          {name:<13}" + "".join(f"{value:>8,}" for value in figures.values())
    yield f"          {summary['truncated_share']:.1%} truncated (train.max_length={summary['max_length']})"


def _balance(summary: dict[str, Any]) -> Iterator[str]:
    if "desirable" in summary:
        yield (
            f"Labels    {summary['desirable']:,} desirable (weight {summary['desirable_weight']:.3g}), "
            f"{summary['undesirable']:,} undesirable (weight {summary['undesirable_weight']:.3g})"
        )
    if "chosen_longer_share" in summary:
        yield (
            f"Longer    the chosen answer in {summary['chosen_longer_share']:.0%} of pairs, "
            f"the rejected one in {summary['rejected_longer_share']:.0%}"
        )
    if summary["contradictions"]:
        yield (
            f"Note      Labels that contradict an earlier row's, both kept: {summary['contradictions']:,} "
            f"(first: {summary['first_contradiction']})."
        )


def _text(ids: list[int], chat: Chat, sizes: dict[int, Mark]) -> str:
    """Each image is one note, from its first token to its last."""

    def words(start: int, end: int) -> str:
        return str(chat.tokenizer.decode(ids[start:end], skip_special_tokens=False, clean_up_tokenization_spaces=False))

    text, done = "", 0
    while (start := next((place for place in range(done, len(ids)) if ids[place] < 0), None)) is not None:
        _, width, height = sizes[ids[start]]
        own = chat.vision.ids(width, height)
        places = [place for place, token in enumerate(own) if token == chat.vision.token_id]
        text += f"{words(done, start)}[image {width} x {height}, {len(own):,} tokens]"
        done = start + places[-1] - places[0] + 1
    return text + words(done, len(ids))


def _sample(row: dict[str, Any], chat: Chat, sizes: dict[int, Mark]) -> Iterator[str]:
    def decoded(ids: list[int], trained: bool) -> str:
        text = _text(ids, chat, sizes)
        if len(text) > _SHOWN_CHARS:
            half = _SHOWN_CHARS // 2
            text = f"{text[:half]} [... {len(text) - 2 * half:,} characters ...] {text[-half:]}"
        # Escaped, so that white space can be seen and the data cannot steer the terminal.
        text = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
        return f"{OPEN}{text}{CLOSE}" if trained else text

    yield f"Row {row['source_row']}"
    if "input_ids" in row:
        runs = itertools.groupby(zip(row["input_ids"], row["loss_mask"], strict=True), key=lambda pair: pair[1])
        yield "  " + "".join(decoded([token for token, _ in run], bool(trained)) for trained, run in runs)
        return
    yield f"  {'prompt':<12}{decoded(row['prompt_ids'], False)}"
    if "label" in row:
        yield f"  {'desirable' if row['label'] else 'undesirable':<12}{decoded(row['completion_ids'], True)}"
    elif "chosen_ids" in row:
        for side in ("chosen", "rejected"):
            yield f"  {side:<12}{decoded(row[f'{side}_ids'], True)}"


def dump(prepared: Prepared, path: Path) -> None:
    """Write every example as a line of JSON, in file order, with its split."""

    def rows(split: str) -> Iterator[dict[str, Any]]:
        return (row | {"split": split} for row in getattr(prepared, split))

    own_eval = any(part["split"] == "eval" for part in prepared.summary["sources"])
    both = rows("train"), rows("eval")
    ordered = itertools.chain(*both) if own_eval else heapq.merge(*both, key=lambda row: row["source_row"])
    try:
        with path.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(row) + "\n" for row in ordered)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from error

"""From `data.path` to the ids that the trainer gets: read, recognise, convert, tokenize, split, store."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from alignment.data import held_prompts, image_changes, statistics, store
from alignment.data.examples import NO_ROOM, NO_ROOM_CURE, Encoder
from alignment.data.image_files import ImageReader
from alignment.data.image_store import ImageStore, ImageWriter, open_store
from alignment.data.pairing import for_stage
from alignment.data.records import Ledger, Record, fingerprint
from alignment.data.selection import Catalog, without_twins
from alignment.data.shapes import TableReader
from alignment.data.sources import Part, resolve
from alignment.data.tokenizer import Chat, adds_bos
from alignment.errors import UserError
from alignment.files import write_atomically
from alignment.paths import cache_dir
from alignment.recipe.data_schema import Source, check_data
from alignment.recipe.schema import Recipe
from alignment.specs import Rows

Sources = list[tuple[Source, Part, Part | None]]

_CURES = {
    "too long": "Raise train.max_length, or use data.overlong=truncate.",
    "identical after truncation": "Raise train.max_length.",
    "chat marker in the text": "For text that is already in a chat format, use model.template=raw. "
    "data.keep=[markers] trains them as the special tokens that they spell.",
    "the template leaves out a tool call": "If it shows one call a turn, give each call a turn of its own before its "
    "result. Or choose another model.template.",
    "the template leaves out a tool result": "Put each result after its call, or choose another model.template.",
    "the template changes an answer": "Reasoning goes before an answer's text, in one block.",
    NO_ROOM: f"{NO_ROOM_CURE}.",
    "no opposite answer to the same prompt": "Thumbs that do not pair up suit kto.",
    "tie": "data.keep=[ties] keeps pairs whose scores are equal.",
}


@dataclass
class Prepared:
    folder: Path
    train: Any  # A memory-mapped `datasets.Dataset`, in file order.
    eval: Any
    digest: str  # Of the ids and the split.
    summary: dict[str, Any]
    images: ImageStore | None = None  # Those that the codes among the ids stand for.

    def held_prompts(self) -> list[dict[str, Any]] | None:
        """The distinct held-out prompts, each with `prompt_ids`, `turns` and `columns`. None in an older folder."""
        return held_prompts.read(self.folder)


def open_prepared(folder: Path) -> Prepared:
    """Open a folder that `prepare` wrote, wherever it has been copied since."""
    from datasets import Dataset

    summary = json.loads((folder / "summary.json").read_text(encoding="utf-8"))
    train, held = (Dataset.from_file(str(folder / f"{split}.arrow")) for split in ("train", "eval"))
    return Prepared(folder, train, held, summary["digest"], summary, open_store(folder))


def prepare(recipe: Recipe, chat: Chat, evaluating: bool = False) -> Prepared:
    """The recipe's data as token ids, from the cache if nothing that decides them has changed.

    `evaluating` holds out each source's own held-out rows, or else all its rows, and needs none to train on.
    """
    check_data(recipe.data)
    limit = recipe.train.max_prompt_length
    if recipe.train.max_length < 2 or (limit is not None and limit < 1):
        raise UserError("train.max_length must be at least 2, and train.max_prompt_length at least 1.")
    sources = [(source, *resolve(source, recipe.commits)) for source in recipe.data.mix or [recipe.data]]
    if evaluating:
        sources = [(source, own or part, None) for source, part, own in sources]
    parts = [part for _, *both in sources for part in both if part]
    base = cache_dir("data") / (_cache_key(recipe, chat, parts) + "-eval" * evaluating)
    try:
        base.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(base.with_suffix(".lock")):
            folder = _cached(base, recipe, chat)
            if store.damage(folder):
                folder = _built(base, recipe, chat, sources, evaluating)
    except OSError as error:
        raise UserError(f"Cannot write prepared data to {base.parent}: {error}. XDG_CACHE_HOME moves it.") from error
    return open_prepared(folder)


def _cached(base: Path, recipe: Recipe, chat: Chat) -> Path:
    """Only reading the rows shows which image files they name, so a note beside the folder remembers that."""
    try:
        note = json.loads(base.with_suffix(".images").read_bytes())
        names, has_images = note["files"], note["has_images"]
    except (OSError, ValueError, KeyError):
        return base
    return _with_images(base, recipe, chat, {name: image_changes.current_hash(name) for name in names}, has_images)


def _with_images(base: Path, recipe: Recipe, chat: Chat, files: image_changes.Hashes, has_images: bool) -> Path:
    seen_as = chat.vision.fingerprint if has_images else None
    return base.with_name(f"{base.name}-{fingerprint([files, image_changes.whereabouts(recipe.data), seen_as]).hex()}")


def _built(base: Path, recipe: Recipe, chat: Chat, sources: Sources, evaluating: bool) -> Path:
    draft, note = base.with_suffix(".partial"), base.with_suffix(".images")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    try:
        builder = _Builder(recipe, chat, draft)
        with contextlib.closing(builder.images) as images:
            builder.build(sources, draft, evaluating)
        store.seal(draft)
        folder, files, unsettled = base, images.files, images.downloader.may_do_better
        note.unlink(missing_ok=True)
        if files or builder.saw_images or unsettled:
            folder = _with_images(base, recipe, chat, files, builder.saw_images)
            if not unsettled:  # Without the note, the next command reads the rows and tries again.
                write_atomically(note, json.dumps({"files": list(files), "has_images": builder.saw_images}))
        if store.damage(folder):  # Otherwise it has these very rows, and another command may be reading them.
            shutil.rmtree(folder, ignore_errors=True)
            draft.rename(folder)
        return folder
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _cache_key(recipe: Recipe, chat: Chat, parts: list[Part]) -> str:
    tokenizer, train, images = chat.tokenizer, recipe.train, recipe.images
    vocabulary = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
    return fingerprint(
        [
            [hashlib.sha256(file.read_bytes()).hexdigest() for file in sorted(Path(__file__).parent.glob("*.py"))],
            [version("transformers"), version("tokenizers")],
            [part.identity for part in parts],
            [recipe.stage_spec.rows, recipe.stage_spec.head],
            [recipe.stage, dataclasses.asdict(recipe.data), recipe.loss.desirable_weight],
            [recipe.loss.undesirable_weight, train.max_length, train.max_prompt_length, train.packing],
            [train.assistant_only, train.seed, recipe.is_online and recipe.online.max_new_tokens],
            [vocabulary, tokenizer.chat_template, tokenizer.special_tokens_map, chat.terminators, adds_bos(tokenizer)],
            [images.processor, images.max_side, images.max_pixels, images.download],
        ]
    ).hex()


class _Builder:
    """One pass over the sources writes every example; a second, over the ids alone, divides them."""

    def __init__(self, recipe: Recipe, chat: Chat, folder: Path) -> None:
        self._recipe, self._chat, self._raw = recipe, chat, chat.raw
        self._ledger = Ledger(skip_malformed=recipe.data.on_error == "skip")
        self._encoder = Encoder(recipe, chat, self._ledger)
        self._catalog = Catalog(recipe, self._ledger)
        self._parts: list[dict[str, Any]] = []
        self._writer = ImageWriter(folder, recipe.images)
        self.images = ImageReader(recipe.images, self._writer)
        self.saw_images = False  # Even if their rows were dropped, the processor decided that.

    def build(self, sources: Sources, folder: Path, evaluating: bool) -> None:
        recipe, catalog, ledger = self._recipe, self._catalog, self._ledger
        columns, everything = store.schema(recipe.stage, images=True), folder / "all.arrow"
        prompts = folder / "all.jsonl"
        with prompts.open("w", encoding="ascii") as spool:
            rows = itertools.chain.from_iterable(
                self._rows(index, source, part, own_eval, spool)
                for own_eval in (False, True)
                for index, (source, *both) in enumerate(sources)
                if (part := both[own_eval])
            )
            bar = tqdm(rows, "Preparing data", unit=" rows", delay=2, leave=False, disable=None)
            store.write(everything, columns, bar)

        with_own_eval = {index for index, (_, _, own) in enumerate(sources) if own}
        held = catalog.marked_or_all() if evaluating else catalog.held_out(with_own_eval)
        copies = catalog.copies(held, [source.weight for source, _, _ in sources])
        splits = {"train": copies * ~held, "eval": copies * held}
        wanted = splits["eval" if evaluating else "train"]
        if not wanted.any():
            raise UserError(self._nothing_left(evaluating))
        summary: dict[str, Any] = {"stage": recipe.stage, "max_length": recipe.train.max_length}
        images = self._writer.finish({code for at, codes in catalog.images.items() if copies[at] for code in codes})
        if images:
            summary["images"] = statistics.describe_images(catalog, copies > 0, images.marks())
        if self.images.files:
            image_changes.write(folder, self.images.files, recipe.data)
        columns = store.schema(recipe.stage, images=images is not None)
        files = [folder / f"{split}.arrow" for split in splits]
        for file, (split, chosen) in zip(files, splits.items(), strict=True):
            store.select(everything, file, columns, chosen)
            summary[f"{split}_examples"] = summary[f"{split}_rows"] = int(chosen.sum())
        side_file = held_prompts.write(prompts, splits["eval"], files[1], recipe, self._chat)
        if recipe.train.packing:
            for file, split in zip(files, splits, strict=True):
                summary[f"{split}_rows"] = store.pack(file, recipe.train.max_length)
        everything.unlink()
        prompts.unlink()

        summary |= statistics.describe(catalog, copies > 0, wanted)
        if recipe.stage_spec.rows == Rows.LABELLED:
            summary |= statistics.class_weights(summary["desirable"], summary["undesirable"], recipe.loss)
            if not evaluating and not (summary["desirable"] and summary["undesirable"]):
                ledger.note("Every training row has the same label, so nothing shows the model the other kind")
        summary |= ledger.close(catalog.rows[index] for index in np.flatnonzero(copies))
        worst = next(iter(summary["dropped"]), "")
        if worst in _CURES and summary["dropped"][worst] > summary["kept"]:
            summary["notes"].append(f"Most rows were dropped ({worst}). {_CURES[worst]}")
        summary |= {
            "shape": "; ".join(dict.fromkeys(shape for part in self._parts for shape in part["shapes"])),
            "revision": self._parts[0]["revision"],
            "sources": self._parts,
            "digest": store.digest(files),
            "bytes": {file.name: file.stat().st_size for file in (*files, side_file)},
        }
        (folder / "summary.json").write_text(json.dumps(summary, indent=1), encoding="utf-8")

    def _rows(self, index: int, source: Source, part: Part, own_eval: bool, spool: TextIO) -> Iterator[list[Any]]:
        recipe, ledger = self._recipe, self._ledger
        split = "eval" if own_eval else "train"
        # Rows are numbered from 0 through the training sources, and from 0 again through their own held-out sets.
        first = sum(earlier["read"] for earlier in self._parts if earlier["split"] != split)
        entry: dict[str, Any] = {
            "name": part.name,
            "split": split,
            "revision": part.revision,
            "shapes": [],
            "unused_columns": [],
        }
        self._parts.append(entry)
        records = for_stage(self._records(source, part, entry), recipe.stage, recipe.data, ledger)
        for example in without_twins(self._encoder.examples(records), recipe, ledger):
            if self._catalog.accept(example, index, own_eval):
                record = example.record
                texts = held_prompts.as_json(record, recipe.stage)
                spool.write("\t".join(texts) + "\n")
                more = (
                    [record.label] if recipe.stage_spec.rows == Rows.LABELLED else texts[:2] if recipe.is_online else []
                )
                yield [*example.ids, *more, record.rows[0] - first]

    def _records(self, source: Source, part: Part, entry: dict[str, Any]) -> Iterator[Record]:
        ledger, start = self._ledger, self._ledger.read
        for note in part.notes:
            ledger.note(note)
        for table in part.tables:
            left = None if part.first_rows is None else part.first_rows - (ledger.read - start)
            reader = TableReader(source, self._recipe.stage, self._raw, ledger, self.images)
            yield from reader.records(itertools.islice(table(ledger.note), left))
            self.saw_images |= reader.images.any_placed
            if reader.layout:
                entry["shapes"] = list(dict.fromkeys([*entry["shapes"], reader.layout.describe()]))
                entry["unused_columns"] = list(dict.fromkeys(entry["unused_columns"] + reader.layout.unused))
        entry["read"] = ledger.read - start

    def _nothing_left(self, evaluating: bool) -> str:
        counts = self._ledger.close(self._catalog.rows)
        names = ", ".join(part["name"] for part in self._parts if part["split"] == "train")
        if not counts["dropped"]:
            return f"{names} has no rows to {'evaluate' if evaluating else 'train'} on."
        worst = next(iter(counts["dropped"]))
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in counts["dropped"].items())
        first = f" The first: {counts['first_dropped'][worst]}." if worst in counts["first_dropped"] else ""
        rows = "row" if evaluating else "training row"
        return f"No {rows} is left of {names}. Dropped: {reasons}.{first} {_CURES.get(worst, '')}".strip()

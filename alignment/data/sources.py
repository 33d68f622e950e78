"""Resolve `data.path` to the parts to read: the training rows, and the source's own held-out rows."""

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from alignment.data.archives import File, explained, is_archive
from alignment.data.charsets import Note, listing
from alignment.data.folders import find, holds_data
from alignment.data.hub import HubData
from alignment.data.readers import SUFFIXES, read_file, suffix
from alignment.data.records import HELD_OUT, Row
from alignment.errors import UserError, suggest
from alignment.recipe.commits import commit_key
from alignment.recipe.data_schema import Source


@dataclass
class Part:
    """One split of one source. Each table, a file or a Hub split, is recognised on its own."""

    name: str
    tables: list[Callable[[Note], Iterator[Row]]]
    identity: list[str]  # Changes whenever the content does.
    first_rows: int | None = None
    revision: str | None = None
    notes: list[str] = field(default_factory=list)
    download: Callable[[], None] | None = None  # Keeps a Hub split for runs without a network.


class LocalData:
    """A file, folder, archive or glob, with its files sorted into splits by their names."""

    revision = None

    def __init__(
        self, name: str, files: Sequence[File], root: Path, source: Source, unread: Sequence[str] = ()
    ) -> None:
        self.name, self._source = name, source
        self.notes = [f"{name}: files not read: {listing(list(unread))}"] if unread else []
        self.is_one_file = len(files) == 1
        self._files: dict[str, list[File]] = {}
        for file in files:
            self._files.setdefault(_split_of(file.relative_to(root), source), []).append(file)
        self.splits = list(self._files)

    def tables(self, split: str, first_rows: int | None) -> list[Callable[[Note], Iterator[Row]]]:
        return [partial(read_file, file, self._source) for file in self._files[split]]

    def identity(self, split: str) -> list[str]:
        return [f"{file}:{_hash(file)}" for file in self._files[split]]

    def describe(self, split: str) -> str:
        return f"{split} ({listing([file.name for file in self._files[split]], most=3)})"


def resolve(source: Source, commits: dict[str, str] | None = None) -> tuple[Part, Part | None]:
    """The part to train on, and the source's own held-out part if it has one."""
    if not source.path:
        raise UserError("No data is named. Add data.path=FILE_OR_HUB_ID, or data=NAME for a shipped set.")
    data = _open(source.path, source.data_dir, source, commits or {})
    split = _train_split(data, source.split)
    train = _part(data, split, source.first_rows)
    if source.eval_path or source.eval_data_dir:
        other = _open(source.eval_path or source.path, source.eval_data_dir, source, commits or {})
        held = _eval_split(other, source.eval_split, None) or _train_split(other, None)
        if set(other.identity(held)) & set(train.identity):
            raise UserError(f"The held-out rows of {other.name} are also the training rows. Name another eval_path.")
        own_part = _part(other, held, source.eval_first_rows)
        taken = {(data.name, split), (other.name, held)}
        for part, each in ((train, data), (own_part, other)):
            _note_unread(part, each, [name for name in each.splits if (each.name, name) not in taken])
        return train, own_part
    if data.is_one_file and (source.split or source.eval_split):
        train.notes.append(f"{data.name} is one file, so data.split and data.eval_split do not apply")
    own = None if data.is_one_file else _eval_split(data, source.eval_split, split)
    _note_unread(train, data, [name for name in data.splits if name not in (split, own)])
    return train, _part(data, own, source.eval_first_rows) if own else None


def source_files(source: Source) -> list[Path]:
    """The data files and archives on this machine that a source names, whether or not their split is read."""
    founds = [found for name in (source.path, source.eval_path) if name and (found := find(name))]
    return [path for found in founds for path in found.paths if found.named or holds_data(path) or is_archive(path)]


def _note_unread(part: Part, data: LocalData | HubData, splits: list[str]) -> None:
    if splits:
        names = [data.describe(split) for split in splits] if isinstance(data, LocalData) else splits
        part.notes.append(f"{data.name}: not read: {listing(names)}; data.split and data.eval_split choose")
    part.notes += data.notes if isinstance(data, LocalData) else []
    part.identity += part.notes  # They are cached with the rows, and a new file changes them.


def _part(data: LocalData | HubData, split: str, first_rows: int | None) -> Part:
    name = data.name if data.is_one_file else f"{data.name} [{split}]"
    download = partial(data.download, split, first_rows) if isinstance(data, HubData) else None
    return Part(name, data.tables(split, first_rows), data.identity(split), first_rows, data.revision, [], download)


def _is_held_out(split: str) -> bool:
    return any(word in HELD_OUT for word in _words(split))


def _train_split(data: LocalData | HubData, wanted: str | None) -> str:
    if data.is_one_file:
        return data.splits[0]
    if wanted:
        return _named_split(data, "split", wanted)
    candidates = ["train"] if "train" in data.splits else [name for name in data.splits if not _is_held_out(name)]
    if len(candidates := candidates or data.splits) > 1:
        raise UserError(f"{data.name} has the splits {', '.join(data.splits)}. Choose: data.split={candidates[0]}.")
    return candidates[0]


def _eval_split(data: LocalData | HubData, wanted: str | None, train: str | None) -> str | None:
    if data.is_one_file:
        return data.splits[0]
    if wanted:
        if wanted == train:
            raise UserError(f"data.eval_split={wanted} is the split that is trained on. Name another, or null.")
        return _named_split(data, "eval_split", wanted)
    if train and _is_held_out(train):
        return None
    twins = [(train or "train").replace("train", word) for word in HELD_OUT]  # train_sft goes with test_sft.
    return next((name for name in [*twins, *HELD_OUT] if name in data.splits and name != train), None)


def _named_split(data: LocalData | HubData, key: str, wanted: str) -> str:
    if wanted not in data.splits:
        hint = " data.first_rows takes the first rows." if "[" in wanted else ""
        raise UserError(f"data.{key}={wanted}: {data.name} has no such split. {suggest(wanted, data.splits)}{hint}")
    return wanted


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)]


def _split_of(relative: Path, source: Source) -> str:
    stem = relative.name.partition(".")[0]
    for name in (source.split, source.eval_split):
        if name and name in (stem, *relative.parts[:-1]):
            return name
    if (shard := re.fullmatch(r"(.+)-\d{5}-of-\d{5}.*", stem)) and shard[1] != "data":
        return shard[1]
    if shard and len(relative.parts) > 1:  # A saved DatasetDict has a folder for each split.
        return relative.parts[-2]
    words = [word for part in reversed(relative.parts) for word in _words(part)]
    named = next((word for word in words if word in ("train", *HELD_OUT)), "train")
    return "train" if "train" in _words(relative.name) else named


def _open(name: str, data_dir: str | None, source: Source, commits: dict[str, str]) -> LocalData | HubData:
    if found := find(name, data_dir):
        files, unread = found.sorted_out()
        if not files:
            others = f" It has {listing(unread, most=5)}." if unread else ""
            raise UserError(f"{found.name} has no data files ({' '.join(SUFFIXES)}).{others}")
        return LocalData(found.name, files, found.root, source, unread)
    path = Path(name).expanduser()
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and suffix(path) not in (*SUFFIXES, ".zip"):
        own = name == source.path
        revision = source.revision if own else None
        commit = commits.get(commit_key(name, revision, data=True), revision)
        return HubData(name, source.config if own else None, data_dir, commit)
    beside = [file.name for file in path.parent.iterdir() if suffix(file) in SUFFIXES] if path.parent.is_dir() else []
    hint = suggest(path.name, beside[:50]) if beside else "A Hub id has the form owner/name."
    raise UserError(f"There is no file or folder {path.absolute()}. {hint}")


def _hash(path: File) -> str:
    with explained(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]

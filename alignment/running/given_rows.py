"""Rows in memory become JSON Lines in the cache, named by their content. They are then a file like any other."""

import contextlib
import datetime
import decimal
import json
import re
import sys
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

from alignment.data.columnar import arrow_rows, undecoded
from alignment.data.encoded_images import as_data_url, is_encoded
from alignment.data.pictures import file_of
from alignment.data.records import Malformed
from alignment.errors import UserError
from alignment.files import file_hash, sync
from alignment.paths import cache_dir
from alignment.recipe.weights_identity import digest

_KINDS = "a path, a datasets.Dataset, a DatasetDict, a pandas DataFrame or a list of dicts"
_SPELT = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, uuid.UUID, PurePath)


@contextlib.contextmanager
def as_file(data: Any) -> Iterator[Path]:
    """Yields the `data.path` of these rows. An error that names a line of it names the caller's row instead."""
    # The readers take a file that is named like a shard for the split of that very name.
    tables = {"train.jsonl": ("data", data)}
    if isinstance(data, Mapping):
        if not (_is(data, "datasets", "DatasetDict") or "train" in data):
            raise UserError(f"data= takes {_KINDS}. For a dict of columns, give datasets.Dataset.from_dict(data).")
        if odd := [split for split in data if not re.fullmatch(r"(?!data$)\w+", str(split))]:
            raise UserError(f"A split of data= cannot be called '{odd[0]}'. Name it as in train, test or train_sft.")
        tables = {f"{split}-00000-of-00001.jsonl": (f"data['{split}']", rows) for split, rows in data.items()}
    try:
        folder = _store(tables)
    except OSError as error:
        raise UserError(f"Cannot write the rows to {cache_dir('rows')}: {error}. XDG_CACHE_HOME moves it.") from None
    names = {str(folder / file): name for file, (name, _) in tables.items()}
    try:
        yield folder if isinstance(data, Mapping) else folder / "train.jsonl"
    except UserError as error:
        lines = f"({'|'.join(map(re.escape, names))}), line (\\d+)"
        error.args = (re.sub(lines, lambda found: _row_name(names[found[1]], int(found[2]) - 1), str(error)),)
        raise


def were_given(path: str | None) -> bool:
    return Path(path or "").is_relative_to(cache_dir("rows").absolute())


def keep_private(path: Path) -> None:
    """The user never put rows in memory on a disk, so only the user may read what holds them."""
    with contextlib.suppress(OSError):  # Some file systems have no modes.
        path.chmod(path.stat().st_mode & ~0o077)


def _store(tables: dict[str, tuple[str, Any]]) -> Path:
    for kind in ("rows", "data"):  # The second gets the same rows as token ids.
        cache_dir(kind).mkdir(parents=True, exist_ok=True)
        keep_private(cache_dir(kind))
    with tempfile.TemporaryDirectory(dir=cache_dir("rows"), prefix=".") as draft:
        files = [Path(draft, file) for file in tables]
        for file, (name, rows) in zip(files, tables.values(), strict=True):
            with file.open("w", encoding="ascii") as lines:
                lines.writelines(_lines(name, rows))
            sync(file)
        folder = cache_dir("rows").absolute() / digest(sorted((file.name, file_hash(file)) for file in files))
        folder.mkdir(0o700, exist_ok=True)
        for file in files:
            file.replace(folder / file.name)
    return folder


def _row_name(name: str, index: int) -> str:
    return f"Row {index} of {name} (counting from 0)"


def _lines(name: str, table: Any) -> Iterator[str]:
    index = -1
    for index, row in enumerate(_rows(name, table)):
        try:
            yield json.dumps(_plain(row)) + "\n"
        except (TypeError, Malformed, RecursionError) as error:
            cause = error if not isinstance(error, RecursionError) else "it nests too deeply, or holds itself"
            raise UserError(f"{_row_name(name, index)}: {cause}.") from None
    if index < 0:
        raise UserError(f"{name} has no rows.")


def _rows(name: str, table: Any) -> Iterable[Any]:
    if _is(table, "pandas", "DataFrame"):
        return _frame_rows(name, table)
    if _is(table, "datasets", "Dataset") and table.format["type"] == "custom":
        raise UserError(f"{name} has a transform, which hides its columns' types. Apply it with .map() instead.")
    if _is(table, "datasets", "Dataset") or _is(table, "datasets", "IterableDataset"):
        schema = table.features and table.features.arrow_schema
        return (row.values for row in arrow_rows(name, undecoded(table.with_format(None)), schema))
    if isinstance(table, str | bytes | Mapping | PurePath) or not isinstance(table, Iterable):
        raise UserError(f"{name} is of type {type(table).__name__}. Give {_KINDS}.")
    return table


def _frame_rows(name: str, frame: Any) -> Iterator[dict[str, Any]]:
    """An index is a column too, unless it only numbers the rows or repeats a column."""
    for level, title in enumerate(frame.index.names):
        counts = title is None and frame.index.get_level_values(level).dtype.kind in "iu"
        if not counts and title not in frame.columns:
            frame = frame.assign(**{str(title or f"index_{level}"): frame.index.get_level_values(level)})
    columns = [".".join(filter(None, map(str, each))) if isinstance(each, tuple) else str(each) for each in frame]
    if twice := [column for column in columns if columns.count(column) > 1]:
        raise UserError(f"{name} has two columns called '{twice[0]}'. Rename or drop one.")
    return (dict(zip(columns, cells, strict=True)) for cells in frame.itertuples(index=False, name=None))


def _plain(value: Any, padded: bool = False) -> Any:
    """As JSON holds it. `padded`: within an array from Arrow, which gives each object every key of its column."""
    if isinstance(value, str | int) or value is None:
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(item, padded) for key, item in value.items() if not (padded and item is None)}
    if isinstance(value, list | tuple):
        return [_plain(item, padded) for item in value]
    if hasattr(value, "tolist"):  # NumPy's and torch's numbers and arrays.
        return _plain(value.tolist(), padded=True)
    if value is getattr(sys.modules.get("pandas"), "NA", None):
        return None
    if isinstance(value, (float, *_SPELT)):
        return None if value != value else value if isinstance(value, float) else str(value)
    if isinstance(value, bytes):
        return as_data_url(value) if is_encoded(value) else value.decode(errors="surrogateescape")
    if _is(value, "PIL.Image", "Image"):
        return as_data_url(file_of(value))
    raise TypeError(
        f"it holds a {type(value).__name__}. Give text, numbers, images, lists and dicts, or drop that column"
    )


def _is(value: Any, module: str, name: str) -> bool:
    """Without importing the module, which whoever made the value has done."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))

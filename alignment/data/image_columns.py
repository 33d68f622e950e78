"""Which columns of a table hold images, and what their cells name."""

import re
from typing import Any

from alignment.data.advice import override
from alignment.data.encoded_images import PLACEHOLDER, is_encoded
from alignment.data.image_parts import source_of
from alignment.data.records import Malformed, Row, Unclear
from alignment.data.sample import Sample
from alignment.data.values import as_list, is_blank, normal, parsed, value_at
from alignment.errors import suggest
from alignment.recipe.data_schema import Columns

SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")
NAMES = ("image", "images")
_BETWEEN_PATHS = re.compile(f"(?:{'|'.join(f'(?<={re.escape(each)})' for each in SUFFIXES)})\\s*[,;|\\n]\\s*", re.I)
_NOTHING = ("none", "null", "nan", "n/a", "na", "-")  # How tables spell an empty cell.

Sources = list[str | bytes]


class ImageColumns:
    """They are taken out of a row before its shape is recognised, so every shape can have them."""

    def __init__(self, columns: Columns) -> None:
        self.is_named = columns.images is not None
        self._named = [str(name) for name in as_list(columns.images) if name != ""]
        self.is_expected = bool(self._named)
        self._prompts = {normal(str(name)) for name in as_list(columns.prompt)}
        self._others: dict[str, None] = {}  # Every other name that was met.
        self.found: dict[str, bool] = {}  # Each one's first spelling, and whether any row has an image there.

    def take(self, row: Row) -> tuple[dict[str, Any], dict[str, Any]]:
        """The cells of images, and the row without those of them that are filled."""
        values = row.values
        if values.keys() <= self._others.keys() and not self._named:
            return {}, values
        wanted = [normal(name) for name in self._named] if self.is_named else [*NAMES, *_by_convention(row)]
        cells = {name: value for each in wanted for name, value in values.items() if normal(name) == each}
        inner = {name: value_at(values, name) for name in self._named if "." in name or "[" in name}
        cells |= {name: value for name, value in inner.items() if value is not None}
        for name, value in cells.items():
            first = next((each for each in self.found if normal(each) == normal(name)), name)
            self.found[first] = self.found.get(first, False) or not _is_empty(value)
        if len(self._others) < 1000:
            self._others |= dict.fromkeys(name for name in values if name not in cells)
        rest = {name: value for name, value in values.items() if name not in cells or is_blank(value) or value == []}
        # Named as the prompt, as for captions, the images are all that is asked.
        asked = (name for name in cells if normal(name) in self._prompts)
        return cells, rest | {name: PLACEHOLDER * len(_listed(cells[name])) for name in asked}

    def sources(self, cells: dict[str, Any]) -> Sources:
        columns = {name: found for name, value in cells.items() if (found := _sources(name, value))}
        lists = list(columns.values())
        if self.is_named:
            return [source for each in lists for source in each]
        if any(each != lists[0] for each in lists):
            choices = " or ".join(override("columns.images", name) for name in columns)
            raise Unclear(f"{' and '.join(map(repr, columns))} could each be the images. Choose: {choices}.")
        return lists[0] if lists else []

    def check_found(self) -> None:
        """Rows without images may lack the column, so only a whole table shows that its name is wrong."""
        for name in self._named:
            if normal(name) not in map(normal, self.found):
                raise Unclear(f"data.columns.images={name} names no column. {suggest(name, list(self._others))}")


def passed_over(unused: list[str], sample: Sample) -> list[str]:
    """The columns that are not read although they seem to hold images."""
    inner = [path for path in sample.paths if path.partition(".")[0] in unused]
    names = [name for name in dict.fromkeys([*unused, *inner]) if sample.mostly(name, _seems_an_image)]
    return [name for name in names if not any(name.startswith(f"{other}.") for other in names)]


def _seems_an_image(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    first = first.get("bytes") or first.get("path") if isinstance(first, dict) else first
    return is_encoded(first) or (isinstance(first, str) and first[-8:].lower().rstrip("\"']").endswith(SUFFIXES))


def _by_convention(row: Row) -> tuple[str, ...]:
    """An image folder of `datasets` lists its files in metadata.jsonl, .csv or .parquet."""
    name = row.values.get("file_name") or row.values.get("file_names")
    is_listing = str(getattr(row.origin, "name", "")).startswith("metadata.") and _seems_an_image(name)
    return ("filename", "filenames") if is_listing else ()


def _is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return len(value) < 9 and value.strip().lower() in ("", "[]", *_NOTHING)
    return is_blank(value) or value in ([], {}, b"")


def _listed(value: Any) -> list[Any]:
    if isinstance(value, str) and not is_encoded(value):
        # NumPy writes a list without commas, and Python would read that as one name.
        value = parsed(re.sub(r"(?<=\w')\s+(?=')", ", ", value) if value.startswith("['") else value)
        value = _BETWEEN_PATHS.split(value.strip()) if isinstance(value, str) else value
    if isinstance(value, dict) and value and all(isinstance(each, list) for each in value.values()):
        value = [dict(zip(value, each, strict=True)) for each in zip(*value.values(), strict=False)]
    return [item for item in (value if isinstance(value, list) else [value]) if not _is_empty(item)]


def _sources(name: str, value: Any) -> Sources:
    found = [source_of(item) for item in _listed(value)]
    if None in found:
        raise Malformed(f"'{name}' has no path, address or content of an image: {str(value)[:60]}")
    return [source for source in found if source]

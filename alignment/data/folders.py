"""The files that a local path, folder, zip archive or glob names, and which of them hold data."""

import glob
import re
from dataclasses import dataclass
from pathlib import Path

from alignment.data import image_columns, mimic_it
from alignment.data.archives import File, is_archive, members
from alignment.data.readers import SUFFIXES, suffix
from alignment.errors import UserError, suggest
from alignment.paths import shipped

_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")


@dataclass
class Found:
    name: str
    root: Path
    paths: list[Path]  # As they lie on the disk.
    named: bool = False  # One file was asked for by its name, so it is read whatever that is.

    def sorted_out(self) -> tuple[list[File], list[str]]:
        """The data files, and the names of all the others but hidden files, images and what `datasets` keeps."""
        if self.named:
            return list(self.paths), []
        visible = [path for path in self.paths if path in self.root.parents or self._shows(path)]
        files = [file for path in visible for file in members(path) if self._shows(file)]
        aside = {file for file in files if any(part.startswith("__") for part in file.relative_to(self.root).parts)}
        data = [file for file in files if holds_data(file) and file not in aside]
        data = [file for file in data if suffix(file) != ".txt"] or data
        data, of_images = mimic_it.set_apart(data)
        of_images += [file for file in files if data and suffix(file) in image_columns.SUFFIXES]
        read, saved = {*data, *of_images}, any(suffix(file) == ".arrow" for file in data)
        others = [file for file in files if file not in read and not (saved and _is_metadata(file))]
        return data, [str(file.relative_to(self.root)) for file in others]

    def _shows(self, file: File) -> bool:
        if not Path(str(file)).is_relative_to(self.root):  # In another folder of the archive.
            return False
        parts = file.relative_to(self.root).parts
        return not any(part.startswith((".", "~$")) or part in ("__MACOSX", "__pycache__") for part in parts)


def find(name: str, data_dir: str | None = None) -> Found | None:
    """None if nothing on this machine has that name."""
    if name.startswith("bundled:"):
        bundled = {file.stem: file for file in (shipped("recipes") / "data").glob("*.jsonl")}
        if (stem := name.removeprefix("bundled:")) not in bundled:
            raise UserError(f"There is no {name}. {suggest(stem, bundled)}")
        return Found(name, bundled[stem].parent, [bundled[stem]], named=True)
    path = Path(name).expanduser()
    root = path / (data_dir or "")
    if is_archive(path):
        return Found(str(root), root, [path])
    if path.is_file():
        return Found(name, path.parent, [path], named=True)
    if path.is_dir():
        return Found(str(root), root, _below([root]))
    if glob.has_magic(name):
        root = next(parent for parent in path.parents if not glob.has_magic(str(parent)))
        return Found(name, root, _below(list(root.glob(str(path.relative_to(root))))))
    return None


def holds_data(file: File) -> bool:
    return (
        suffix(file) in SUFFIXES
        and not _is_metadata(file)
        and not re.fullmatch(r"(readme|licen[cs]e)(.*\.txt|\.\w+)", file.name.lower())
        and (not isinstance(file, Path) or file.is_file())
    )


def _below(matches: list[Path]) -> list[Path]:
    """A link to a folder is not followed, and stays in the list so that it is named."""
    paths = {path for match in matches for path in (match.rglob("*") if match.is_dir() else [match])}
    return sorted(path for path in paths if path.is_symlink() or path.is_file())


def _is_metadata(file: File) -> bool:
    """A saved data set's own files, and those that its user's `map` calls left in it."""
    return file.name in _METADATA or bool(re.fullmatch(r"cache-\w+\.arrow", file.name))

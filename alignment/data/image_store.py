"""The images of prepared rows: each file's own bytes, once, one after another in a file beside the ids."""

import contextlib
import json
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from alignment.data.image_marks import Mark, code_of
from alignment.data.pictures import picture, read_image
from alignment.recipe.image_schema import Images

if TYPE_CHECKING:
    from PIL.Image import Image

_BYTES, _INDEX, _SETTINGS = "images.bin", "images.npy", "images.json"


class ImageStore:
    """Holds only an index in memory and no open file, so threads and processes can share it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._images = Images(**json.loads((folder / _SETTINGS).read_bytes()))
        # Five rows: the codes in order, and each one's width, height, offset and length.
        self._index = np.load(folder / _INDEX)

    def __len__(self) -> int:
        return int(self._index.shape[1])

    def __contains__(self, code: int) -> bool:
        return self._entry(code) is not None

    def marks(self) -> list[Mark]:
        return [Mark(*each) for each in self._index[:3].T.tolist()]

    def content(self, code: int) -> bytes:
        """The file as the user gave it."""
        if (entry := self._entry(code)) is None:
            raise KeyError(code)
        with (self.folder / _BYTES).open("rb") as file:
            file.seek(entry[3])
            return file.read(entry[4])

    def picture(self, code: int) -> "Image":
        return picture(self.content(code), self._images)

    def _entry(self, code: int) -> list[int] | None:
        place = int(np.searchsorted(self._index[0], int(code)))
        return self._index[:, place].tolist() if place < len(self) and self._index[0, place] == int(code) else None


def open_store(folder: Path) -> ImageStore | None:
    return ImageStore(folder) if (folder / _INDEX).is_file() else None


class ImageWriter:
    """Takes images as their rows are read. Which rows are kept is known only at the end."""

    def __init__(self, folder: Path, images: Images) -> None:
        self._folder, self._images = folder, images
        self._entries: dict[int, tuple[Mark, int, int]] = {}

    def add(self, content: bytes) -> Mark:
        """Raises `Malformed`."""
        if (code := code_of(content)) not in self._entries:
            mark = read_image(content, self._images)
            with (self._folder / _BYTES).open("ab") as file:
                self._entries[code] = mark, file.tell(), len(content)
                file.write(content)
        return self._entries[code][0]

    def finish(self, kept: Collection[int]) -> ImageStore | None:
        """Leaves only these images, moving them up in place."""
        if not kept:
            (self._folder / _BYTES).unlink(missing_ok=True)
            return None
        index, end = [], 0
        with (self._folder / _BYTES).open("r+b") as file:
            for mark, offset, length in (entry for code, entry in self._entries.items() if code in kept):
                if offset != end:
                    file.seek(offset)
                    content = file.read(length)
                    file.seek(end)
                    file.write(content)
                index.append((*mark, end, length))
                end += length
            file.truncate(end)
        np.save(self._folder / _INDEX, np.ascontiguousarray(np.array(sorted(index), dtype=np.int64).T))
        settings = {"max_side": self._images.max_side, "max_pixels": self._images.max_pixels}
        (self._folder / _SETTINGS).write_text(json.dumps(settings), encoding="ascii")
        return ImageStore(self._folder)


def copy_prepared(source: Path, target: Path) -> None:
    """Copies a prepared folder. The images are never written again, so both folders share them where they can."""

    def copy(old: str, new: str) -> None:
        if Path(old).name == _BYTES:
            with contextlib.suppress(OSError):  # Another file system.
                Path(new).hardlink_to(old)
                return
        shutil.copy2(old, new)

    shutil.copytree(source, target, dirs_exist_ok=True, copy_function=copy)

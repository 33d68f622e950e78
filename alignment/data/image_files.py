"""From what a row says of an image to the image: in the row, beside its file, in an archive, or at an address."""

import io
import posixpath
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, Protocol, runtime_checkable
from urllib.parse import unquote, urlsplit

import xxhash

from alignment.data import encoded_images
from alignment.data.archives import Member, explained, is_archive
from alignment.data.image_changes import Hashes, current_hash
from alignment.data.image_download import Downloader
from alignment.data.image_marks import Mark, code_of
from alignment.data.image_store import ImageWriter
from alignment.data.pictures import FORMATS, read_size
from alignment.data.records import MAX_IMAGE_BYTES, Malformed
from alignment.errors import UserError
from alignment.paths import cache_dir
from alignment.recipe.image_schema import Images

_UNSEEN = (1024, 1024)  # The size that a plan assumes of an image that is not on this machine yet.
_LONGEST_PATH = 4096
_ADDRESS = re.compile(r"https?://", re.I)


@runtime_checkable
class Shelf(Protocol):
    """Images that go by names of its own, and not by paths on this machine."""

    def open_image(self, name: str, reader: "ImageReader", folder: str | None) -> IO[bytes] | None:
        """None leaves the name to be found in `folder`, which is `data.image_dir`. Raises `Malformed`."""


class ImageReader:
    """Without a writer it reads headers only and fetches nothing, and its marks are good for their sizes alone."""

    def __init__(self, images: Images, writer: ImageWriter | None = None) -> None:
        self._images, self._writer = images, writer
        self.resources = ExitStack()
        self.downloader = Downloader(self.resources)
        self.files: Hashes = {}
        self._archives: dict[Path, zipfile.ZipFile] = {}
        self._known: dict[tuple[str, Any, str | None], Mark] = {}

    def close(self) -> None:
        self.resources.close()

    def mark(self, source: str | bytes, origin: Any, folder: str | None = None) -> Mark:
        """`origin` is the row's, and `folder` is `data.image_dir`."""
        if isinstance(source, bytes) or encoded_images.is_encoded(source):
            with _about("an image in the row"):
                return self._read(io.BytesIO(content_of(source)), source)
        key = (source := source.strip()), origin, folder
        if key not in self._known:
            with _about(f"the image '{source[:200]}'"):
                self._known[key] = self._named(*key)
        return self._known[key]

    def depend_on(self, file: Path) -> None:
        if self._writer and (name := str(file.absolute())) not in self.files:
            self.files[name] = current_hash(name)

    def _named(self, name: str, origin: Any, folder: str | None) -> Mark:
        if _ADDRESS.match(name):
            if not self._images.download:
                raise Malformed("is at a remote address, which is fetched only with images.download=true")
            if not self._writer and not self.downloader.kept(name).is_file():
                return Mark(code_of(name.encode()), *(self._images.size or _UNSEEN))
            return self._file(self.downloader.fetch(name))
        if len(name) > _LONGEST_PATH:
            raise Malformed(f"is neither a path nor base64 in one of the formats {', '.join(FORMATS)}")
        if isinstance(origin, Shelf) and (file := origin.open_image(name, self, folder)) is not None:
            with file:
                return self._read(file, name)
        if name.startswith("file://"):
            name = unquote(urlsplit(name).netloc + urlsplit(name).path).removeprefix("localhost")
        elif scheme := re.match(r"\w{2,}://", name):
            raise Malformed(f"is at an address that cannot be fetched ({scheme[0]}); copy it to this machine")
        home = _home(origin, folder)
        # As it is written; then without Windows' separators, and with accents composed or, as on macOS, apart.
        others = (unicodedata.normalize(form, name.replace("\\", "/")) for form in ("NFC", "NFD"))
        for spelling in dict.fromkeys([name, *others]):
            if mark := self._beside(home, spelling):
                return mark
        raise Malformed(
            f"is not in {home}, where relative paths begin unless data.image_dir names another folder"
            if not Path(name).is_absolute()
            else "is not there"
        )

    def _beside(self, home: Path | Member, name: str) -> Mark | None:
        if isinstance(home, Member) and not name.startswith(("/", "~")):
            inner = posixpath.normpath(f"{home.inner}/{name}").lstrip("/")
            try:
                with self._archive(home.archive).open(inner) as file:
                    return self._read(file, f"{home}/{name}")
            except KeyError:
                return None
            except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
                raise Malformed(f"cannot be unpacked from {home.archive} ({error})") from None
        path = Path(str(home), Path.home() / name[2:] if name.startswith("~/") else name)
        try:
            if path.is_file():
                return self._file(path)
        except OSError as error:
            self.files[str(path.absolute())] = None
            raise Malformed(f"cannot be read ({error.strerror})") from None
        self.depend_on(path)
        return None

    def _archive(self, path: Path) -> zipfile.ZipFile:
        if path not in self._archives:
            self.depend_on(path)
            with explained(path):
                self._archives[path] = self.resources.enter_context(zipfile.ZipFile(path))
        return self._archives[path]

    def _file(self, path: Path) -> Mark:
        with path.open("rb") as file:
            if not self._writer:
                return self._read(file, str(path))
            content = file.read(MAX_IMAGE_BYTES + 1)
        # The hash is of the very bytes that were read, in case the file changes meanwhile.
        self.files[str(path.absolute())] = xxhash.xxh3_128_hexdigest(content)
        return self._read(io.BytesIO(content), str(path))

    def _read(self, file: IO[bytes], name: str | bytes) -> Mark:
        if not self._writer:
            code = code_of(name if isinstance(name, bytes) else name.encode(errors="replace"))
            return Mark(code, *read_size(file, self._images))
        if len(content := file.read(MAX_IMAGE_BYTES + 1)) > MAX_IMAGE_BYTES:
            raise Malformed(f"is larger than the limit of {MAX_IMAGE_BYTES:,} bytes")
        with _writing():
            return self._writer.add(content)


@contextmanager
def _about(subject: str) -> Iterator[None]:
    try:
        yield
    except Malformed as cause:
        raise Malformed(f"{subject} {cause}") from None


@contextmanager
def _writing() -> Iterator[None]:
    """A full disk is no fault of the row's."""
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot write images to {cache_dir('data')}: {error}. XDG_CACHE_HOME moves it.") from error


def content_of(source: str | bytes) -> bytes:
    try:
        return source if isinstance(source, bytes) else encoded_images.decoded(source)
    except ValueError:
        raise Malformed("is not valid base64") from None


def _home(origin: Path | Member | None, folder: str | None) -> Path | Member:
    if folder:
        if is_archive(path := Path(folder).expanduser()):
            return Member(path, "")
        if not path.is_dir():
            raise UserError(f"data.image_dir={folder} is no folder or zip archive. It was sought at {path.absolute()}.")
        return path.absolute()
    if isinstance(origin, Member):
        return Member(origin.archive, origin.inner.rpartition("/")[0])
    # Rows from Python were written to the cache, and their paths are the caller's.
    if origin is None or origin.is_relative_to(cache_dir("rows").absolute()):
        return Path.cwd()
    return origin.absolute().parent

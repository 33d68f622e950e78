"""Every spelling of an image as a part of a turn, or as the value of a column.

Turns are read many times, also on trial, and without their file. So a part first becomes a reference in the turn's
text, and `image_rows` loads it once the row is understood.
"""

import secrets
from typing import Any

from alignment.data.encoded_images import as_data_url, is_encoded
from alignment.data.records import Malformed
from alignment.data.values import Fields, normal

# Around a reference. No file can hold it, and it is gone before a record leaves the reader.
SEAL = f"<{secrets.token_hex(12)}>"
_TYPES = ("image", "imageurl", "inputimage", "imagefile", "imagepath", "imagebase64")
_FILES = ("inlinedata", "filedata")  # Gemini's, for media of any kind.
_CONTENT = ("bytes", "data", "base64", "b64json")
_PLACES = (*_TYPES, *_FILES, "source", "url", "fileuri", "uri", "path", "src", "value", "content")


def reference(source: str | bytes | None) -> str:
    """Without a source, it stands for the next image of the row's column."""
    return f"{SEAL}{as_data_url(source) if isinstance(source, bytes) else source or ''}{SEAL}"


def text_length(text: str) -> int:
    return sum(map(len, text.split(SEAL)[::2]))


def is_image(kind: str, fields: Fields) -> bool:
    """`kind` is the part's type. Gemini, Bedrock and Qwen have none, and say it by a key."""
    if kind:
        return normal(kind) in _TYPES
    if file := next((value for key in _FILES if isinstance(value := fields.peek(key), dict)), None):
        media = str(Fields(file).peek("mimetype") or "image/")
        if not media.startswith("image/"):
            raise Malformed(f"a turn has a part of type '{media[:40]}', and only text and images can be trained on")
        return True
    return any(fields.peek(key) is not None for key in _TYPES)


def source_in(fields: Fields) -> str | bytes | None:
    """The path, address or content that an object holds, however deep. None if it only marks a place."""
    if isinstance(content := fields.take(*_CONTENT), str):
        return content if is_encoded(content) else f"data:;base64,{content}"
    if content is not None or (content := fields.take(*_PLACES)) is not None:
        if (source := source_of(content)) is None:
            raise Malformed(f"an image has no path, address or content: {str(content)[:60]}")
        return source
    if fields.peek("fileid"):
        raise Malformed("an image is given by a file id, which only its vendor can read; give a path or base64")
    return None


def source_of(value: Any) -> str | bytes | None:
    if isinstance(value, dict):
        return source_in(Fields(value))
    if isinstance(value, bytes):  # Some writers of Parquet do not mark text as text.
        return value.decode() if value.isascii() and not is_encoded(value) else value
    if not isinstance(value, str):
        raise Malformed(f"an image is given as {str(value)[:40]}, which is no path, address, base64 or bytes")
    return value

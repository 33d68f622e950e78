"""Images that stand in a row itself: as bytes, as base64 or as a data URL."""

import base64
import re
from typing import Any
from urllib.parse import unquote_to_bytes

PLACEHOLDER = "<image>"
# How the files of each format begin, and the same in base64.
_MAGIC = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF.{4}WEBP|BM.{4}\0{4}|II[*+]\0|MM\0[*+]|.{4}ftypavi[fs]", re.S)
_BASE64 = r"(?:[/_]9j[/_]|iVBORw0KGg|R0lGOD|UklGR|Qk[0-3]|SUk[qr]A|TU0AK|AAAA.{2}Z0eXBhdml)[\w+/-]{24}"
_WHOLE = re.compile(rf"\s*(?:data:image/|data:[\w/.+-]*;base64,|{_BASE64})", re.A)
_INSIDE = re.compile(r"data:image\\?/[\w.+-]+;base64,(?:[\w+/=-]+|\\/)++", re.A)  # Of turns that are saved as text.
_USUAL_ALPHABET = str.maketrans("-_", "+/", " \t\r\n=")


def is_encoded(value: Any) -> bool:
    if isinstance(value, bytes):
        return bool(_MAGIC.match(value))
    return isinstance(value, str) and bool(_WHOLE.match(value)) and "." not in value[-6:]


def encoded_length(value: str | bytes) -> int:
    """How much of this value is images."""
    if is_encoded(value):
        return len(value)
    if isinstance(value, bytes) or ";base64," not in value:
        return 0
    return sum(found.end() - found.start() for found in _INSIDE.finditer(value))


def as_data_url(content: bytes) -> str:
    return f"data:image/*;base64,{base64.b64encode(content).decode()}"


def decoded(text: str) -> bytes:
    """Of a data URL, or of base64 in either alphabet, with or without padding. Raises `ValueError`."""
    if text.lstrip().startswith("data:"):
        header, _, text = text.partition(",")
        if not header.endswith(";base64"):
            return unquote_to_bytes(text)
    text = text.translate(_USUAL_ALPHABET)
    return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)


def without_encoded(value: Any) -> Any:
    """The same value, with a placeholder for each image."""
    if isinstance(value, dict):
        return {key: without_encoded(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(without_encoded, value))
    if is_encoded(value):
        return PLACEHOLDER
    return _INSIDE.sub(PLACEHOLDER, value) if isinstance(value, str) else value

"""How an image stands in a row: as a mark in a turn's text, and as a code among token ids.

Both are made from the image's content. So whatever compares, shares or caches rows by their text or their ids tells
images apart without knowing of them. A code is negative, so code that forgets about images fails instead of dropping
them.
"""

import hashlib
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

EDGE = "\ufdd0"  # Unicode keeps this one for a program's own use.
_MARK = re.compile(f"{EDGE}([0-9a-f]{{16}}):([0-9]+)x([0-9]+){EDGE}")
_FIRST_CODE = -(2**62)


class Mark(NamedTuple):
    """One image. Its size is the one that a person sees, after any orientation tag."""

    code: int
    width: int
    height: int

    def __str__(self) -> str:
        return f"{EDGE}{-self.code:016x}:{self.width}x{self.height}{EDGE}"


def code_of(content: bytes) -> int:
    """What takes the place of each of the model's image tokens, for the image file with this content."""
    return _FIRST_CODE - (int.from_bytes(hashlib.blake2b(content, digest_size=8).digest()) >> 2)


def is_code(ids: Any) -> Any:
    """For an id, an array or a tensor."""
    return ids <= _FIRST_CODE


def codes_in(ids: Iterable[int]) -> list[int]:
    """Each image once, in order."""
    return list(dict.fromkeys(each for each in ids if each <= _FIRST_CODE))


def without_codes(ids: Iterable[int]) -> list[int]:
    """What a tokenizer can decode."""
    return [each for each in ids if each > _FIRST_CODE]


def split(text: str) -> list[str | Mark]:
    """A turn's content as its passages and images, in order. No passage is empty."""
    found: list[str | Mark] = []
    place = 0
    for match in _MARK.finditer(text):
        found += [text[place : match.start()], Mark(-int(match[1], 16), int(match[2]), int(match[3]))]
        place = match.end()
    return [each for each in (*found, text[place:]) if each]


def marks_in(text: str) -> list[Mark]:
    return [each for each in split(text) if isinstance(each, Mark)] if EDGE in text else []


def readable(text: str, image: str = "<image>") -> str:
    """For people, and for whatever reads text alone."""
    return _MARK.sub(lambda _: image, text)

"""The encoding of a user's text file, whether data or a recipe, as chardet tells it."""

import re

from alignment.errors import UserError

MOST_BYTES = 64 << 20  # A file's first accent may come late, and chardet looks at 200 kB unless told.
_UTF_8 = ("utf-8", "utf-8-sig")
_WIDE = ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_CODE_PAGES = (
    "cp1252", "cp1251", "koi8-r", "cp1253", "cp1255", "cp1256", "cp874", "gb18030", "big5hkscs", "cp932", "cp949",
)  # fmt: skip


def encoding_of(head: bytes, name: str, cure: str) -> str:
    """The name of a Python codec, for a file that begins with these bytes."""
    import chardet

    choices = ("ascii", *_UTF_8, *_WIDE, *_CODE_PAGES)
    found = chardet.detect(head, max_bytes=MOST_BYTES, include_encodings=choices, compat_names=False)
    if found["encoding"] in _CODE_PAGES and (line := _damaged_line(head)):
        raise UserError(f"{name}, line {line} has bytes that are not UTF-8, though other text in the file is. {cure}")
    return "utf-8" if found["encoding"] in (None, "ascii") else str(found["encoding"])


def _damaged_line(head: bytes) -> int | None:
    """One bad byte makes chardet name a code page for UTF-8, which would garble every other accent in the file."""
    text = head.decode(errors="replace")
    if 0 < 2 * text.count("\ufffd") <= len(text) - len(text.encode("ascii", "ignore")):
        return text.count("\n", 0, text.index("\ufffd")) + 1
    return None


def remark(head: bytes, name: str, encoding: str, cure: str) -> str | None:
    """What to tell the user of a file's encoding, with a piece of the text to judge a code page by."""
    told = f"{name} is not UTF-8 and was read as {encoding.replace('cp1252', 'Windows-1252')}; {cure}"
    if encoding in _CODE_PAGES and (piece := re.search(rb'[\x80-\xff][^\r\n",]{0,20}', head)):
        word = re.split(rb"\W", head[max(0, piece.start() - 20) : piece.start()])[-1]
        return f"{told} if {(word + piece[0]).decode(encoding, 'ignore')!r} is garbled"
    return told if encoding in _WIDE else None

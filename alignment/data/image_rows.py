"""Puts a row's images where they belong in its records, as marks."""

import json
import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from alignment.data import turns
from alignment.data.encoded_images import PLACEHOLDER
from alignment.data.image_columns import Sources
from alignment.data.image_marks import EDGE, Mark, marks_in
from alignment.data.image_parts import SEAL, reference, text_length
from alignment.data.records import MAX_IMAGES, MAX_ROW_CHARS, TOO_LARGE, Malformed, Record, Turn
from alignment.data.values import is_blank, normal

_OTHER_MEDIA = ("video", "videos", "audio", "audios")
_ANY_PLACEHOLDER = re.compile("<(?:image|video|audio)>")
_IN_AN_ANSWER = "an answer has an image, and a model can only be trained to write text"


def inspect(records: list[Record], values: dict[str, Any], has_listed: bool) -> bool:
    """Whether the row has images. Refuses text that would pass for a mark, and media that would be left out."""
    texts = [text for record in records for text in _texts(record)]
    has_images = has_listed or any(SEAL in text for text in texts)
    if any(EDGE in text and (has_images or marks_in(text)) for text in texts):
        raise Malformed("its text has the character U+FDD0, which is reserved for marking images")
    for name, value in values.items():
        if (plain := normal(name)) in _OTHER_MEDIA and not is_blank(value) and value != []:
            if has_images or any(map(_ANY_PLACEHOLDER.search, texts)):
                raise Malformed(f"it has '{name}', and only text and images can be trained on")
        elif has_images and plain in ("rejectedimage", "rejectedimages") and value:
            raise Malformed(f"it has '{name}', and both answers of a pair must follow the same images")
    return has_images


def _texts(record: Record) -> Iterator[str]:
    """What a template may write next to each other stands together."""
    if record.text is not None:
        yield record.text
    for answer in record.answers or [[]]:
        yield "".join([turn["content"].strip() for turn in record.prompt + answer])
    rest = [turn for each in (record.prompt, *record.answers) for turn in each if len(turn) > 2]
    if rest or record.tools or record.template_args:
        others = [[turn | {"content": ""} for turn in rest], record.tools, record.template_args]
        yield json.dumps(others, ensure_ascii=False, default=str)


def check_length(records: list[Record]) -> None:
    """A row's images count against a limit of their own, which must not let through text that only looks like one."""
    if any(text_length(text) > MAX_ROW_CHARS for record in records for text in _texts(record)):
        raise Malformed(TOO_LARGE)


class Placer:
    """For one row. `listed` are the images of its column, and None if its table has none, where <image> is text."""

    def __init__(self, listed: Sources | None, load: Callable[[str | bytes], Mark]) -> None:
        self._has_column, self._listed, self._load = listed is not None, listed or [], cache(load)

    def place(self, records: list[Record], whole: Callable[[], list[Turn]]) -> None:
        """`whole` gives the row's conversation, of which a record may have only the first turns."""
        for record in records:
            if record.text is not None:
                record.prompt = [{"role": "user", "content": record.text}]
        readings = [record.prompt + answer for record in records for answer in record.answers or [[]]]
        said = [turn for reading in readings for turn in reading if turn["role"] == "assistant"]
        if any(SEAL in turn["content"] or SEAL in turn.get("reasoning_content", "") for turn in said):
            raise Malformed(_IN_AN_ANSWER)
        sources = max(map(self._sources, readings), key=len)
        if sources.count("") != len(self._listed):
            sources = max(sources, self._sources(whole()), key=len)
        if max(len(sources), len(self._listed)) > MAX_IMAGES:
            raise Malformed(f"it has more images than the limit of {MAX_IMAGES:,}")
        unplaced = self._unplaced(sources, said)
        for record in records:
            prompt = _opened(record.prompt, unplaced) if unplaced else record.prompt
            record.answers = [self._filled(prompt + answer)[len(prompt) :] for answer in record.answers]
            record.prompt = self._filled(prompt)
            if record.text is not None:
                record.text, record.prompt = record.prompt[0]["content"], []

    def _unplaced(self, sources: list[str], said: list[Turn]) -> int:
        """How many of the column's images have no placeholder: none, or all."""
        slots, count = sources.count(""), len(self._listed)
        if slots == count:
            return 0
        if self._has_column and slots < count and any(PLACEHOLDER in turn["content"] for turn in said):
            raise Malformed(_IN_AN_ANSWER)
        if not sources:
            return count
        if not slots and list(map(self._load, sources)) == list(map(self._load, self._listed)):
            return 0  # The column only lists the turns' own images again.
        cure = "" if self._has_column else "; if a column holds the images, add data.columns.images=NAME"
        raise Malformed(f"it has {_counted(count, 'image')} for {_counted(slots, 'placeholder')}{cure}")

    def _pieces(self, turn: Turn) -> list[str]:
        """Passages, with a source between each two. An empty source is a placeholder."""
        if turn["role"] == "assistant":
            return [turn["content"]]
        text = turn["content"].replace(PLACEHOLDER, reference(None)) if self._has_column else turn["content"]
        return list(text.split(SEAL))

    def _sources(self, conversation: list[Turn]) -> list[str]:
        return [source for turn in conversation for source in self._pieces(turn)[1::2]]

    def _filled(self, conversation: list[Turn]) -> list[Turn]:
        listed, filled = iter(self._listed), []
        for turn in conversation:
            if len(pieces := self._pieces(turn)) > 1:
                pieces[1::2] = [str(self._load(source or _next(listed))) for source in pieces[1::2]]
                turn = turns.changed(turn, content="".join(pieces))
            filled.append(turn)
        return filled


def _next(listed: Iterator[str | bytes]) -> str | bytes:
    if (source := next(listed, None)) is None:
        raise Malformed("one of its answers follows more placeholders than the row has images")
    return source


def _opened(prompt: list[Turn], count: int) -> list[Turn]:
    """Images without placeholders open the first user turn, as in TRL."""
    slots = reference(None) * count
    first = next((place for place, turn in enumerate(prompt) if turn["role"] == "user"), None)
    if first is None:
        return [*prompt, {"role": "user", "content": slots}]
    opening = turns.changed(prompt[first], content=slots + prompt[first]["content"])
    return [*prompt[:first], opening, *prompt[first + 1 :]]


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"

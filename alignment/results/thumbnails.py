"""The images of the report's prompts, small enough to be written into its page."""

import contextlib
from dataclasses import dataclass
from typing import Any

from alignment.data.image_marks import Mark
from alignment.data.image_urls import data_url
from alignment.runs import Run

SIDE, QUALITY = 224, 75
MOST_OF_A_PROMPT, MOST_BYTES = 16, 4 * 2**20


@dataclass(frozen=True)
class Thumbnail:
    url: str
    width: int  # Of the image that the model's processor was given.
    height: int


def name_of(mark: Mark) -> str:
    """What eval.json calls an image. It is a hash of its file."""
    return f"{-mark.code:016x}"


def thumbnails(run: Run, replies: list[dict[str, Any]]) -> list[list[Thumbnail]]:
    """For each reply of eval.json: its first images, for as long as the page has room and the run still has them."""
    found: list[list[Thumbnail]] = [[] for _ in replies]
    if not any(reply.get("images") for reply in replies):
        return found
    from alignment.data.image_store import open_store

    # A report is also wanted of a run without its data/.
    with contextlib.suppress(OSError, ValueError, KeyError, EOFError):
        store, room = open_store(run.data), MOST_BYTES
        if store is None:
            return found
        for own, reply in zip(found, replies, strict=True):
            for name in reply.get("images", [])[:MOST_OF_A_PROMPT]:
                picture = store.picture(-int(name, 16))
                url = data_url(picture, SIDE, QUALITY)
                if (room := room - len(url)) < 0:
                    return found
                own.append(Thumbnail(url, *picture.size))
    return found

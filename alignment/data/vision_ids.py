"""Rendered text with marks as token ids, which are the processor's own but for the codes."""

from dataclasses import dataclass
from typing import Any

from alignment.data.image_marks import Mark, marks_in, split
from alignment.data.records import Dropped
from alignment.data.template import MARKER_IN_TEXT
from alignment.data.tokenizer import Chat, adds_bos


@dataclass(slots=True)
class Seen:
    """What the tokenizers library calls an encoding, for a text with images."""

    ids: list[int]
    offsets: list[tuple[int, int]]  # In the text with its marks. Each token of an image spans the whole mark.
    fixed: list[bool]  # An image's tokens and markers, which are never cut and never trained.
    ends: list[int]  # For each image, how many tokens it takes to have all of it.

    def __len__(self) -> int:
        return len(self.ids)


def coded_ids(chat: Chat, text: str) -> list[int]:
    """Of what a `Renderer` has written, with images or without."""
    if marks_in(text):
        return encode(chat, text).ids
    return list(chat.tokenizer.encode(text, add_special_tokens=False, verbose=False))


def encode(chat: Chat, text: str) -> Seen:
    vision, tokenizer = chat.vision, chat.tokenizer
    written, spans, owners = "", list[tuple[int, int]](), list[int]()
    # A processor leaves BOS to the tokenizer, unless the template has written it.
    if adds_bos(tokenizer) and not text.startswith(tokenizer.bos_token):
        written = tokenizer.bos_token
        spans, owners = [(0, 0)] * len(written), [0] * len(written)
    codes = [0]  # By the number of the image. Text belongs to none, which is 0.
    parts, place = split(text), 0
    for part, (lead, own) in zip(parts, vision.spelt(parts), strict=True):
        end = place + len(str(part))
        if isinstance(part, Mark):
            codes.append(part.code)
            before = vision.around[0]
            marked = len(before) if written.endswith(before) else 0
            owners[len(owners) - marked :] = [len(codes) - 1] * (marked + len(own))
            spans += [(place, end)] * len(own)
        else:
            start, after = place + part.find(own), vision.around[1]
            marked = len(after) if own.startswith(after) else 0
            owners += [0] * len(lead) + [len(codes) - 1] * marked + [0] * (len(own) - marked)
            spans += [(start, start)] * len(lead) + [(each, each + 1) for each in range(start, start + len(own))]
        written, place = written + lead + own, end
    encoding = tokenizer([written], add_special_tokens=False, return_attention_mask=False, verbose=False).encodings[0]
    return _coded(encoding, [*spans, (place, place)], [*owners, 0], codes, vision.token_id)


def _coded(encoding: Any, spans: list[tuple[int, int]], owners: list[int], codes: list[int], token_id: int) -> Seen:
    """`spans` and `owners` have an entry for each character that was tokenized."""
    seen = Seen([], [], [], [0] * (len(codes) - 1))
    for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
        last = max(start, end - 1)
        owner = owners[start] or owners[last]
        if token == token_id and not owner:
            raise Dropped(MARKER_IN_TEXT)
        seen.ids.append(codes[owner] if token == token_id else token)
        seen.offsets.append((spans[start][0], spans[last][end > start]))
        seen.fixed.append(bool(owner))
        if owner:
            seen.ends[owner - 1] = len(seen)
    return seen

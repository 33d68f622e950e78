"""Records as token ids within the length limits.

A whole conversation is tokenized at once and then divided, so a token that spans the prompt's end is the answer's.
"""

import itertools
import os
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

from alignment.data import vision_ids
from alignment.data.image_marks import marks_in
from alignment.data.records import Dropped, Ledger, Malformed, Record, Turn
from alignment.data.rendering import Form, Renderer, Unaligned, trained_turns
from alignment.data.template import Tools
from alignment.data.tokenizer import Chat, expects_bos
from alignment.data.vision_ids import Seen
from alignment.recipe.schema import Recipe
from alignment.specs import Rows

_BATCH_CHARS = 500_000  # Enough text to keep the tokenizer's threads busy, and little memory.
_LEAST_TEXT = 32  # Beside its images, neither a prompt nor an answer is cut to fewer tokens than this.
NO_ROOM = "images too long"
NO_ROOM_CURE = "Raise train.max_length, or make an image fewer tokens with images.max_side or images.processor"


@dataclass(slots=True)
class Example:
    """What the trainer gets: a prompt and up to two answers, or for SFT the ids and their mask."""

    record: Record
    ids: list[list[int]]
    lengths: list[int]  # Before truncation: the prompt and each answer, or for SFT the whole.
    truncated: bool


@dataclass(slots=True)
class _Draft:
    record: Record
    renderer: Renderer
    texts: list[str]
    start: int = 0  # Characters of prompt in each text.
    turns: list[Turn] | None = None
    tools: Tools = None


def prompt_room(prompt: int, answer: int, max_length: int, max_prompt_length: int | None) -> int:
    """How many of a prompt's last tokens stay. Without a limit of its own, it yields up to half the row."""
    if max_prompt_length is not None and max_prompt_length < max_length:
        return min(prompt, max_prompt_length)
    return min(prompt, max(max_length - answer, max_length // 2))


class Encoder:
    def __init__(self, recipe: Recipe, chat: Chat, ledger: Ledger) -> None:
        self._stage, self._train, self._data = recipe.stage_spec, recipe.train, recipe.data
        self._online, self._sample_length = recipe.is_online, recipe.online.max_new_tokens
        self._chat, self._tokenizer, self._ledger = chat, chat.tokenizer, ledger
        self._renderer = Renderer(chat, "markers" in recipe.data.keep, ledger)
        self._bos = chat.tokenizer.bos_token_id if expects_bos(chat.tokenizer) else None
        self._pad = chat.tokenizer.pad_token_id
        self._added = set(chat.tokenizer.added_tokens_decoder)

    def examples(self, records: Iterable[Record]) -> Iterator[Example]:
        batch: list[_Draft] = []
        size = 0
        for record in records:
            try:
                batch.append(self._draft(record))
            except (Dropped, Malformed) as error:
                self._reject(record, error)
                continue
            size += sum(map(len, batch[-1].texts))
            if size > _BATCH_CHARS:
                yield from self._encode(batch)
                batch, size = [], 0
        yield from self._encode(batch)

    def prompt_ids(self, record: Record) -> list[int]:
        """The prompt of a record that has no answer, ready for generation, in any stage."""
        draft = self._draft(record)
        return self._prompt(draft, self._encoding(draft.texts[0])).ids[0]

    def _reject(self, record: Record, error: Exception) -> None:
        if isinstance(error, Malformed):
            self._ledger.malformed(record.rows, record.where, str(error))
        else:
            self._ledger.drop(record.rows, str(error), record.where)
            if str(error) == NO_ROOM:
                self._ledger.note(f"An image is never cut, so rows whose images do not fit are dropped. {NO_ROOM_CURE}")

    def _draft(self, record: Record) -> _Draft:
        if record.text is not None:
            return _Draft(record, self._renderer, [self._renderer.plain(record.text)])
        renderer = self._renderer.for_row(record)
        prompt, answers, tools = renderer.adapt(record)
        if not answers:
            served = renderer.render(prompt, tools, generation=True)
            renderer.account(record, renderer.faults(prompt, tools, served, "served"))
            # A closing space is part of an answer's first token in most vocabularies, and is left for it to write.
            return _Draft(record, renderer, [served + "The" * served.endswith(" ")], len(served))
        turns = prompt + answers[0]
        if not self._stage.is_scorer:  # A reward model writes no reply, and is served the template's own rendering.
            trained = (
                [turns[i] for i in trained_turns(turns)]
                if self._stage.rows == Rows.CONVERSATIONS
                else [a[-1] for a in answers]
            )
            renderer = renderer.for_answers(record, trained)
        if renderer is not self._renderer:  # Its prompt may be rendered again, for evaluation.
            record = replace(record, template_args=renderer.template.args)
        if self._stage.rows == Rows.CONVERSATIONS:
            return _Draft(record, renderer, [renderer.render(turns, tools)], turns=turns, tools=tools)
        served = renderer.render(prompt, tools, generation=True)
        form: Form = "whole" if self._stage.is_scorer else "answered"
        texts, faults = [], []
        for answer in answers:
            turns = prompt + answer
            text = (
                renderer.render(turns, tools) if form == "whole" else renderer.answered(prompt, served, answer, tools)
            )
            texts.append(text)
            faults += renderer.faults(turns, tools, text, form)
        renderer.account(record, faults)
        aligned = all(text.startswith(served) for text in texts)
        return _Draft(record, renderer, texts, len(served if aligned else os.path.commonprefix([served, *texts])))

    def _tokenize(self, texts: list[str]) -> list[Any]:
        # The template has written every special token that serving will see.
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return list(self._tokenizer(texts, **options).encodings) if texts else []

    def _encoding(self, text: str, plain: Any = None) -> Any:
        """`plain` is the text's encoding if it has no image."""
        if marks_in(text):
            return vision_ids.encode(self._chat, text)
        return self._tokenize([text])[0] if plain is None else plain

    def _encode(self, batch: list[_Draft]) -> Iterator[Example]:
        encodings = iter(self._tokenize([text for draft in batch for text in draft.texts]))
        for draft in batch:
            own = list(itertools.islice(encodings, len(draft.texts)))
            try:
                own = list(map(self._encoding, draft.texts, own))
                if self._stage.rows == Rows.CONVERSATIONS:
                    yield from self._conversation(draft, own[0])
                elif self._online:
                    yield self._prompt(draft, own[0])
                else:
                    yield self._preference(draft, own)
            except (Dropped, Malformed) as error:
                self._reject(draft.record, error)

    def _first_token(self, ids: list[int], offsets: list[tuple[int, int]], start: int) -> int:
        index = bisect_right(offsets, start, key=itemgetter(1))
        # A marker that swallows the white space after it is still the prompt's.
        return index + (index < len(ids) and offsets[index][0] < start and ids[index] in self._added)

    def _keep_end(self, prompt: list[int], answer: int, encoding: Any, sampled: bool = False) -> list[int]:
        if isinstance(encoding, Seen) and any(fixed := encoding.fixed[: len(prompt)]):
            return self._keep_images(prompt, fixed, answer, 0 if sampled else min(answer, _LEAST_TEXT))
        room = prompt_room(len(prompt), answer, self._train.max_length, self._train.max_prompt_length)
        if 1 < room < len(prompt) and prompt[0] == self._bos:  # Models that expect BOS degrade without it.
            return [prompt[0], *prompt[len(prompt) - room + 1 :]]
        return prompt[len(prompt) - room :]

    def _keep_images(self, prompt: list[int], fixed: list[bool], answer: int, least_answer: int) -> list[int]:
        """Every image, and the end of the text. The text and the answer share what the images leave."""
        max_length, max_prompt = self._train.max_length, self._train.max_prompt_length
        fixed[0] |= prompt[0] == self._bos
        text = [place for place, stays in enumerate(fixed) if not stays]
        held = len(prompt) - len(text)
        most = min(max_length - least_answer, max_prompt or max_length) - held
        room = prompt_room(len(text), answer, max_length - held, None if max_prompt is None else max_prompt - held)
        if (room := max(min(room, most), min(len(text), _LEAST_TEXT))) > most:
            raise Dropped(NO_ROOM)
        cut = set(text[: len(text) - room])
        return [token for place, token in enumerate(prompt) if place not in cut]

    def _prompt(self, draft: _Draft, encoding: Any) -> Example:
        ids = encoding.ids
        if draft.start < len(draft.texts[0]):
            ids = ids[: self._first_token(ids, encoding.offsets, draft.start)]
        if not ids:
            raise Dropped("empty prompt")
        kept = self._keep_end(ids, self._sample_length, encoding, sampled=True)
        return self._checked(Example(draft.record, [kept], [len(ids)], len(kept) < len(ids)))

    def _preference(self, draft: _Draft, encodings: list[Any]) -> Example:
        sides = [encoding.ids for encoding in encodings]
        cut = min(self._first_token(ids, e.offsets, draft.start) for ids, e in zip(sides, encodings, strict=True))
        while sides[0][:cut] != sides[-1][:cut]:  # An answer can change how the prompt's last word is divided.
            cut -= 1
        answers = [ids[cut:] for ids in sides]
        lengths = [cut, *map(len, answers)]
        if not cut or not all(answers):
            raise Dropped("empty answer" if cut else "empty prompt")
        prompt = self._keep_end(sides[0][:cut], max(lengths[1:]), encodings[0])
        kept = [answer[: self._train.max_length - len(prompt)] for answer in answers]
        truncated = len(prompt) < cut or kept != answers
        if truncated and self._data.overlong == "drop":
            raise Dropped("too long")
        if self._stage.is_scorer:
            for answer in kept:
                while len(answer) > 1 and answer[-1] == self._pad:
                    answer.pop()
        if len(kept) == 2 and kept[0] == kept[1] and "identical" not in self._data.keep:
            raise Dropped("identical answers" if answers[0] == answers[1] else "identical after truncation")
        return Example(draft.record, [prompt, *kept], lengths, truncated)

    def _conversation(self, draft: _Draft, encoding: Any) -> Iterator[Example]:
        record, renderer, turns, whole = draft.record, draft.renderer, draft.turns, draft.texts[0]
        if turns is None or not self._train.assistant_only:
            ids = encoding.ids[: self._train.max_length]
            mask = self._around_images(encoding, turns or []) if isinstance(encoding, Seen) else [1] * len(ids)
            if len(ids := ids[: len(mask)]) < 2:
                raise Dropped("empty text")
            example = self._checked(Example(record, [ids, mask], [len(encoding)], len(ids) < len(encoding)))
        else:
            try:
                example = self._masked(record, encoding, renderer.spans(turns, draft.tools, whole))
            except Unaligned:
                yield from self._each_answer(record, renderer, turns, draft.tools)
                return
        if turns is not None:
            renderer.account(record, renderer.faults(turns, draft.tools, whole, "whole"))
        yield example

    def _around_images(self, seen: Seen, turns: list[Turn]) -> list[int]:
        """The mask that trains all text, as far as the row goes. It ends before an image that does not fit."""
        end = min(len(seen), self._train.max_length)
        while 0 < end < len(seen) and seen.fixed[end - 1] and seen.fixed[end]:
            end -= 1
        prompt = turns[: next(iter(trained_turns(turns)), None)]
        shown = sum(len(marks_in(turn["content"])) for turn in prompt) if turns else 1
        if shown and seen.ends[shown - 1] > end:
            raise Dropped(NO_ROOM)
        return [int(not fixed) for fixed in seen.fixed[:end]]

    def _each_answer(self, record: Record, renderer: Renderer, turns: list[Turn], tools: Tools) -> Iterator[Example]:
        trained = trained_turns(turns)
        if len(trained) > 1:
            self._ledger.note("The template rewrites earlier turns, so each answer is a row of its own", 1)
        for index in trained:
            served = renderer.render(turns[:index], tools, generation=True)
            text = renderer.answered(turns[:index], served, [turns[index]], tools)
            faults = renderer.faults(turns[: index + 1], tools, text, "answered")
            # What a row before this one has trained is not lost.
            renderer.account(record, [f for f in faults if f.spoils or f.turn == index or f.turn not in trained])
            yield self._masked(record, self._encoding(text), [(len(served), len(text))])

    def _masked(self, record: Record, encoding: Any, spans: Iterable[tuple[int, int]]) -> Example:
        ids, offsets, limit = encoding.ids, encoding.offsets, self._train.max_length
        mask = [0] * len(ids)
        opening: tuple[int, int] | None = None
        for start, end in spans:
            first, last = self._first_token(ids, offsets, start), bisect_left(offsets, end, key=itemgetter(0))
            mask[first:last] = [1] * (last - first)
            opening = opening or (first, last)
            if last >= opening[0] + limit:  # Later answers are cut off anyway, and each costs a rendering.
                break
        if opening is None or opening[0] >= opening[1]:
            raise Dropped("no answer")
        if not opening[0]:
            raise Dropped("empty prompt")
        prompt = self._keep_end(ids[: opening[0]], opening[1] - opening[0], encoding)
        kept = (prompt + ids[opening[0] :])[:limit]
        mask = ([0] * len(prompt) + mask[opening[0] :])[:limit]
        if isinstance(encoding, Seen) and len(kept) < len(ids):
            while not mask[-1]:  # What follows the last answer teaches nothing, and may be a part of an image.
                del kept[-1], mask[-1]
        return self._checked(Example(record, [kept, mask], [len(ids)], len(kept) < len(ids)))

    def _checked(self, example: Example) -> Example:
        if example.truncated and self._data.overlong == "drop":
            raise Dropped("too long")
        return example

"""One row of a recognised table, as the records that it stands for."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from alignment.data import gold, labels, rated_turns, turns
from alignment.data.assembly import Assembler, Values, ends_with_answer
from alignment.data.image_parts import text_length
from alignment.data.json_cells import JsonCells
from alignment.data.layout import MARKS, Layout
from alignment.data.names import negates
from alignment.data.records import MAX_ROW_CHARS, Dropped, Ledger, Malformed, Record, Turn
from alignment.data.sample import Sample
from alignment.data.values import unflatten, value_at
from alignment.recipe.data_schema import Source
from alignment.specs import STAGES, Rows

_ANSWER_KEYS = ("response", "answer", "completion", "text", "content", "output", "message")
_OWN_KEYS = ("reasoning_content", "thinking", "tool_calls")  # Beside a score, `reasoning` is the judge's.
_MOST_CHARS = 4 * MAX_ROW_CHARS  # Of all the records of one row, each of which repeats the turns before it.
_MOST_UNREAD = 100

Entry = tuple[Any, Any]  # An answer, and the reasoning that another column holds for it.


class RowReader:
    """Reads plain text, pairs and prompts, and has what the readers of the other shapes share."""

    def __init__(
        self,
        layout: Layout,
        sample: Sample,
        source: Source,
        stage: str,
        raw: bool,
        ledger: Ledger,
        thumbs: labels.LabelReader,
    ) -> None:
        self._layout, self._roles, self._source, self._stage = layout, layout.roles, source, STAGES[stage]
        self._ledger, self._labels = ledger, thumbs
        self.parts = Assembler(layout, raw, ledger)
        self.cells = JsonCells(layout, sample, source.parse_json, ledger)
        self.unread: dict[str, None] = {}  # The keys of turns, blocks and answers that nothing read.
        self._sample = sample

    def read(self, row: Values, flat: bool) -> list[Record]:
        annotated = self.parts.annotated = []
        records = self._read(self.cells.decoded(row, flat))
        if annotated and self._stage.rows == Rows.CONVERSATIONS and self._source.columns.label != "":
            for record in records:
                self._mask_faulted(record)
        for turn in annotated:
            self._pass_over(turns.extra(turn))
        lengths = (text_length(turn["content"]) + 50 for record in records for turn in record.prompt)
        if len(records) > 2 and sum(lengths) > _MOST_CHARS:
            raise Malformed(f"its answers, each with the turns before it, pass the limit of {_MOST_CHARS:,} characters")
        return records

    def _pass_over(self, keys: Iterable[str]) -> None:
        if len(self.unread) < _MOST_UNREAD:
            self.unread |= dict.fromkeys(map(str, keys))

    def _cells(self, row: Values, role: str) -> list[tuple[str, Any]]:
        cells = [(name, value_at(row, name)) for name in self._roles.get(role, [])]
        # Argilla lists its raters' states in a column beside their answers.
        return [
            (name, {"value": value, "status": row[f"{name}.status"]} if f"{name}.status" in row else value)
            for name, value in cells
        ]

    def _reasoning(self, row: Values, count: int) -> list[Any]:
        return [*(value_at(row, name) for name in self._roles.get("reasoning", [])), *[None] * count][:count]

    def _read(self, row: Values) -> list[Record]:
        if self._layout.shape == "text":
            return [Record([], [], text=turns.text(self.parts.get(row, "text", required=True)))]
        return self._prompt(row) if self._stage.is_online else self._pair(row)

    def _prompt(self, row: Values) -> list[Record]:
        """All that comes before the last answer. Answers are looked at only where they may hold the prompt."""
        record = self._record(row, [(answer, None) for answer in self.answers(row) or [""]])
        whole, after = turns.history(self.parts.get(row, "messages")), list[Turn]()
        while ends_with_answer(record.prompt):
            record.prompt, after = record.prompt[:-1], after or record.prompt[-1:]
        if self._layout.shape == "pair" and len(record.answers[0]) == 1:
            after = record.answers[0]
        elif record.prompt[-1:] == [turn for turn in whole if turn["role"] != "assistant"][-1:]:
            after = whole
        record.answers, record.gold = [], gold.answer_in(after)
        return [record]

    def _record(self, row: Values, entries: Sequence[Entry]) -> Record:
        record = self.parts.record(row, [answer for answer, _ in entries], [trace for _, trace in entries])
        one_turn = self._stage.rows in (Rows.PAIRS, Rows.PROMPTS) and not self._stage.is_scorer
        if self.cells.listed and one_turn and len(record.answers[0]) > 1:
            # DPO trains every token after the prompt, which must not take in the user's later questions.
            self._ledger.note("The two conversations differ early, so both last answers follow the chosen one's", 1)
            record.prompt = record.prompt + record.answers[0][:-1]
            record.answers = [answer[-1:] for answer in record.answers]
        return record

    def _pair(self, row: Values) -> list[Record]:
        sides = [self.parts.get(row, side, required=True) for side in ("chosen", "rejected")]
        if self._roles["chosen"] == self._roles.get("messages"):
            sides[0] = turns.history(sides[0])
        record = self._record(row, list(zip(sides, self._reasoning(row, 2), strict=True)))
        scores = [labels.number(value_at(row, name)) for name in self._roles.get("scores", [])]
        if len(scores) == 2 and scores[0] is not None and scores[1] is not None:
            record.margin = scores[0] - scores[1]
        return [record]

    def _ratings(self, turn: Turn) -> list[tuple[str, Any]]:
        """Those that an answer carries itself, which now count as read."""
        keys = turns.extra(turn)
        if not keys or turn["role"] != "assistant":
            return []
        cells = rated_turns.ratings(
            keys, self._layout.turn_label if self._source.columns.label or "per_turn" in self._roles else None
        )
        for name, _ in cells:
            keys.pop(name.partition(".")[0], None)
        return cells

    def _mask_faulted(self, record: Record) -> None:
        """An answer that was rated down stays as context, since the turns after it refer to it."""
        faulted = False
        for turn in itertools.chain(record.prompt, *record.answers[:1]):
            if turn["role"] == "assistant" and turns.extra(turn) and self._is_faulted(turn):
                turn["weight"], faulted = 0, True
        if faulted:
            if all(
                turn.get("weight") == 0 for turn in record.prompt + record.answers[0] if turn["role"] == "assistant"
            ):
                raise Dropped("thumbs-down")
            self._ledger.note("An answer that is rated down or flagged is shown, and not trained", 1)

    def _is_faulted(self, turn: Turn) -> bool:
        if blame := rated_turns.blame(turns.extra(turn)):
            turns.extra(turn).pop(blame.partition(".")[0], None)
            return True
        if self._layout.has_preferences() and not self._layout.turn_label:
            # The row has its own verdict, and `data.labels` is about that one, so only a plain thumb counts here.
            cells = rated_turns.ratings(turns.extra(turn))
            plain = [
                labels.usual_thumb(vote, negates(name)) for name, value in cells[:1] for vote in labels.votes(value)
            ]
            return plain == ["bad"] and bool(self._ratings(turn))
        try:
            return bool(cells := self._ratings(turn)) and not self._labels.verdict(cells)
        except Dropped as reason:
            return str(reason) == "tie"

    def answers(self, row: Values) -> list[Any]:
        """The competing answers, from several columns or from one that holds a list."""
        names = self._layout.answer_columns()
        return [self._answer(item) for item in listed(row, names)] if names else []

    def _answer(self, item: Any) -> Any:
        """The answer in an object that also has its score, and often more."""
        if not isinstance(item, dict) or "messages" in item:
            return item
        judges = (name for role in MARKS for name in self._roles.get(role, []))
        used = {name.rpartition(".*.")[2].partition(".")[0] for name in judges}
        if turns.role_of(item) or not (key := next((key for key in _ANSWER_KEYS if key in item), None)):
            return {name: value for name, value in item.items() if name not in used}
        if not isinstance(item[key], str) and turns.listed_turns(item[key]):
            self._pass_over(name for name in item if name not in (key, *used))
            return item[key]
        self._pass_over(name for name in item if name not in (key, *used, *_OWN_KEYS))
        return {"role": "assistant", "content": item[key], **{name: item[name] for name in _OWN_KEYS if name in item}}


def listed(row: Values, names: list[str]) -> list[Any]:
    """One value for each answer, from several columns or from one that holds a list."""
    if len(names) > 1:
        return [value_at(row, name) for name in names]
    listed = unflatten(value_at(row, names[0])) or []
    if not isinstance(listed, list):
        raise Malformed(f"'{names[0]}' is not a list")
    return listed

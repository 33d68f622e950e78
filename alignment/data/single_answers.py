"""Rows with one answer or one conversation: demonstrations, rated answers and rated turns."""

from functools import cached_property

from alignment.data import branches, labels, rated_turns, turns
from alignment.data.assembly import Values, ends_with_answer, repeats
from alignment.data.names import leaf, negates
from alignment.data.records import Dropped, Record, Turn
from alignment.data.rows import RowReader
from alignment.specs import Rows


class SingleReader(RowReader):
    @cached_property
    def _named(self) -> rated_turns.NamedTurn | None:
        if "turn" not in self._roles:
            return None
        name, conversation = self._roles["turn"][0], self._roles["messages"][0]
        return rated_turns.NamedTurn(self._sample, name, conversation, self._source.labels.numbering)

    def _read(self, row: Values) -> list[Record]:
        parts, labelled, has_column = self.parts, "label" in self._roles, "completion" in self._roles
        conversation = parts.get(row, "messages", required=not has_column)
        if "per_turn" in self._roles:
            conversation = rated_turns.spread(row, self._roles["per_turn"], conversation)
        whole = parts.history(self._named.through(row, conversation) if self._named else conversation)
        for turn in whole if self._named else ():
            turns.extra(turn).pop("id", None)
        # A completion beside a conversation that already ends with an answer is a copy, or an extract, of it.
        is_copy = ends_with_answer(whole) and (not has_column or repeats(parts.asked(row), whole))
        if has_column and (self._source.columns.completion or not is_copy):
            answer = parts.get(row, "completion", required=True)
            record = parts.record(row, [answer], self._reasoning(row, 1), whole)
        else:
            whole = self._through_copy(row, whole) if has_column else whole
            if not labelled and self._stage.rows != Rows.CONVERSATIONS:
                return self._rated_turns(row, parts.opened(row, whole) + whole)
            if self._stage.rows == Rows.CONVERSATIONS and whole and not ends_with_answer(whole):
                self._ledger.note("Turns after the last answer are left out", 1)
                while whole and not ends_with_answer(whole):
                    whole.pop()
            if not ends_with_answer(whole):
                raise Dropped("no answer")
            record = parts.finish(row, parts.opened(row, whole) + whole[:-1], [whole[-1:]], self._reasoning(row, 1))
        return [self._rated(record, self._cells(row, "label"), self._layout.rated) if labelled else record]

    def _through_copy(self, row: Values, whole: list[Turn]) -> list[Turn]:
        """A label is about the answer that its row quotes, which need not be the last."""
        quoted = self.parts.get(row, "completion")
        if not isinstance(quoted, str) or not quoted.strip():
            return whole
        quote = ("assistant", quoted.strip())
        places = [place for place, turn in enumerate(whole) if (turn["role"], turn["content"].strip()) == quote]
        if not places:
            self.parts.passed_over("completion", "the conversation ends with another answer of its own")
        return whole[: places[-1] + 1] if places and "label" in self._roles else whole

    def _rated(self, record: Record, cells: labels.Cells, is_rating: bool) -> Record:
        name, value = cells[0]
        columns = self._source.columns
        negated = bool(columns.ranks) or (negates(name) and not columns.scores)
        if self._stage.rows == Rows.PAIRS and is_rating and self._labels.is_rating(value):
            record.score = (labels.rating(value) or 0) * (-1 if negated else 1)
        else:
            record.label = self._labels.thumb(value, negated) if len(cells) == 1 else self._labels.verdict(cells)
        return record

    def _rated_turns(self, row: Values, whole: list[Turn]) -> list[Record]:
        records = []
        for place, turn in enumerate(whole):
            if cells := self._ratings(turn):
                record = self.parts.finish(row, whole[:place], [[turn]])
                try:
                    records.append(self._rated(record, cells, branches.judge_of(leaf(cells[0][0])) == "scores"))
                except Dropped:
                    self._ledger.note("A turn is rated neither up nor down, and is left out", 1)
        if not records:
            raise Dropped("no label")
        return records

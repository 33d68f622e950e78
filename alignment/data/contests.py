"""Rows with several answers to choose from: by a winner, by scores, ranks or labels, or at the forks of a tree."""

from typing import Any

from alignment.data import branches, labels, turns
from alignment.data.assembly import Values, ends_with_answer
from alignment.data.layout import MARKS
from alignment.data.records import Dropped, Malformed, Record, Turn
from alignment.data.rows import Entry, RowReader, listed
from alignment.data.values import flag, is_blank, value_at
from alignment.specs import Rows

Picked = list[tuple[list[Entry], bool | None]]  # For each record, its answers and its label.


class ContestReader(RowReader):
    def _read(self, row: Values) -> list[Record]:
        answers = self.answers(row)
        entries = list(zip(answers, self._reasoning(row, len(answers)), strict=True))
        if role := next((role for role in MARKS if role in self._roles), None):
            names = self._roles[role]
            column, inside, key = names[0].partition(".*.")
            marks = [value_at(item, key) for item in listed(row, [column])] if inside else listed(row, names)
            if len(marks) != len(answers):
                raise Malformed(f"it has {len(answers)} answers and {len(marks)} {role}")
            picked = self._picked(role, [(names[0], mark) for mark in marks], entries)
            return [_labelled(self._record(row, group), label) for group, label in picked]
        won, lost = self._outcome(row, answers)
        return [
            self._record(row, [entries[won], entries[other]])
            for other in lost[: 1 if self._stage.rows == Rows.CONVERSATIONS else None]
        ]

    def _outcome(self, row: Values, answers: list[Any]) -> tuple[int, list[int]]:
        """The place of the winner, and of each answer that it beat."""
        names = self._roles["answers"]
        if any(flag(value) for _, value in self._cells(row, "tie")):
            raise Dropped("tie")
        models = [value for _, value in self._cells(row, "models")]
        aliases = [[answer, *models[place : place + 1]] for place, answer in enumerate(answers)]
        won, lost = (labels.all_votes(self._cells(row, role)) for role in ("winner", "loser"))
        loser = self._labels.winner(lost, names, aliases) if lost else None
        if "wins" in self._roles:
            winner = self._labels.ticked(self._cells(row, "wins"), names)
        elif loser is not None and not won and len(answers) == 2:
            winner = 1 - loser
        else:
            winner = self._labels.winner(won, names, aliases)
        if max(winner, loser or 0, 1) >= len(answers):
            raise Malformed(f"its verdict is about more answers than the {len(answers)} that it has")
        if winner == loser:
            raise Dropped("tie")
        return winner, [place for place in range(len(answers)) if place != winner and loser in (None, place)]

    def _picked(self, role: str, marks: labels.Cells, entries: list[Entry]) -> Picked:
        """The best and the worst of these answers; or for KTO, where each can be labelled, every one."""
        judged = [(cell, entry) for cell, entry in zip(marks, entries, strict=True) if not is_blank(entry[0])]
        if role == "labels":
            scored = [(float(self._labels.verdict([cell])), entry) for cell, entry in judged if labels.votes(cell[1])]
        else:
            values = ((labels.score(mark), entry) for (_, mark), entry in judged)
            scored = [(value if role == "scores" else -value, entry) for value, entry in values if value is not None]
        if not scored:
            raise Dropped("no label")
        if self._stage.rows == Rows.LABELLED and role == "labels":
            return [([entry], bool(value)) for value, entry in scored]
        if self._stage.rows == Rows.LABELLED and role == "scores" and self._labels.threshold is not None:
            sided = [(value, entry) for value, entry in scored if not self._labels.is_tie(value)]
            if not sided:
                raise Dropped("tie")
            return [([entry], self._labels.thumb(value)) for value, entry in sided]
        if len(scored) == 1:
            raise Dropped("only one scored answer")
        best, worst = max(scored, key=lambda item: item[0]), min(scored, key=lambda item: item[0])
        if best[0] == worst[0]:
            raise Dropped("tie")
        if len(entries) > 2 and self._stage.rows != Rows.CONVERSATIONS:
            self._ledger.note("Of more than two answers, only the best and the worst are used", 1)
        return [([best[1], worst[1]], None)]


class BranchReader(ContestReader):
    def _read(self, row: Values) -> list[Record]:
        parts, records, reason = self.parts, [], "no answer"
        start = parts.history(parts.get(row, "messages")) or parts.asked(row)
        walked = list(branches.walk(start, parts.turns))
        if not walked and ends_with_answer(start):
            walked = [(start[:-1], [start[-1:]])]
        for prompt, answers in walked:
            # Each answer is trained where it is the best of its own fork, and not again as the history of another.
            if self._stage.rows == Rows.CONVERSATIONS:
                shown = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in prompt[len(start) :]]
                prompt = prompt[: len(start)] + shown
            try:
                records += [
                    _labelled(parts.finish(row, prompt, [list(answer) for answer, _ in group]), label)
                    for group, label in self._fork(answers)
                ]
            except Dropped as dropped:
                reason = str(dropped)
                if len(walked) > 1:
                    self._ledger.note(f"A fork of the conversation is left out ({reason})", 1)
        if not records:
            raise Dropped(reason)
        return records

    def _fork(self, answers: list[list[Turn]]) -> Picked:
        entries = [(answer, None) for answer in answers]
        keys = [turns.extra(answer[-1]) for answer in answers]
        plain = [key for each in keys for key, value in each.items() if not isinstance(value, dict)]
        for role in ("ranks", "labels", "scores"):
            if key := next((key for key in plain if branches.judge_of(key) == role), None):
                marks = [(key, each.pop(key, None)) for each in keys]
                if self._stage.rows != Rows.CONVERSATIONS or len(answers) > 1:
                    return self._picked(role, marks, entries)
                return [(entries, self._labels.verdict(marks) if role == "labels" else None)]
        if self._stage.rows != Rows.CONVERSATIONS:
            raise Dropped("no label")
        return [([entry], None) for entry in entries]


def _labelled(record: Record, label: bool | None) -> Record:
    record.label = label
    return record

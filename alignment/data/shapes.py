"""Turn a table's rows, whatever their shape, into records."""

import itertools
from collections.abc import Iterator
from typing import Any

from alignment.data import labels, turns
from alignment.data.columns import Layout, is_known, normal, recognise, recognise_prompts, value_at
from alignment.data.records import HELD_OUT, Dropped, Ledger, Malformed, Record, Row, Turn, Unclear, check_size
from alignment.errors import UserError
from alignment.recipe.data_schema import Source
from alignment.recipe.schema import ONLINE_STAGES

SAMPLE_ROWS = 200
_ANSWER_KEYS = ("response", "answer", "completion", "text", "content", "output")


class TableReader:
    """Reads the rows of one table. `raw` leaves transcripts as text."""

    def __init__(self, source: Source, stage: str, raw: bool, ledger: Ledger) -> None:
        self._source, self._stage, self._raw, self._ledger = source, stage, raw, ledger
        self._labels = labels.LabelReader(source.labels)
        self._names: dict[str, str] = {}  # Each column's first spelling, which later rows need not keep to.
        self._spellings: set[str] = set()
        self._recognised: set[str] = set()
        self._roles: dict[str, list[str]] = {}
        self._prompt_columns: set[str] = set()
        self._online = stage in ONLINE_STAGES
        self.layout: Layout | None = None

    def records(self, rows: Iterator[Row]) -> Iterator[Record]:
        head = list(itertools.islice(rows, SAMPLE_ROWS))
        sample = [self._respell(row.values) for row in head if not row.fault]
        for row in itertools.chain(head, rows):
            place = (self._ledger.enter(),)
            try:
                if row.fault:
                    raise Malformed(row.fault)
                check_size(row.values)
                known, row.values = len(self._names), self._respell(row.values)
                late = len(self._names) > known and any(map(is_known, row.values.keys() - self._recognised))
                if self.layout is None or late:  # A column may first appear far into a file.
                    self._recognise([*sample, row.values], row.flat)
                held = normal(str(self._get(row, "split"))).startswith(HELD_OUT)
                columns = {name: value for name, value in row.values.items() if name not in self._prompt_columns}
                for record in [self._prompt(row)] if self._online else self._read(row):
                    record.rows, record.where, record.held, record.columns = place, row.where, held, columns
                    yield record
            except Dropped as reason:
                self._ledger.drop(place, str(reason), row.where)
            except Malformed as cause:
                self._ledger.malformed(place, row.where, str(cause))
            except Unclear as cause:
                raise UserError(f"{row.where}: {cause}") from None

    def _respell(self, values: dict[str, Any]) -> dict[str, Any]:
        if values.keys() <= self._spellings:
            return values
        respelt: dict[str, Any] = {}
        for name, value in values.items():
            first = self._names.setdefault(normal(name), name)
            if first != name and first in values:  # Two columns of one row, such as id and _id.
                first = self._names.setdefault(name + "\0", name)
            self._spellings.add(first)
            respelt[first] = value
        return respelt

    def _recognise(self, sample: list[dict[str, Any]], flat: bool) -> None:
        read = recognise_prompts if self._online else recognise
        layout = read(list(self._names.values()), sample, self._source.columns)
        if self.layout and (self.layout.shape, "label" in self.layout.roles) != (layout.shape, "label" in layout.roles):
            raise Unclear(f"the rows change from {self.layout.describe()} to {layout.describe()}. Split the file.")
        self.layout, self._roles, self._recognised = layout, layout.roles, set(self._names.values())
        self._prompt_columns = layout.prompt_columns()
        paired = layout.shape in ("pair", "contest")
        if self._stage != "sft" and not self._online and not paired and "label" not in layout.roles:
            raise Unclear(
                f"these are {layout.describe()}, which suit sft; {self._stage} needs preferences. "
                f"The columns are {', '.join(self._names.values())}. If they hold some, add data.columns.label=NAME, "
                "or data.columns.chosen=NAME data.columns.rejected=NAME."
            )
        if paired and not layout.roles.keys() & {"prompt", "messages"}:
            self._check_prompt_is_implicit(sample, flat)

    def _check_prompt_is_implicit(self, sample: list[dict[str, Any]], flat: bool) -> None:
        """Answers often open with the same word, which must not pass for a prompt whose column went unrecognised."""
        names = self._roles.get("answers") or self._roles["chosen"] + self._roles["rejected"]
        holding = []
        for values in sample:
            try:
                holding.append(bool(self._split([], self._listed(values, names), flat, implicit=True)[0]))
            except (Malformed, Dropped):
                continue
        assert self.layout is not None
        bare = [v for v in sample if isinstance(v.get(names[0]), str) and not turns.has_speakers(v[names[0]])]
        other_text = any(isinstance(values.get(name), str) for values in bare for name in self.layout.unused)
        if other_text and self._source.columns.prompt is None:
            raise Unclear(
                f"no column is known to hold the prompt. If one of {', '.join(self.layout.unused)} does, add "
                f"data.columns.prompt=NAME; if {' and '.join(names)} each begin with it, data.columns.prompt=''."
            )
        if sum(holding) < 0.9 * len(holding):
            raise Unclear(
                f"no column holds the prompt, and {' and '.join(names)} do not repeat one. "
                f"The columns are {', '.join(self._names.values())}. Add data.columns.prompt=NAME."
            )

    def _get(self, row: Row, role: str, required: bool = False) -> Any:
        if role not in self._roles:
            return None
        name = self._roles[role][0]
        if required and name not in row.values and "." not in name:
            raise Malformed(f"it has no '{name}'")
        return value_at(row.values, name)

    def _prompt(self, row: Row) -> Record:
        """All that comes before the last answer. Answers are looked at only where they may hold the prompt."""
        names = self._roles.get("answers") or self._roles.get("chosen", []) + self._roles.get("rejected", [])
        record = self._record(row, self._answers(self._listed(row.values, names)) if names else [""])
        while self._ends_with_answer(record.prompt):
            record.prompt = record.prompt[:-1]
        record.answers = []
        return record

    def _read(self, row: Row) -> list[Record]:
        assert self.layout is not None
        if self.layout.shape == "text":
            return [Record([], [], text=turns.text(self._get(row, "text", required=True)))]
        if self.layout.shape == "contest":
            return self._contest(row)
        if self.layout.shape == "pair":
            record = self._record(row, [self._get(row, side, required=True) for side in ("chosen", "rejected")])
            scores = [labels.number(value_at(row.values, name)) for name in self._roles.get("scores", [])]
            if len(scores) == 2 and scores[0] is not None and scores[1] is not None:
                record.margin = scores[0] - scores[1]
            return [record]
        # A completion beside a conversation that already ends with an answer is a copy, or an extract, of it.
        whole = turns.history(self._get(row, "messages", required="completion" not in self._roles))
        asked = self._asked(row) if "completion" in self._roles and self._ends_with_answer(whole) else []
        is_copy = self._ends_with_answer(whole) and _repeats(asked, whole)
        if "completion" in self._roles and (self._source.columns.completion or not is_copy):
            record = self._record(row, [self._get(row, "completion", required=True)])
        else:
            while whole and whole[-1]["role"] != "assistant" and self._stage == "sft":
                whole.pop()
            if not self._ends_with_answer(whole):
                raise Dropped("no answer")
            asked = [] if any(turn["role"] == "user" for turn in whole) else self._asked(row)
            record = self._finish(row, asked + whole[:-1], [whole[-1:]])
        if "label" in self._roles:
            value = self._get(row, "label")
            if self._stage in ("dpo", "reward") and self.layout.rated and self._labels.is_rating(value):
                record.score = labels.number(value)
            else:
                record.label = self._labels.thumb(value)
        return [record]

    @staticmethod
    def _ends_with_answer(conversation: list[Turn]) -> bool:
        return bool(conversation) and conversation[-1]["role"] == "assistant"

    @staticmethod
    def _listed(values: dict[str, Any], names: list[str]) -> list[Any]:
        """One value for each answer, from several columns or from one that holds a list."""
        if len(names) > 1:
            return [value_at(values, name) for name in names]
        listed = turns.unflatten(value_at(values, names[0])) or []
        if not isinstance(listed, list):
            raise Malformed(f"'{names[0]}' is not a list")
        return listed

    @staticmethod
    def _answers(items: list[Any]) -> list[Any]:
        return [
            next((item[key] for key in _ANSWER_KEYS if key in item), item)
            if isinstance(item, dict) and "role" not in item
            else item
            for item in items
        ]

    def _contest(self, row: Row) -> list[Record]:
        names = self._roles["answers"]
        items = self._listed(row.values, names)
        answers = self._answers(items)
        if "winner" in self._roles:
            if len(answers) != 2:
                raise Malformed(f"a winner picks one of two answers, and there are {len(answers)}")
            won = self._labels.winner([value_at(row.values, name) for name in self._roles["winner"]], names)
            return [self._record(row, [answers[won], answers[1 - won]])]

        role = "scores" if "scores" in self._roles else "ranks"
        key = self._roles[role][0]
        inside = key not in row.values and all(isinstance(item, dict) for item in items)
        marks = [value_at(item, key) for item in items] if inside else self._listed(row.values, self._roles[role])
        if len(marks) != len(answers):
            raise Malformed(f"it has {len(answers)} answers and {len(marks)} {role}")
        scored = [
            (value if role == "scores" else -value, answer)
            for value, answer in zip(map(labels.score, marks), answers, strict=True)
            if value is not None and not labels.is_blank(answer)
        ]
        if not scored:
            raise Dropped("no label")
        if role == "scores" and self._labels.threshold is not None and self._stage == "kto":
            records = [self._record(row, [answer]) for _, answer in scored]
            for record, (value, _) in zip(records, scored, strict=True):
                record.label = self._labels.thumb(value)
            return records
        if len(scored) == 1:
            raise Dropped("only one scored answer")
        best, worst = max(scored, key=lambda item: item[0]), min(scored, key=lambda item: item[0])
        if best[0] == worst[0]:
            raise Dropped("tie")
        return [self._record(row, [best[1], worst[1]])]

    def _asked(self, row: Row) -> list[Turn]:
        """The turns in the prompt columns. Several columns of text make one turn."""
        values = [value_at(row.values, name) for name in self._roles.get("prompt", [])]
        values = [value for value in values if not labels.is_blank(value) and value != []]
        if len(values) == 1 and not self._raw and turns.is_transcript(values[0]):
            spoken = turns.transcript(values[0])
            if spoken[-1] == {"role": "assistant", "content": ""}:
                return spoken[:-1]
        parts = [turns.turns(value, "user", row.flat) for value in values]
        if len(parts) > 1 and all(len(part) == 1 and part[0]["role"] == "user" for part in parts):
            return [{"role": "user", "content": "\n\n".join(part[0]["content"] for part in parts)}]
        return [turn for part in parts for turn in part]

    def _record(self, row: Row, values: list[Any]) -> Record:
        prompt = turns.history(self._get(row, "messages"))
        if self._ends_with_answer(prompt):
            # Either it is the chosen conversation once more, or it is the history of the prompt column.
            asked, before = self._asked(row), prompt[:-1]
            if _repeats(asked, before):
                prompt = before if any(turn["role"] == "user" for turn in before) else asked
            else:
                prompt += asked
        elif not any(turn["role"] == "user" for turn in prompt):
            prompt += self._asked(row)
        implicit = not self._roles.keys() & {"prompt", "messages"}
        return self._finish(row, *self._split(prompt, values, row.flat, implicit))

    def _split(
        self, prompt: list[Turn], values: list[Any], flat: bool, implicit: bool
    ) -> tuple[list[Turn], list[list[Turn]]]:
        """The prompt and the answers, where the answers may each repeat the prompt."""
        spoken = all(map(turns.is_transcript, values)) and (implicit or len(values) > 1)
        if spoken and not self._raw:
            sides = [turns.transcript(value) for value in values]
        else:
            sides = [turns.turns(value, "assistant", flat) for value in values]
        if any(side[0]["role"] in ("system", "user") for side in sides):
            shared = 0
            while shared < min(map(len, sides)) - 1 and all(side[shared] == sides[0][shared] for side in sides):
                shared += 1
            opening = [turn for turn in prompt[:1] if turn["role"] == "system" != sides[0][0]["role"]]
            if self._ends_with_answer(prompt) and prompt[-1] not in sides[0]:  # The prompt is only the history.
                opening = prompt
            if not shared:
                raise Dropped("the answers have different prompts")
            return opening + sides[0][:shared], [side[shared:] for side in sides]
        if (implicit or spoken) and all(len(side) == 1 for side in sides):
            texts = [side[0]["content"] for side in sides]
            cut = turns.shared_start(texts) if texts else 0
            asked = [{"role": "user", "content": texts[0][:cut]}] if cut else []
            return asked, [[{"role": "assistant", "content": whole[cut:]}] for whole in texts]
        return prompt, sides

    def _finish(self, row: Row, prompt: list[Turn], answers: list[list[Turn]]) -> Record:
        if (earlier := turns.history(self._get(row, "history"))) and prompt[: len(earlier)] != earlier:
            opening = [turn for turn in prompt[:1] if turn["role"] == "system"]
            prompt = opening + earlier + prompt[len(opening) :]
        system = turns.text(self._get(row, "system"))
        if system.strip() and not (prompt and prompt[0]["role"] == "system"):
            prompt = [{"role": "system", "content": system}, *prompt]
        offered, asked = self._get(row, "tools"), self._get(row, "prompt")
        if offered is None and isinstance(asked, dict):  # OpenAI's preference format keeps them beside the messages.
            offered = asked.get("tools")
        return Record(prompt, answers, tools=None if labels.is_blank(offered) else turns.tools(offered))


def _repeats(asked: list[Turn], conversation: list[Turn]) -> bool:
    """Whether a prompt column only quotes the conversation beside it, and does not carry it on."""
    said = [turn["content"].strip() for turn in conversation if turn["role"] == "user"]
    return not asked or asked[-1]["content"].strip() in said

"""In every template that TRL ships, each piece of a row is in the ids exactly once, or its loss is reported."""

import itertools
import random
import re

import pytest

from alignment.data.examples import Encoder
from alignment.data.records import Ledger, Record
from alignment.data.tokenizer import make_chat
from alignment.recipe.schema import Recipe, Train
from tests.real_templates import NAMES, tokenizer_for

# Each piece is a word of its own, such as Reason7x. What a report has to call it:
REPORTED_AS = {
    "System": "system turn",
    "Ask": "user turn",
    "Say": "an answer",
    "Aside": "beside a tool call",
    "Reason": "reasoning",
    "Call": "tool call",
    "Result": "tool result",
    "Tool": "definition",
}
WORD = re.compile(rf"(?:{'|'.join(REPORTED_AS)})\d+x")


class Rows:
    def __init__(self, seed):
        self.chance, self.numbers = random.Random(seed), itertools.count()

    def word(self, kind):
        return f"{kind}{next(self.numbers)}x"

    def answer(self, calls=0, reasons=None):
        chance = self.chance
        text = self.word("Say") if not calls else self.word("Aside") * (chance.random() < 0.3)
        turn = {"role": "assistant", "content": text}
        if reasons or (reasons is None and chance.random() < 0.5):
            trace = self.word("Reason")
            inline = [f"<think>\n{trace}\n</think>\n\n", f"<think>{trace}</think>", f"{trace}\n</think>\n\n"]
            turn |= {"reasoning_content": trace} if chance.random() < 0.5 else {"content": chance.choice(inline) + text}
        for _ in range(calls):
            called = {"name": "f", "arguments": {"a": self.word("Call")}}
            call = {"type": "function", "id": f"call{next(self.numbers):05}", "function": called}
            turn.setdefault("tool_calls", []).append(call)
        return turn

    def record(self, sides, plain):
        """A `plain` row is a question with a reasoned answer, which no template has an excuse to spoil."""
        chance = self.chance
        with_tools = not plain and chance.random() < 0.6
        turns = [{"role": "system", "content": self.word("System")}] * (not plain and chance.random() < 0.5)
        for left in range(0 if plain else chance.randint(0, 1), -1, -1):
            turns.append({"role": "user", "content": self.word("Ask")})
            if with_tools and chance.random() < 0.6:
                turns.append(calling := self.answer(chance.choice([1, 1, 2])))
                for call in calling["tool_calls"]:
                    turns.append({"role": "tool", "content": self.word("Result"), "tool_call_id": call["id"]})
            turns += [self.answer()] * left
        answers = [
            [self.answer(int(with_tools and chance.random() < 0.4), side == 0 if plain else None)]
            for side in range(sides)
        ]
        schema = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}}
        tool = {"type": "function", "function": {"name": "f", "description": self.word("Tool"), "parameters": schema}}
        return Record(turns, answers, label=True, tools=[tool] if with_tools else None)


def decoded(chat, stage, example):
    """Each sequence that the model reads, and the part of it that is trained."""
    text = chat.tokenizer.decode
    if stage == "sft":
        return [(text(example.ids[0]), text(list(itertools.compress(*example.ids))))]
    prompt, *answers = example.ids
    return [(text(prompt + answer), text(answer)) for answer in answers]


def check(name, rows_a_stage):
    chat = make_chat(Recipe(), tokenizer_for(name))
    rows = Rows(name)
    for stage, number in itertools.product(("sft", "dpo", "kto", "reward"), range(rows_a_stage)):
        ledger = Ledger(skip_malformed=True)
        record = rows.record(2 if stage in ("dpo", "reward") else 1, plain=not number)
        record.rows, record.where = (ledger.enter(),), "row"
        examples = list(Encoder(Recipe(stage=stage, train=Train(max_length=10**5)), chat, ledger).examples([record]))
        sequences = [sequence for example in examples for sequence in decoded(chat, stage, example)]
        case = (stage, record, sequences, ledger.notes, ledger.examples)
        if ledger.examples:  # Dropped, under a reason that blames the template.
            assert number and "template" in str(ledger.examples), case
            continue
        losses = [note for note, count in ledger.notes.items() if count and "leaves out" in note]
        sides = [record.prompt + answer for answer in record.answers]
        groups = [sequences] if stage == "sft" else [[sequence] for sequence in sequences]
        missing = set()
        for turns, group in zip(sides, groups, strict=True):
            trained = WORD.findall(str([t for t in turns if t["role"] == "assistant"] if stage == "sft" else turns[-1]))
            for word in WORD.findall(str([turns, record.tools])):
                assert all(whole.count(word) <= 1 for whole, _ in group), (word, case)
                times = sum(part.count(word) for _, part in group)
                assert stage == "reward" or times <= (word in trained), (word, case)
                if not (times if word in trained else any(word in whole for whole, _ in group)):
                    missing.add(REPORTED_AS[word.rstrip("x0123456789")])
        assert all(any(piece in loss for loss in losses) for piece in missing), (missing, case)
        assert missing or not losses or stage == "sft", case
        if stage != "reward" and "tool_calls" not in sides[0][-1]:
            assert all(word in groups[0][-1][1] for word in WORD.findall(str(sides[0][-1]))), case
        for whole, _ in sequences:
            last = whole[max(found.end() for found in re.finditer(r"(Ask|Result)\d+x", whole)) :]
            assert last.count("<think>") <= last.count("</think>") <= 1, case


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sample(60)
def test_each_piece_is_in_the_ids_once_or_is_reported(name):
    check(name, 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_each_piece_of_many_rows_is_in_the_ids_once_or_is_reported(name):
    check(name, 10)

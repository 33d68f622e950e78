"""Each shape gives the same record, and a table with two readings gives the override that decides."""

import csv

import pytest

from alignment.errors import UserError
from alignment.recipe.data_schema import Columns, Labels


def said(role, content):
    return {"role": role, "content": content}


Q, GOOD, BAD = said("user", "q"), said("assistant", "good"), said("assistant", "bad")
SIDES = {"chosen": "good", "rejected": "bad"}
PAIRS = {
    "strings": {"prompt": "q", **SIDES},
    "turns": {"prompt": [Q], "chosen": [GOOD], "rejected": [BAD]},
    "implicit turns": {"chosen": [Q, GOOD], "rejected": [Q, BAD]},
    "ultrafeedback": {"prompt": "q", "chosen": [Q, GOOD], "rejected": [Q, BAD], "messages": [Q, GOOD]},
    "chosen once more": {"messages": [Q, GOOD], **SIDES},
    "sharegpt": {
        "conversations": [{"from": "human", "value": "q"}],
        "chosen": {"from": "gpt", "value": "good"},
        "rejected": {"from": "gpt", "value": "bad"},
    },
    "parts": {"prompt": [said("user", [{"type": "text", "text": "q"}])], **SIDES},
    "hh": {side: f"\n\nHuman: q\n\nAssistant: {text}" for side, text in SIDES.items()},
    "hh prompt": {"prompt": "\n\nHuman: q\n\nAssistant:", **SIDES},
    "alpaca": {"instruction": "q", "input": "", "output": "other", **SIDES},
    "orca": {"system": "", "question": "q", **SIDES},
    "stack exchange": {"question": "q", "response_j": "good", "response_k": "bad"},
    "openai": {"input": {"messages": [Q]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
    "letters": {"prompt": "q", "Response A": "bad", "Response B": "good", "Winner": "B"},
    "numbers": {"prompt": "q", "response1": "good", "response2": "bad", "winner": 1},
    "from zero": {"prompt": "q", "response_0": "bad", "response_1": "good", "better_response_id": 1},
    "arena": {"conversation_a": [Q, BAD], "conversation_b": [Q, GOOD], "winner": "model_b"},
    "scores": {"prompt": "q", "responses": ["fair", "good", "bad", "unrated"], "scores": ["9", "10", "2,5", None]},
    "score columns": {"prompt": "q", "answer_a": "bad", "answer_b": "good", "score_a": 1, "score_b": 2},
    "ranks": {"prompt": "q", "answers": [{"answer": "bad", "rank": 2}, {"answer": "good", "rank": 1}]},
    "own scores": {
        "instruction": "q",
        "completions": [{"response": t, "overall_score": len(t)} for t in SIDES.values()],
    },
}


@pytest.mark.parametrize("shape", PAIRS)
def test_a_pair_in_any_shape_feeds_every_stage(shape, texts):
    rows = [PAIRS[shape]]
    assert texts(rows, "dpo") == texts(rows, "reward") == [("q", "good", "bad")]
    assert texts(rows, "kto") == [("q", "good", True), ("q", "bad", False)]
    assert texts(rows, "sft") == [("q", "good")]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"instruction": "do", "input": "this", "output": "a", "text": "ignored"}, ("do\n\nthis", "a")),
        ({"system_prompt": "s", "question": "q", "response": "a"}, ("s", "q", "a")),
        ({"system": "s", "history": [["h", "i"]], "query": "q", "answer": "a"}, ("s", "h", "i", "q", "a")),
        ({"system": "s", "messages": [said("system", "own"), Q, GOOD]}, ("own", "q", "good")),
        ({"prompt": "q", "messages": [Q, GOOD, said("user", "thanks")]}, ("q", "good")),
        ({"messages": [Q], "completion": "a"}, ("q", "a")),
        ({"messages": [Q, GOOD], "question": "more", "answer": "a"}, ("q", "good", "more", "a")),
        ({"messages": [Q, GOOD], "problem": "q", "solution": "extract"}, ("q", "good")),
        ({"prompt": [Q], "completion": [GOOD]}, ("q", "good")),
    ],
)
def test_demonstrations(row, expected, texts):
    assert texts([row], "sft") == [expected]


def test_turns_saved_as_text_in_a_table(tmp_path, texts):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["chosen", "rejected"], [[Q, GOOD], f"[{Q}\n {BAD}]"]])
    assert texts(tmp_path / "a.csv") == [("q", "good", "bad")]


def test_a_column_that_first_appears_late_is_read(texts):
    rows = [{"prompt": f"q{i}", **SIDES} for i in range(300)] + [{"system": "s", "prompt": "q", **SIDES}]
    assert texts(rows)[-1] == ("s", "q", "good", "bad")


def test_implicit_text_is_cut_between_words(texts):
    assert texts([{"chosen": "The sky is blue.", "rejected": "The sky is black."}]) == [
        ("The sky is", " blue.", " black.")
    ]


def test_implicit_text_beside_other_text_has_to_be_declared(texts):
    rows = [{"origin": "a book", "chosen": "It is blue.", "rejected": "It is red."}]
    assert texts(rows, columns=Columns(prompt="")) == [("It is", " blue.", " red.")]


def test_a_prompt_that_is_only_the_history_is_kept(texts):
    more = said("user", "more")
    rows = [{"prompt": [Q, said("assistant", "a")], "chosen": [more, GOOD], "rejected": [more, BAD]}]
    assert texts(rows) == [("q", "a", "more", "good", "bad")]


def test_transcripts(texts):
    start = "\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant:"
    rows = [{"chosen": f"{start} Yes, it\n\nAssistant: is", "rejected": f"{start} Yes, no"}]
    assert texts(rows) == [("a", "b", "c", "Yes, it\n\nis", "Yes, no")]
    assert texts(rows, raw=True) == [(start, " Yes, it\n\nAssistant: is", " Yes, no")]


def test_a_user_turn_is_never_part_of_a_trained_answer(read, texts):
    rows = [{"chosen": [Q, GOOD, said("user", "more"), GOOD], "rejected": [Q, BAD]}]
    assert read(rows)[1]["dropped"] == {"the sides differ before the last answer": 1}
    assert texts(rows, "kto") == [("q", "good", "more", "good", True), ("q", "bad", False)]


def test_tool_calls_in_both_spellings(read):
    call = {"name": "f", "arguments": {"a": 1}}
    openai = [Q, {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"a": 1}'}}]}]
    sharegpt = [{"from": "human", "value": "q"}, {"from": "function_call", "value": '{"name":"f","arguments":{"a":1}}'}]
    tool = {"type": "function", "function": {"name": "f"}}
    for row in ({"messages": openai, "tools": [tool]}, {"conversations": sharegpt, "tools": '[{"name": "f"}]'}):
        (record,), _ = read([row], "sft")
        assert record.answers[0][0]["tool_calls"] == [{"type": "function", "function": call}]
        assert record.tools == [tool]


def thumbs(*values, column="label"):
    return [{"prompt": "q", "completion": f"a{i}", column: value} for i, value in enumerate(values)]


@pytest.mark.parametrize(
    "pair",
    [(True, False), (1, 0), (1, -1), ("+1", "−1"), (1.0, "0.0"), ("TRUE", " false "), ("Yes", "no"), ("up", "down"),
     ("thumbs_up", "Thumbs-Down"), ("good", "bad"), ("👍", "👎"), ("👍🏽", "👎️"), ("Up.", "down!"),
     ("Yes. ", "No."), ("ｕｐ", "ＤＯＷＮ")],
)  # fmt: skip
def test_thumbs_in_the_usual_spellings(pair, texts):
    assert [row[-1] for row in texts(thumbs(*pair), "kto")] == [True, False]


@pytest.mark.parametrize(
    ("values", "labels", "expected"),
    [
        ((1, 3, "4", 5), Labels(threshold=4), [False, False, True, True]),
        ((1, 3, 5), Labels(threshold=4, tie=3), [False, True]),
        ((1, 0, -1, None, ""), Labels(tie=0), [True, False]),
        (("Love it", "no"), Labels(good="love it"), [True, False]),
        (("Great!", "good.", "bad."), Labels(good="great", tie="good"), [True, False]),
        ((0, 1), Labels(good=0, bad=1), [True, False]),
    ],
)
def test_labels_by_override(values, labels, expected, texts):
    assert [row[-1] for row in texts(thumbs(*values), "kto", labels=labels)] == expected


def test_votes_and_ties(read):
    votes = [(1, 1, 2), (2, 2, 0), (0, 0, 1), (0, 1, 2), (None, None, None), ("tie", "", "")]
    rows = [{"prompt": "q", "response1": "x", "response2": "y", **dict(zip("uvw", v, strict=True))} for v in votes]
    records, counts = read(rows, columns=Columns(winner=["u", "v", "w"]), labels=Labels(tie=0))
    assert [record.answers[0][0]["content"] for record in records] == ["x", "y"]
    assert counts["dropped"] == {"tie": 3, "no label": 1}


def duel(first, second, *winners):
    return [{"prompt": "q", first: "x", second: "y", "winner": winner} for winner in winners]


@pytest.mark.parametrize(
    ("rows", "keys", "cure"),
    [
        (thumbs("up", "meh"), {}, r"line 2: the label 'meh'.*data.labels.good=\['meh'\]"),
        (thumbs(1, 2), {}, "data.labels.threshold="),
        (thumbs(1, 0, -1), {}, "data.labels.tie=0"),
        (thumbs(2, 1), {"labels": Labels(good=2)}, "the label '1'"),
        (thumbs("no", "yes"), {"labels": Labels(good="no")}, "the label 'yes'"),
        (duel("response_a", "response_b", 1), {}, "data.labels.first="),
        (duel("response1", "response2", 1, 0), {}, "the winner '0'"),
        (duel("response1", "response2", 0, 1), {"labels": Labels(first=0)}, "the winner '1'"),
        ([{"prompt": "q", "responses": ["x", "y"], "ranking": [1, 0]}], {}, "data.columns.ranks="),
        ([{"prompt": "q", "question": "other", **SIDES}], {}, "data.columns.prompt='prompt'"),
        ([{"ask": "q", **SIDES}], {}, "data.columns.prompt=NAME"),
        ([{"ask": "q", "chosen": "The cat", "rejected": "The dog"}], {}, "data.columns.prompt=NAME"),
        ([{"prompt": "q", "chosen": "a"}], {}, "data.columns.rejected=NAME"),
        ([{"prompt": "q", "completion": "a"}], {}, "suit sft"),
        ([{"x": 1, "y": 2}], {}, "no known shape has the columns x, y"),
        ([{"prompt": "q", **SIDES}], {"columns": Columns(prompt="promt")}, "Did you mean 'prompt'"),
    ],
)
def test_two_readings_are_an_error_even_when_skipping(rows, keys, cure, read):
    with pytest.raises(UserError, match=cure):
        read(rows, "kto", on_error="skip", **keys)


def test_mapped_columns_decide_the_shape(texts):
    row = PAIRS["alpaca"] | {"meta": {"ok": "no"}, "label": "maths"}
    assert texts([row], "sft", columns=Columns(completion="output", label="")) == [("q", "other")]
    assert texts([row], "kto", columns=Columns(label="meta.ok")) == [("q", "other", False)]


def test_thumbs_pair_up_within_a_prompt(read, texts):
    rows = [*thumbs("up", "down", "down"), {"prompt": "alone", "completion": "a", "label": "up"}]
    assert texts(rows) == [("q", "a0", "a1"), ("q", "a0", "a2")]
    assert read(rows)[1]["dropped"] == {"no opposite answer to the same prompt": 1}
    assert texts(rows, "sft") == [("q", "a0", True), ("alone", "a", True)]


def test_ratings_pair_best_against_worst(read, texts):
    rows = thumbs(3, 1, 5, column="rating")
    assert texts(rows) == [("q", "a2", "a1")]
    assert texts(thumbs(3, 1, 5, column="clarity"), columns=Columns(scores="clarity")) == texts(rows)
    assert read(rows)[1]["dropped"] == {"neither best nor worst": 1}


def test_a_threshold_labels_every_scored_answer(texts):
    labelled = texts([PAIRS["scores"]], "kto", labels=Labels(threshold=5))
    assert labelled == [("q", "fair", True), ("q", "good", True), ("q", "bad", False)]


def test_an_empty_system_turn_goes_only_where_there_is_none(texts):
    rows = [{"prompt": "q", **SIDES}, {"system": "s", "prompt": "q", **SIDES}]
    assert texts(rows, system="") == [("", "q", "good", "bad"), ("s", "q", "good", "bad")]

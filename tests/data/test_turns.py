"""Every part of a turn is read, or named in the summary."""

import json
import random
import re
from pathlib import Path

import pytest

from alignment.data.records import Ledger, Row
from alignment.data.report import summary_text
from alignment.data.shapes import TableReader
from alignment.errors import UserError
from alignment.recipe.data_schema import Columns, Data, Labels

FAULTS = Path(__file__).parents[1] / "faults"


def said(role, content, **keys):
    return {"role": role, "content": content, **keys}


def block(text, **keys):
    return {"type": "text", "text": text, **keys}


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


Q, A = said("user", "q"), said("assistant", "a")


@pytest.fixture
def turns_of(read):
    def run(rows, **keys):
        record = read(rows, "sft", **keys)[0][0]
        return record.prompt + record.answers[0]

    return run


@pytest.mark.parametrize(
    "answer",
    [
        *([A | {key: "hm"}] for key in ("reasoning_content", "reasoning", "thinking", "Thought", "reasoningContent")),
        [A | {"reasoning": "hm", "reasoning_content": "hm"}],
        [A | {"reasoning_details": [{"type": "reasoning.text", "text": "hm"}]}],
        [said("assistant", [{"type": "thinking", "thinking": "hm", "signature": "x"}, block("a")])],
        [said("assistant", [{"type": "thinking", "thinking": [block("hm")]}, block("a")])],
        [
            said(
                "assistant",
                [{"type": "reasoning", "text": "hm"}, {"type": "redacted_thinking", "data": "x"}, block("a")],
            )
        ],
        [said("assistant", [{"reasoningContent": {"reasoningText": {"text": "hm"}}}, {"text": "a"}])],
        [{"role": "model", "parts": [{"text": "hm", "thought": True}, {"text": "a"}]}],
        [{"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]}, A],
        [said("assistant", "hm", channel="analysis"), A | {"channel": "final"}],
    ],
)
def test_reasoning_in_any_spelling(answer, turns_of, read):
    expected = A | {"reasoning_content": "hm"}
    assert turns_of([{"messages": [Q, *answer]}]) == [Q, expected]
    assert read([{"prompt": "q", "chosen": answer, "rejected": "b"}])[0][0].answers[0] == [expected]


@pytest.mark.parametrize(("name", "trace"), [("reasoning_key.jsonl", "Ten each."), ("thinking_blocks.jsonl", "hm")])
def test_reasoning_in_files(name, trace, turns_of):
    assert turns_of(FAULTS / name)[-1]["reasoning_content"] == trace


def test_reasoning_in_a_column_of_its_own(turns_of, read):
    for name in ("reasoning", "Complex_CoT", "thinking"):
        assert turns_of([{"question": "q", name: "hm", "answer": "a"}]) == [Q, A | {"reasoning_content": "hm"}]
    assert turns_of([{"question": "q", "reasoning": "off", "answer": "a"}]) == [Q, A]
    inline = "<think>\nhm\n</think>a"
    assert turns_of([{"question": "q", "reasoning": "hm", "answer": inline}]) == [Q, said("assistant", inline)]
    for row in (
        {"chosen": "a", "rejected": "b", "chosen_reasoning": "x", "rejected_reasoning": "z", "reasoning": "A is kind."},
        {"answer_a": "b", "answer_b": "a", "thinking_a": "z", "thinking_b": "x", "winner": "B"},
    ):
        (record,), _ = read([{"prompt": "q", **row}])
        assert [side[0]["reasoning_content"] for side in record.answers] == ["x", "z"]


def test_a_row_s_template_arguments(read):
    off = {"enable_thinking": False}
    assert read(FAULTS / "no_thinking.jsonl", "grpo")[0][0].template_args == off
    rows = [{"prompt": "q", "answer": "a", "chat_template_kwargs": value} for value in (off, json.dumps(off), None, {})]
    assert [record.template_args for record in read(rows, "sft")[0]] == [off, off, None, None]
    rated = [rows[0] | {"label": 1}, rows[2] | {"answer": "b", "label": 0}]
    assert read(rated)[1]["dropped"] == {"no opposite answer to the same prompt": 2}


@pytest.mark.parametrize(
    "mark",
    [{"loss": False}, {"weight": 0}, {"weight": "0.0"}, {"train": False}, {"trainable": "no"}, {"loss_mask": 0},
     {"masked": True}, {"mask": True}, {"skipLoss": 1}, {"do_not_train": True}, {"label": False}, {"thumbs_down": True},
     {"feedback": "👎"}, {"feedback": {"rating": -1}}, {"metadata": {"vote": "down"}}, {"flagged": True},
     {"thumbs_up": False, "thumbs_down": True}],
    ids=str,
)  # fmt: skip
def test_a_turn_that_is_not_to_be_learnt_is_only_shown(mark, turns_of):
    rows = [{"messages": [Q, A | mark, Q, A]}]
    assert turns_of(rows) == [Q, A | {"weight": 0}, Q, A]


@pytest.mark.parametrize("mark", [{"loss": True}, {"masked": False}, {"thumbs_down": 0}, {"feedback": "It is fine."}])
def test_other_marks_leave_a_turn_trained(mark, turns_of):
    assert turns_of([{"messages": [Q, A | mark]}]) == [Q, A]


@pytest.mark.parametrize(("name", "good"), [("loss_false.jsonl", "Lima."), ("turn_feedback.jsonl", "It is 2.")])
def test_only_the_good_turn_has_a_loss(name, good, prepared):
    result, chat = prepared(FAULTS / name, "sft")
    row = result.train[0]
    trained = [token for token, on in zip(row["input_ids"], row["loss_mask"], strict=True) if on]
    assert chat.tokenizer.decode(trained) == f"{good}<|im_end|>"


def test_a_thumb_on_a_turn_far_into_the_file_counts(read):
    rows = [{"messages": [Q, A]}] * 250 + [{"messages": [Q, A | {"feedback": "down"}]}]
    assert read(rows, "sft")[1]["dropped"] == {"thumbs-down": 1}


def test_each_rated_turn_is_a_row_for_kto(texts):
    assert texts(FAULTS / "turn_feedback.jsonl", "kto")[:2] == [
        ("What is 1+1?", "No idea 1.", False),
        ("What is 1+1?", "No idea 1.", "Try again", "It is 2.", True),
    ]
    rows = [{"messages": [Q, A | {"mine": 5}, Q, A, Q, A | {"mine": 1}, Q]}]
    found = texts(rows, "kto", columns=Columns(label="messages.*.mine"), labels=Labels(threshold=4))
    assert found == [("q", "a", True), (*"qaqaqa", False)]


def test_a_rating_labels_the_turn_that_it_names(texts):
    mapped = Columns(messages="snapshot.chat.chat.messages", label="data.rating")
    for columns in (Columns(), mapped):
        assert texts(FAULTS / "rated_message.json", "kto", columns=columns)[0] == ("What is 1+1?", "No idea 1.", False)


CHAT = [Q | {"id": "u1"}, A | {"id": "x"}, Q | {"id": "u2"}, said("assistant", "b", id="y")]


@pytest.mark.parametrize(
    ("column", "values"),
    [("message_id", "xy"), ("ratedMessageId", "xy"), ("message_index", (1, 3)), ("message_number", (2, 4)),
     ("turn", (0, 1)), ("turn", ("1", "2")), ("response", "ab"),
     ("about", "xy")],
)  # fmt: skip
def test_a_turn_named_in_any_way(column, values, texts):
    rows = [
        {"messages": CHAT, column: value, "thumb": thumb} for value, thumb in zip(values, ("down", "up"), strict=True)
    ]
    assert texts(rows, "kto") == [("q", "a", False), (*"qaqb", True)]


@pytest.mark.parametrize(
    "column",
    [
        {"labels": [False, True]},
        {"thumbs_down": [None, 1, None, 0]},
        {"ratings": "[-1, 1]"},
        {"feedback": [{"message_id": "y", "rating": "up"}, {"message_id": "x", "rating": "down"}]},
    ],
)
def test_a_list_beside_the_turns_rates_each(column, texts, turns_of):
    assert texts([{"messages": CHAT, **column}], "kto") == [("q", "a", False), (*"qaqb", True)]
    for row in (column, {"loss_mask": [0, 0, 0, 1]}):
        assert [turn.get("weight") for turn in turns_of([{"messages": CHAT, **row}])] == [None, 0, None, None]


def test_a_rated_answer_that_was_redone_is_found_by_its_parents(read, texts):
    filed = {"u1": CHAT[0], "old": said("assistant", "first try", id="old", parentId="u1")}
    rows = [{"chat": {"messages": CHAT, "history": filed}, "message_id": own, "rating": -1} for own in ("old", "gone")]
    assert texts(rows, "kto") == [("q", "first try", False)]
    assert read(rows, "kto")[1]["dropped"] == {"the rated turn is not in the conversation": 1}


@pytest.mark.parametrize(
    "turn",
    [{"role": "assistant", "message": "a"}, {"author": "bot", "body": "a"}, {"Sender": "AI", "Text": "a"},
     said("assistant", None, refusal="a"), said("assistant", "", text="a"), said("assistant", ["a"]),
     {"author": {"role": "assistant"}, "content": {"content_type": "text", "parts": ["a"]}}],
)  # fmt: skip
def test_text_under_another_key_is_read(turn, turns_of):
    assert turns_of([{"messages": [Q, turn]}]) == [Q, A]


def test_exchanges_keyed_by_speaker(turns_of):
    assert turns_of([{"conversation": [{"assistant": "a", "human": "q"}] * 2}]) == [Q, A, Q, A]


@pytest.mark.parametrize(
    ("turn", "cause"),
    [
        ({"role": "user", "id": "m1", "inhalt": "q"}, "has 'inhalt', which is not read"),
        ({"role": "user", "content": None, "payload": {"text": "q"}}, "has 'payload'"),
        (said("user", [block("q"), {"type": "video", "video": "x"}]), "type 'video'"),
        (said("user", [{"audio": {"format": "wav"}}]), "type 'audio'"),
        (A | {"mask": 1}, "could mean trained or not trained"),
    ],
)
def test_what_cannot_be_read_is_named(turn, cause, read):
    with pytest.raises(UserError, match=cause):
        read([{"messages": [turn, Q, A]}], "sft")


def test_calls_in_turns_of_their_own_are_one_turn(turns_of):
    calls = [call("tide", port=port) for port in ("Brest", "Cork")]
    found = turns_of(FAULTS / "split_calls.jsonl")
    assert found[1:4] == [said("assistant", "", tool_calls=calls), said("tool", "6m"), said("tool", "4m")]
    apart = [said("assistant", "", tool_calls=[each]) for each in calls]
    assert turns_of([{"messages": [Q, A, *apart]}]) == [Q, A | {"tool_calls": calls}]


SCHEMA = {"type": "object"}


@pytest.mark.parametrize(
    "row",
    [
        FAULTS / "tool_blocks.jsonl",
        {
            "toolConfig": {
                "tools": [{"toolSpec": {"name": "add", "description": "d", "inputSchema": {"json": SCHEMA}}}]
            },
            "messages": [
                Q,
                said("assistant", [{"toolUse": {"toolUseId": "t", "name": "add", "input": {"a": 1}}}]),
                said("user", [{"toolResult": {"toolUseId": "t", "content": [{"json": 2}]}}]),
                A,
            ],
        },
        {
            "tools": [{"functionDeclarations": [{"name": "add", "description": "d", "parameters": SCHEMA}]}],
            "contents": [
                Q,
                {"role": "model", "parts": [{"functionCall": {"id": "t", "name": "add", "args": {"a": 1}}}]},
                {"role": "user", "parts": [{"functionResponse": {"id": "t", "response": 2}}]},
                A,
            ],
        },
        {
            "tools": [{"name": "add", "description": "d", "parameters": SCHEMA}],
            "messages": [
                Q,
                {"type": "function_call", "call_id": "t", "name": "add", "arguments": '{"a": 1}'},
                {"type": "function_call_output", "call_id": "t", "output": "2"},
                A,
            ],
        },
    ],
    ids=["Anthropic", "Bedrock", "Gemini", "Responses"],
)
def test_tools_in_each_vendor_s_blocks(row, read):
    record = read([row] if isinstance(row, dict) else row, "sft")[0][0]
    assert record.tools == [{"type": "function", "function": {"name": "add", "description": "d", "parameters": SCHEMA}}]
    called = said("assistant", "", tool_calls=[call("add", a=1) | {"id": "t"}])
    assert record.prompt[1:] == [called, said("tool", "2", tool_call_id="t")]


def test_blocks_do_not_run_together(texts):
    assert texts(FAULTS / "text_blocks.jsonl", "sft")[0] == (
        "Be brief.\nBe kind.",
        "Read this\nWhat is 1+1?",
        "It is 2.",
    )
    assert texts(FAULTS / "system_instruction.jsonl", "sft")[0] == ("Be brief.", "What is 1+1?", "It is 2.")


@pytest.mark.parametrize(
    ("answer", "text"),
    [
        (said("assistant", [block("It is "), block("two")]), "It is two"),
        (said("assistant", [block("It is "), block("two", citations=[{"page": 1}]), block(".")]), "It is two."),
        ({"role": "model", "parts": [{"text": "Hel"}, {"text": "lo."}, {"text": "Bye."}]}, "Hello.\nBye."),
    ],
)
def test_one_passage_in_several_blocks_stays_whole(answer, text, texts):
    assert texts([{"messages": [Q, answer]}], "sft") == [("q", text)]


def random_row(chance):
    """A conversation in which each value is a word of its own, and the key that each word stands under."""
    keys = {}

    def word(key):
        keys[own := f"w{len(keys)}w"] = key
        return own

    def some(*names):
        return {name: word(name) for name in chance.sample(names, chance.randint(0, 2))}

    def content(role):
        blocks = [block(word("text"), **some("cache_control", "origin")) for _ in range(chance.randint(1, 2))]
        if role == "assistant":
            blocks.append({"type": "thinking", "thinking": word("thinking"), **some("signature", "origin")})
            blocks.append({"type": "tool_use", "name": word("name"), "input": {"a": word("a")}, **some("caller", "id")})
        return chance.sample(blocks, len(blocks))

    roles = ("user", "assistant") * chance.randint(1, 2)
    messages = [
        said(role, content(role), **some("id", "reasoning", "thinking", "text", "name", "note")) for role in roles
    ]
    return {"messages": messages, **some("system", "source", "prompt", "answer")}, keys


def test_every_word_of_a_row_is_in_its_record_once_or_its_key_is_reported():
    chance = random.Random(0)
    for _ in range(200):
        row, keys = random_row(chance)
        ledger = Ledger(skip_malformed=False)
        reader = TableReader(Data(columns=Columns(prompt="")), "sft", False, ledger)
        (record,) = reader.records(iter([Row("here", row)]))
        used = json.dumps([record.prompt, record.answers])
        reported = re.findall(r"\w+", " ".join([*ledger.notes, *reader.layout.unused]))
        assert all(used.count(word) == 1 or (word not in used and key in reported) for word, key in keys.items()), row


@pytest.mark.parametrize(
    ("row", "note"),
    [
        ({"system": "s", "messages": [said("system", "own"), Q, A]}, "'system' is not used where"),
        ({"prompt": "other", "messages": [Q, A]}, "'prompt' is not used where"),
        ({"prompt": "other", "chosen": [Q, A], "rejected": [Q, A]}, "'prompt' is not used where"),
        ({"messages": [Q, A], "answer": "other"}, "'answer' is not used where"),
        ({"messages": [Q, A, Q]}, "Turns after the last answer are left out"),
        ({"messages": [Q, A | {"weight": 0.5}]}, "not used: weight"),
        ({"input": {"messages": [Q], "parallel_tool_calls": True}, "output": "a"}, "not used: parallel_tool_calls"),
    ],
)
def test_a_part_that_gives_way_to_another_is_counted(row, note, read):
    assert note in " ".join(read([row], "sft")[1]["notes"])


def test_the_rest_of_a_column_that_is_read_in_part_is_listed(prepared):
    rows = [
        {"prompt": "q", "chosen": "a", "rejected": "b", "meta": {"score_chosen": 2, "score_rejected": 1, "by": "x"}}
    ]
    rows = rows * 250 + [rows[0] | {"late": 1}]
    assert prepared(rows)[0].summary["sources"][0]["unused_columns"] == ["meta.by", "late"]


def test_the_data_cannot_steer_the_terminal(prepared):
    odd = "\x1b[2J\x9b1m\r\nRows"
    rows = [{"prompt": f"q{odd}", "answer": [A | {odd: 1}], f"la{odd[:1]}bel": "up", f"x{odd}": 1}]
    text = summary_text(*prepared(rows, "kto"), 1)
    assert all(line.isprintable() for line in text.split("\n")) and text.count("\nRows") == 1
    assert r"la\x1bbel" in text and text.count(r"\x1b[2J") == 3

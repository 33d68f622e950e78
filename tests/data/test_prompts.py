"""Prompts for the online stages, and every stage's held-out prompts."""

import json
import shutil

import pytest

from alignment.data import gold, held_prompts
from alignment.data.prepare import open_prepared
from alignment.data.report import dump, summary_text
from alignment.errors import UserError
from alignment.recipe.data_schema import Columns


def user(text):
    return {"role": "user", "content": text}


def bot(text):
    return {"role": "assistant", "content": text}


def served(chat, turns):
    text = chat.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    return chat.tokenizer.encode(text, add_special_tokens=False)


TALK = [user("Hi"), bot("Yes"), user("Why")]
HH = "\n\nHuman: Hi\n\nAssistant: Yes\n\nHuman: Why\n\nAssistant:"


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "Why"}, ["Why"]),
        ({"Question ": "Why", "answer": "4", "solution": "2 + 2"}, ["Why"]),
        ({"instruction": "Add", "input": "2 2", "output": ""}, ["Add\n\n2 2"]),
        ({"turns": ["Why", "Say it again"], "category": "math"}, ["Why"]),
        ({"text": "Why", "label": 1}, ["Why"]),
        ({"prompt": "Why", "completion": "So", "label": "perhaps"}, ["Why"]),
        ({"prompt": "Why", "chosen": "So", "rejected": "So"}, ["Why"]),
        ({"prompt": "Why", "response_a": "So", "response_b": "No"}, ["Why"]),
        ({"prompt": "Why", "response_a": "So", "response_b": "No", "winner": "tie"}, ["Why"]),
        ({"system": "Be brief", "prompt": "Why"}, ["Be brief", "Why"]),
        ({"prompt": TALK}, ["Hi", "Yes", "Why"]),
        ({"prompt": HH}, ["Hi", "Yes", "Why"]),
        ({"messages": TALK}, ["Hi", "Yes", "Why"]),
        ({"messages": [*TALK, bot("So")], "prompt": "Hi"}, ["Hi", "Yes", "Why"]),
        ({"messages": TALK[:2], "prompt": "Why"}, ["Hi", "Yes", "Why"]),
        ({"history": [["Hi", "Yes"]], "query": "Why"}, ["Hi", "Yes", "Why"]),
        ({"chosen": f"{HH} So", "rejected": f"{HH} No"}, ["Hi", "Yes", "Why"]),
        ({"prompt": "Hi", "chosen": [*TALK, bot("So")], "rejected": [*TALK, bot("No")]}, ["Hi", "Yes", "Why"]),
        ({"text_a": [*TALK, bot("So")], "text_b": [*TALK, bot("No")], "winner": "tie"}, ["Hi", "Yes", "Why"]),
    ],
)
def test_any_shape_gives_its_prompt(texts, row, expected):
    assert texts([row], "rloo") == [tuple(expected)]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": [*TALK, bot("So")]}, "So"),
        ({"conversations": [{"from": "human", "value": "Why"}, {"from": "gpt", "value": "So"}]}, "So"),
        ({"prompt": [*TALK, bot("So")]}, "So"),
        ({"messages": [*TALK, bot("So")], "prompt": "Why"}, "So"),
        ({"chosen": f"{HH} So", "rejected": f"{HH} No"}, "So"),
        ({"messages": [*TALK, bot("So")], "Ground Truth": 4}, "4"),
        ({"problem": "Why", "solution": "2 + 2", "answer": 0}, "0"),
        ({"prompt": "Why", "completion": [bot("So")]}, "So"),
        ({"prompt": "Why", "answer": ["4"]}, "4"),
        ({"prompt": "Why", "answer": "No", "reward_model": {"ground_truth": "4"}}, "4"),
        ({"messages": TALK}, None),
        ({"messages": TALK[:2], "prompt": "Why"}, None),
        ({"messages": [*TALK, bot("No") | {"weight": 0}]}, None),
        ({"messages": [*TALK, bot("No")], "label": False}, None),
        ({"prompt": "Why", "completion": "No", "thumbs_down": 1}, None),
        ({"prompt": "Why", "answer": {"tests": [1]}}, None),
        ({"prompt": "Why", "answer": " "}, None),
    ],
)
def test_the_gold_answer_of_a_row(prepared, row, expected):
    named = Columns(completion="reward_model.ground_truth" if "reward_model" in row else None)
    turn = gold.of_columns(json.loads(prepared([row], "grpo", columns=named)[0].train[0]["columns"]))
    assert (turn and turn["content"].strip()) == expected


def test_a_table_without_a_prompt_names_the_cure(texts):
    with pytest.raises(UserError, match=r"Frage, Zahl\. Add data\.columns\.prompt=NAME"):
        texts([{"Frage": "Warum", "Zahl": 4}], "grpo")


def test_rows_are_distinct_prompts_with_their_other_columns(prepared, tmp_path):
    rows = [
        {"question": "Why", "answer": "007", "tags": ["a"]},
        {"question": "Why", "answer": "8"},
        {"question": " ", "answer": "9"},
        {"question": "é\t你\n", "answer": None},
    ]
    data, chat = prepared(rows, "rloo", template="gemma", system="Be brief")
    assert data.summary["dropped"] == {"duplicate": 1, "empty prompt": 1}
    system = {"role": "system", "content": "Be brief"}
    assert [json.loads(row["turns"]) for row in data.train] == [[system, user("Why")], [system, user("é\t你\n")]]
    assert [json.loads(row["columns"]) for row in data.train] == [{"answer": "007", "tags": ["a"]}, {"answer": None}]
    assert data.train[0]["prompt_ids"] == served(chat, [system, user("Why")])
    assert "left to a reward function: answer, tags" in summary_text(data, chat, samples=2)
    dump(data, tmp_path / "dump.jsonl")
    assert [json.loads(line)["source_row"] for line in (tmp_path / "dump.jsonl").open()] == [0, 3]


def test_the_digest_follows_what_a_reward_reads(prepared):
    first, same, other = (prepared([{"prompt": "Why", "answer": n}], "grpo")[0].digest for n in (4, 4, 5))
    assert first == same != other


@pytest.mark.parametrize("style", ["bytes", "pieces"])
@pytest.mark.parametrize("template", ["question_answer", "zephyr", "mistral", "raw"])
def test_a_prompt_ends_where_dpo_would_begin_the_answer(prepared, new_tokenizer, style, template):
    row = {"prompt": "The sky is ", "chosen": "blue.", "rejected": "yes"}
    online, paired = (prepared([row], stage, template, new_tokenizer(style))[0] for stage in ("rloo", "dpo"))
    assert online.train[0]["prompt_ids"] == paired.train[0]["prompt_ids"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_lines_of_text_are_prefixes(prepared, tmp_path, encoding):
    (file := tmp_path / "prompts.txt").write_bytes("The sky is\r\n\r\nHello, there é\r\n".encode(encoding))
    data, chat = prepared(file, "rloo", template="raw")
    assert [chat.tokenizer.decode(row["prompt_ids"]) for row in data.train] == ["The sky is", "Hello, there é"]


def test_a_long_prompt_keeps_its_end_and_leaves_room_to_answer(prepared):
    rows = [{"prompt": "z" * 400}, {"prompt": "Why"}]
    data, chat = prepared(rows, "rloo", train={"max_length": 300})
    assert data.train[0]["prompt_ids"] == served(chat, [user("z" * 400)])[-150:]
    assert len(prepared(rows, "rloo", train={"max_length": 600})[0].train[0]["prompt_ids"]) == 600 - 256
    assert prepared(rows, "rloo", train={"max_length": 300}, overlong="drop")[0].summary["dropped"] == {"too long": 1}


@pytest.mark.parametrize(
    ("stage", "train"),
    [
        *((stage, {}) for stage in ("sft", "reward", "dpo", "kto", "rloo")),
        ("sft", {"packing": True}),
        ("sft", {"assistant_only": False}),
    ],
)
def test_every_stage_keeps_its_held_out_prompts(prepared, stage, train):
    rows = [
        {"prompt": [user(f"Q{n // 2}"), *TALK[1:]], "chosen": f"A{n}", "rejected": "No", "n": n, "split": split}
        for n, split in enumerate(["test", "test", "train", "train", "test", "test"])
    ]
    data, chat = prepared(rows, stage, train=train)
    turns = [[user(f"Q{n}"), *([] if stage == "sft" else TALK[1:])] for n in (0, 2)]
    held = data.held_prompts()
    golds = [prompt["columns"].pop(gold.STORED)["content"] for prompt in held]
    assert golds == (["Yes", "Yes"] if stage == "sft" else ["A0", "A4"])
    assert held == [
        {"prompt_ids": served(chat, own), "turns": own, "columns": {"chosen": f"A{n}", "rejected": "No", "n": n}}
        for own, n in zip(turns, (0, 4), strict=True)
    ]


def test_held_prompts_of_plain_text_of_many_rows_and_of_an_older_folder(prepared, monkeypatch, tmp_path):
    data, _ = prepared([{"text": f"Text {n}"} for n in range(6)], "sft", eval_rows=2)
    assert (len(data.eval), data.held_prompts()) == (2, [])
    monkeypatch.setattr(held_prompts, "MOST_PROMPTS", 3)
    data, _ = prepared([{"prompt": f"Q{n}"} for n in range(20)], "grpo", eval_rows=8)
    assert [prompt["prompt_ids"] for prompt in data.held_prompts()] == list(data.eval["prompt_ids"])[:3]
    shutil.copytree(data.folder, tmp_path / "older", ignore=shutil.ignore_patterns("held_prompts*"))
    assert open_prepared(tmp_path / "older").held_prompts() is None


@pytest.mark.parametrize("stage", ["sft", "kto", "rloo"])
def test_evaluating_takes_a_sources_own_held_out_rows_or_else_all(prepared, tmp_path, stage):
    rows = [{"prompt": f"Q{n}", "completion": "Yes", "label": True} for n in range(4)]
    for name, own in (("train", rows[:3]), ("test", rows[3:])):
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, own)))
    marked = [row | {"split": "test" if n == 1 else "train"} for n, row in enumerate(rows)]
    assert len(prepared(tmp_path / "train.jsonl", stage)[0].eval) == 0
    for source, expected in ((tmp_path / "train.jsonl", "Q0 Q1 Q2"), (tmp_path, "Q3"), (marked, "Q1")):
        data, _ = prepared(source, stage, evaluating=True, train={"packing": stage == "sft"})
        assert " ".join(prompt["turns"][0]["content"] for prompt in data.held_prompts()) == expected
    with pytest.raises(UserError, match="No row is left"):
        prepared([rows[0] | {"prompt": " "}], stage, evaluating=True)

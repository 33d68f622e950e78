import json

import pytest

from alignment import cli
from alignment.inputs import stored_inputs
from alignment.results import pairs

JUDGE = """
import os
def size(prompts, completions):
    assert os.environ.get("FAIL_AT") not in prompts
    return [len(text) for text in completions]
def golden(completions, solution, completion_ids):
    return [len(turns[0]["content"]) + int(gold) if gold else None for turns, gold in zip(completions, solution)]
def flat(completions):
    return [0] * len(completions)
"""


@pytest.fixture
def make(lab, capsys):
    (lab.folder / "judge.py").write_text(JUDGE)
    (lab.folder / "prompts.csv").write_text("Prompt\n" + "".join(f"the water {n}\n" for n in range(6)))

    def command(name, *words, judge="size", template="raw"):
        keys = [f"model.path={lab.model}", f"model.template={template}", f"data.path={lab.folder / 'prompts.csv'}"]
        flags = ["--judge", f"{lab.folder}/judge.py:{judge}", "--max-new-tokens", "5", "--json"]
        capsys.readouterr()
        status = cli.main(["pairs", str(lab.folder / name), *keys, "hw=cpu", *flags, *words])
        out, error = capsys.readouterr()
        return json.loads(out) if status == 0 else error

    return command


@pytest.mark.parametrize("template", ["raw", "chatml"])
def test_pairs_are_ranked_by_the_judge_and_train_as_they_stand(lab, make, template):
    assert make("out.jsonl", "--keep-unfinished", template=template)["pairs"] == 6
    rows = [json.loads(line) for line in (lab.folder / "out.jsonl").read_text().split("\n")[:-1]]
    assert all(
        len(row["chosen"]) == row["score_chosen"] > row["score_rejected"] == len(row["rejected"]) for row in rows
    )
    inputs = stored_inputs(lab.opened("dpo", f"data.path={lab.folder / 'out.jsonl'}", f"model.template={template}"))
    assert len(inputs.data.train) == 6
    if template == "raw":
        texts = [inputs.chat.tokenizer.decode(row["prompt_ids"] + row["chosen_ids"][:-1]) for row in inputs.data.train]
        assert texts == [f"the water {n}{row['chosen']}" for n, row in enumerate(rows)]


def test_the_tools_that_were_offered_stay_with_the_pair(lab, make):
    tools = [{"type": "function", "function": {"name": "look", "description": "D", "parameters": {}}}]
    (lab.folder / "tools.jsonl").write_text(json.dumps({"prompt": "How", "tools": tools}))
    make("out.jsonl", "--keep-unfinished", f"data.path={lab.folder / 'tools.jsonl'}", template="chatml")
    assert json.loads((lab.folder / "out.jsonl").read_text())["tools"] == tools


def test_a_stopped_command_goes_on_to_the_same_file(lab, make, monkeypatch):
    monkeypatch.setattr(pairs, "CHUNK_PROMPTS", 2)
    make("whole.jsonl", "--keep-unfinished")
    monkeypatch.setenv("FAIL_AT", "the water 4")
    assert "AssertionError" in make("out.jsonl", "--keep-unfinished") and not (lab.folder / "out.jsonl").exists()
    with next(lab.folder.glob(".out.jsonl.*.partial")).open("a") as draft:
        draft.write('[{"torn')
    monkeypatch.setenv("FAIL_AT", "the water 0")
    make("out.jsonl", "--keep-unfinished")
    assert (lab.folder / "out.jsonl").read_bytes() == (lab.folder / "whole.jsonl").read_bytes()
    assert not list(lab.folder.glob(".out*"))
    assert "already exists" in make("out.jsonl")


def test_no_pair_is_a_message_with_its_cause(lab, make):
    assert "--keep-unfinished" in make("out.jsonl")
    assert "tied" in make("out.jsonl", "--keep-unfinished", judge="flat")
    assert "--samples of 2" in make("out.jsonl", "--samples", "1")
    assert "out.jsonl" in make("out.csv") and not list(lab.folder.glob("out.*"))


def test_a_judge_for_trl_gets_the_gold_answer_and_may_pass_over_a_row(lab, make):
    (lab.folder / "prompts.csv").write_text("prompt,answer\nthe water,100\nthe light,\n")
    assert make("out.jsonl", "--keep-unfinished", judge="golden")["skipped"] == {"not judged": 1}
    row = json.loads((lab.folder / "out.jsonl").read_text())
    assert row["score_chosen"] == len(row["chosen"]) + 100

"""What a reward function is given, whether it was written for text or for TRL's conversations."""
# ruff: noqa: E501

import json
import math
import re

import pytest

from alignment.data.gold import STORED
from alignment.data.template import Template
from alignment.data.tokenizer import make_chat, stop_as_declared
from alignment.errors import UserError
from alignment.judging.prompts import Prompt
from alignment.judging.replies import Completion, ReplyReader
from alignment.judging.scorers import load_scorer
from alignment.recipe.origin import Origin
from alignment.recipe.schema import Recipe
from tests.real_templates import FAULTS, tokenizer_for

ASKED = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "2+2"}]
PROMPT = Prompt((), ASKED, {STORED: {"role": "assistant", "content": "<think>Add.</think>4"}})


def scorer_of(folder, source):
    (folder / "mine.py").write_text(source)
    return load_scorer(f"{folder}/mine.py:f")


@pytest.mark.parametrize(
    "source",
    [
        "def f(completions, **kwargs): return [len(c[0]['content']) for c in completions]",
        "def f(completions): return [len(c[-1].get('content', '')) for c in completions]",
        "def f(completions): return [sum(len(turn['content']) for turn in c) for c in completions]",
        "def f(prompts, completions): return [len((p + c)[2]['content']) for p, c in zip(prompts, completions)]",
        "def f(prompts, completion_answer): return [len(a) * (prompts[0][0]['role'] == 'system') for a in completion_answer]",
        "def f(completions: list[list[dict]]): return [len(c[0]['content']) * isinstance(c, list) for c in completions]",
        "def one(c):\n try: return len(c[0]['content'])\n except: return 9\nf = lambda completions: map(one, completions)",
        "import asyncio\nasync def f(completions):\n await asyncio.sleep(0)\n return [len(c[0]['content']) for c in completions]",
        "import torch\nclass F:\n def __call__(self, completions): return torch.tensor(list(map(len, completions)))\nf = F()",
        "def f(completions): return [len(c) * (c[:1] + c[1:] == ''.join(c) and (not c or c[0] == 'F')) for c in completions]",
        "def f(completions): return [len(c if isinstance(c, str) else c[0]['content']) for c in completions]",
        "import pickle\ndef f(completions): return [len(pickle.loads(pickle.dumps(c))) for c in completions]",
    ],
)  # fmt: skip
def test_functions_for_text_and_for_conversations(tmp_path, source):
    scorer = scorer_of(tmp_path, source)
    assert [scorer.score([PROMPT] * 2, ["", "Four"]) for _ in range(2)] == [[0, 4]] * 2


def test_trls_own_rewards(tmp_path):
    replies = [Completion.of("<think>a</think>b"), Completion.of("b")]
    replies[0].ids, replies[1].ids = [1, 2, 1, 2, 1], [3]
    assert load_scorer("trl.rewards:think_format_reward").score([PROMPT] * 2, replies) == [1, 0]
    made = scorer_of(tmp_path, "import trl.rewards\nf = trl.rewards.get_repetition_penalty_reward(2)")
    assert made.score([PROMPT] * 2, replies) == [-0.5, 0]
    with pytest.raises(UserError, match="call it in a file of your own"):
        load_scorer("trl.rewards:get_soft_overlong_punishment").score([PROMPT], ["a"])


def test_trls_accuracy_reward_gets_the_gold_answer_of_a_conversation():
    pytest.importorskip("math_verify")
    replies = [r"<think>a</think>$\boxed{4}$", r"<think>a</think>$\boxed{5}$"]
    for name in ("accuracy_reward", "reasoning_accuracy_reward"):
        assert load_scorer(f"trl.rewards:{name}").score([PROMPT] * 2, replies) == [1, 0]


def test_gold_answers_and_columns_that_only_some_rows_have(tmp_path):
    scorer = scorer_of(tmp_path, "def f(**given):\n f.given = given\n return [None, 1, True]")
    scorer.known_columns = ["tests"]
    prompts = [PROMPT, Prompt((), ASKED, {"answer": 7, "completion_answer": "mine"}), Prompt((), ASKED)]
    assert scorer.score(prompts, ["a"] * 3) == pytest.approx([math.nan, 1, 1], nan_ok=True)
    given = scorer.function.given
    assert (given["gold_answer"], given["answer"]) == (["4", "7", None], ["4", 7, None])
    assert (given["gold_reasoning"], given["tests"]) == (["Add.", "", None], [None] * 3)
    assert given["completion_answer"] == [None, "mine", None] and STORED not in given
    assert load_scorer("answer").score(prompts[:2], ["4", "7"]) == [1, 1]


@pytest.mark.parametrize(
    ("source", "line", "said"),
    [
        ("import json\ndef g(c):\n return json.loads(c)\nf = lambda completions: [g(completions[0])]", 3, "JSONDecode"),
        ("async def f(completions):\n return 1 / 0", 2, "ZeroDivisionError"),
        ("def f(completions):\n completions[0][0]['content']\n completions[0][0]['x']", 3, "KeyError"),
        ("\n\nimport not_installed", 3, "ModuleNotFoundError"),
        ("\ndef f(:", 2, "SyntaxError"),
    ],
)
def test_an_error_names_the_users_file_and_line(tmp_path, source, line, said):
    with pytest.raises(UserError, match=rf"{said}\w* at {re.escape(str(tmp_path))}/mine.py, line {line}\b"):
        scorer_of(tmp_path, source).score([PROMPT], ["a"])


def read_back(name, row):
    """The row's own answer, as if the model had sampled it."""
    chat = make_chat(Recipe(stage="grpo"), tokenizer_for(name))
    *asked, answer = row["messages"]
    if "thinking" in answer and name != "gptoss":
        answer["reasoning_content"] = answer["thinking"]
    template = Template(chat.tokenizer)
    served, whole = template.render(asked, row.get("tools"), True), template.render(row["messages"], row.get("tools"))
    prompt, ids = (chat.tokenizer.encode(text, add_special_tokens=False) for text in (served, whole[len(served) :]))
    assert whole.startswith(served)
    ids = ids[: next(place for place, token in enumerate(ids) if token in chat.stop_ids) + 1]
    return ReplyReader(chat), Prompt(tuple(prompt), asked, {"tools": row.get("tools")}), ids


def first_row(name):
    return json.loads((FAULTS / name).read_text().splitlines()[0])


@pytest.mark.parametrize("name", ["gptoss", "qwen3", "qwen3_5_think", "glm4moe"])
def test_reasoning_and_answer_come_apart(name, capsys):
    reader, prompt, ids = read_back(name, first_row("channels.jsonl"))
    reply = reader.read(prompt, ids)
    assert (reply.reasoning, reply.answer, reply.stopped, reply.ids) == ("Maybe five.", "Four.", True, ids)
    end = next(end for end in range(len(ids)) if reader.chat.tokenizer.decode(ids[:end]).endswith("Maybe"))
    cut = reader.read(prompt, ids[:end])
    assert (cut.reasoning, cut.answer, cut.stopped) == ("Maybe", "", False)
    load_scorer(f"{FAULTS}/rewards.py:show").score([prompt], [reply])
    assert capsys.readouterr().out.endswith("Maybe five.\\n</think>\\n\\nFour.']\n") or name == "glm4moe"


@pytest.mark.parametrize("name", ["gptoss", "qwen2_5", "qwen3_5_nothink", "llama3_1", "glm4moe"])
def test_a_tool_call_ends_the_reply_and_is_parsed(name):
    row = first_row("one_call.jsonl")
    reader, prompt, ids = read_back(name, row)
    reply = reader.read(prompt, ids)
    assert (reply.tool_calls, reply.answer) == (row["messages"][-1]["tool_calls"], "")
    assert name != "gptoss" or reader.chat.tokenizer.decode(ids[-1:]) == "<|call|>"
    assert not reader.read(prompt, ids[:3]).tool_calls


def test_tool_calls_that_cannot_be_read_are_not_passed_off_as_none(tmp_path):
    reader, prompt, ids = read_back("olmo3_instruct", first_row("one_call.jsonl"))
    with pytest.raises(UserError, match="no known response template"):
        scorer_of(tmp_path, "f = lambda completion_tool_calls: [0]").score([prompt], [reader.read(prompt, ids)])


def test_the_stop_ids_that_a_model_declares_join_its_templates(tmp_path):
    chat = make_chat(Recipe(stage="grpo"), tokenizer_for("gptoss"))
    unused, start, message = chat.tokenizer.convert_tokens_to_ids(["<|unused|>", "<|start|>", "<|message|>"])
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [9, message, 10**6]}))
    own = list(chat.stop_ids)
    stop_as_declared(chat, Origin(str(tmp_path), config={"eos_token_id": 2, "text_config": {"eos_token_id": [unused]}}))
    assert chat.stop_ids == [*own, unused, 9] and start not in own

import io
import random
import re
import shutil
import types

import pytest
import torch

from alignment import cli
from alignment.data.tokenizer import Chat
from alignment.results.chat import converse
from alignment.results.conversation import Conversation, Sampling
from alignment.results.policy import Policy
from alignment.runs import Run
from tests.results.written_runs import STORED, written
from tests.support import Lab, load_plainly


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny, pairs):
    lab = Lab(tmp_path_factory.mktemp("chat"), tiny(), pairs)
    return lab.train("sft", "train.lr=3e-2", "data.system=Be brief.", "model.template=zephyr", "eval.enabled=false")


@pytest.fixture
def say(monkeypatch, capsys):
    def command(run, text, *flags, status=0):
        capsys.readouterr()
        data = text.encode() if isinstance(text, str) else text
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="\n"))
        assert cli.main(["chat", str(run.folder), "--max-new-tokens", "6", *flags]) == status
        return capsys.readouterr()

    return command


class Scripted:
    """A policy that writes the given replies token by token. `|` in one is a Ctrl-C."""

    autocast = torch.no_grad
    device, may_see = "cpu", False

    def __init__(self, run, *replies, positions=1000, template=None):
        from transformers import AutoTokenizer

        from alignment.data import formats

        self.tokenizer = AutoTokenizer.from_pretrained(run.tokenizer)
        if template:
            self.tokenizer.chat_template = formats.template(template, False)
        self.chat, self.model = Chat(self.tokenizer, [self.tokenizer.eos_token_id]), self
        self.replies, self.positions, self.asked = list(replies), positions, []

    def generate(self, input_ids, generation_config, streamer, **rest):
        assert input_ids.shape[1] + generation_config.max_new_tokens <= self.positions
        self.asked.append(self.tokenizer.decode(input_ids[0]))
        reply, interrupted, _ = self.replies.pop(0).partition("|")
        streamer.put(input_ids)
        for token in self.tokenizer.encode(reply, add_special_tokens=False):
            streamer.put(torch.tensor([token]))
        if interrupted:
            raise KeyboardInterrupt
        streamer.put(torch.tensor(self.chat.stop_ids))
        streamer.end()


@pytest.fixture
def talk(monkeypatch, capsys):
    def session(policy, text, typed=False, system=None):
        monkeypatch.setattr(
            "sys.stdin", types.SimpleNamespace(readline=io.StringIO(text).readline, isatty=lambda: typed)
        )
        notices = []
        converse({"": Conversation(policy, system, Sampling(max_new_tokens=8), notices.append)}, random.Random(0))
        out, err = capsys.readouterr()
        return out, err + "".join(notices)

    return session


def test_replies_are_those_of_the_saved_model_served_plainly(run, say):
    from transformers import AutoTokenizer

    from alignment.results.display import visible

    model, tokenizer = load_plainly(run), AutoTokenizer.from_pretrained(run.model)
    turns, expected = [{"role": "system", "content": "Be brief."}], ""
    for question in ("What is water?", "And light?"):
        turns.append({"role": "user", "content": question})
        asked = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**asked, max_new_tokens=6, do_sample=False)[0, asked["input_ids"].shape[1] :]
        reply = tokenizer.decode(ids, skip_special_tokens=True).lstrip()
        turns.append({"role": "assistant", "content": reply.strip()})
        expected += visible(reply) + "\n"
    assert expected.strip()
    assert say(run, "\ufeffWhat is water?\r\n\r\nAnd light?", "--temperature", "0").out == expected


def test_beside_its_start_each_model_has_its_own_history(run, say, monkeypatch):
    sides = []
    monkeypatch.setattr("alignment.results.chat.converse", lambda own, *rest: sides.append(own) or converse(own, *rest))
    alone = say(run, "One\nTwo\n", "--seed", "1", "--temperature", "0.05").out
    both = say(run, "One\nTwo\n", "--seed", "1", "--temperature", "0.05", "--beside").out
    before, after = sides[1].values()
    assert after.history == sides[0][""].history != before.history and len(before.history) == 4
    assert before.policy.origin == run.origin() and after.policy.origin == Policy.trained(run).origin
    assert both.count("before: ") == both.count("after: ") == 2 and "after" not in alone


def test_a_seed_repeats_a_sampled_chat(run, say):
    first, again, other = (say(run, b"Caf\xe9?\n", "--seed", seed, "--temperature", "0.7") for seed in "112")
    assert first.out == again.out != other.out and "cut at its length limit" in first.err


def test_the_models_own_settings_are_the_default(run, say, tmp_path):
    from transformers import AutoTokenizer, GenerationConfig

    from alignment.results.display import visible

    run = Run(shutil.copytree(run.folder, tmp_path / "run"))
    own = GenerationConfig.from_pretrained(run.model)
    own.update(do_sample=True, temperature=1.4, top_k=7, top_p=0.8, repetition_penalty=1.6)
    own.save_pretrained(run.model)
    model, tokenizer = load_plainly(run), AutoTokenizer.from_pretrained(run.model)
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    asked = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")

    def served(**changes):
        torch.manual_seed(random.Random(3).getrandbits(63))
        ids = model.generate(**asked, generation_config=own, max_new_tokens=6, **changes)
        return (
            visible(tokenizer.decode(ids[0, asked["input_ids"].shape[1] :], skip_special_tokens=True).lstrip()) + "\n"
        )

    cases = {(): served(), ("--temperature=0",): served(do_sample=False), ("--top-p=0.3",): served(top_p=0.3)}
    assert len(set(cases.values())) == 3
    for flags, expected in cases.items():
        assert say(run, "Hi\n", "--seed=3", *flags).out == expected, flags


def test_a_run_of_the_released_format_answers(say, tmp_path):
    stored = shutil.copytree(STORED, tmp_path / "stored")
    for file in stored.rglob("*.json"):
        file.write_text(file.read_text().replace("@BASE@", str(stored / "base")))
    out = say(Run(stored / "finished"), "Hi\n", "--beside", "--seed", "0", "--temperature", "0.7").out
    assert re.fullmatch(r"before: .+\nafter: .+\n", out, re.DOTALL)


@pytest.mark.parametrize("hw", ["cpu", pytest.param("auto", marks=pytest.mark.gpu)])
def test_a_quantized_run_answers_on_its_own_device(hw, lab, say):
    if hw == "auto" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA card")
    run = lab.train("sft", "method=qlora", f"hw={hw}", "train.max_steps=1", "eval.enabled=false")
    assert Policy.trained(run).model.device.type == ("cpu" if hw == "cpu" else "cuda")
    assert say(run, "Hi\n", "--seed", "0").out.strip()


def test_text_streams_in_whole_characters(run):
    pieces = []
    side = Conversation(Scripted(run, "Café 日本 🙂 ok"), None, Sampling(), pieces.append)
    assert side.answer("Hi", side.prompt_for("Hi"), 0, pieces.append)
    assert "".join(pieces) == "Café 日本 🙂 ok" and len(pieces) > 5


def test_control_characters_stay_text(run, talk):
    out, _ = talk(Scripted(run, "a\x1b[2J\x07\r\x9b\u202e\tb\nc"), "Hi\n")
    assert out == "a\\x1b[2J\\x07\\r\\x9b\\u202e\tb\nc\n"


def test_ctrl_c_stops_one_reply_and_reset_forgets(run, talk):
    policy = Scripted(run, "Half|", "Whole", "Anew")
    out, err = talk(policy, "One\\\nmore\nTwo\n/reset\nThree\n", typed=True, system="S")
    assert out.split() == ["Half", "Whole", "Anew"] and "Stopped" in err
    end = policy.tokenizer.eos_token
    assert policy.asked[1:] == [
        f"<|system|>\nS{end}\n<|user|>\nOne\nmore{end}\n<|assistant|>\nHalf{end}\n<|user|>\nTwo{end}\n<|assistant|>\n",
        f"<|system|>\nS{end}\n<|user|>\nThree{end}\n<|assistant|>\n",
    ]
    with pytest.raises(KeyboardInterrupt):
        talk(Scripted(run, "Half|"), "One\nTwo\n")


def test_a_long_history_loses_its_oldest_exchanges_and_keeps_the_system_prompt(run, talk):
    policy = Scripted(run, *["ok"] * 9, positions=128)
    _, err = talk(policy, "".join(f"Q{n}\n" for n in range(8)) + "x y " * 200 + "\nQ8\n", typed=True, system="SYS")
    assert "left out, to fit the context of 128" in err and "Shorten it" in err
    assert len(policy.asked) == 9 and all(text in policy.asked[-1] for text in ("SYS", "Q7", "Q8"))
    assert "Q0" not in policy.asked[-1]


def test_a_raw_model_continues_each_text(run, talk):
    policy = Scripted(run, " was good.", "ly.", template="raw")
    assert talk(policy, "The film\nHappi\n")[0] == "The film was good.\nHappily.\n"
    assert policy.asked == ["The film", "Happi"]


def test_a_template_without_a_system_turn_still_gets_the_text(run, talk):
    policy = Scripted(run, "ok")
    policy.tokenizer.chat_template = "{% for m in messages if m.role != 'system' %}[{{ m.content }}]{% endfor %}"
    talk(policy, "Hi\n", system="Be brief.")
    assert policy.asked == ["[Be brief.\n\nHi]"]


def test_refusals(run, say, tmp_path):
    unfinished = written(tmp_path / "b")
    unfinished.model.rename(tmp_path / "gone")
    assert "no model yet" in say(unfinished, "", status=2).err
    for flag in ("--temperature=-1", "--temperature=nan", "--top-p=0", "--max-new-tokens=0"):
        assert flag.partition("=")[0] in say(run, "", flag, status=2).err
    assert "Shorten it" in say(run, "x y " * 5000, status=2).err

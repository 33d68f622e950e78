import json
import random
import shutil

import pytest
import torch

from alignment import cli
from alignment.inputs import stored_inputs
from alignment.recipe.groups import Groups
from alignment.results import reevaluation
from alignment.results.held_out import hold_out
from alignment.results.policy import Policy
from alignment.results.reload import outputs
from tests.support import ROOT, STAGES, load_plainly, write_pairs

DEMO = (f"data.path={ROOT / 'recipes/data/demo.jsonl'}", "data.eval_fraction=0.2", "train.max_length=256")


def result_of(run):
    return json.loads(run.eval_file.read_text())


def relabelled(source, file, flips):
    rows = [json.loads(line) for line in source.read_text().splitlines()]
    rows = [{**row, "chosen": row["rejected"], "rejected": row["chosen"]} if flips() else row for row in rows]
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


@pytest.fixture
def held(tmp_path):
    return write_pairs(tmp_path / "held.jsonl", 24, seed=1)


@pytest.mark.sample(2)
@pytest.mark.parametrize("stage", STAGES)
def test_a_run_ends_with_a_verdict_and_a_report(lab, stage, capsys):
    replies = ("eval.samples=1", "eval.prompts=3", "eval.max_new_tokens=4")
    run = lab.train(stage, *DEMO, "method=full", "train.max_steps=8", *replies)
    result = result_of(run)
    assert result["loss"] < result["loss_before"] if stage == "sft" else result["accuracy"] > 0.8
    assert result["verdict"] == "better" and "Verdict: better." in capsys.readouterr().out
    assert (len(result["replies"]), len(result["all_replies"])) == ((0, 0) if stage == "reward" else (1, 3))
    assert all(
        "assistant" not in reply["prompt"] and reply["prompt"] in (ROOT / "recipes/data/demo.jsonl").read_text()
        for reply in result["all_replies"]
    )
    assert ("calibration" in result) == (stage == "reward")
    assert "better" in run.report_file.read_text()


def test_flipped_training_labels_are_worse(lab, held):
    flipped = relabelled(lab.data, lab.folder / "flipped.jsonl", lambda: True)
    words = [
        result_of(lab.train("dpo", f"data.path={data}", f"data.eval_path={held}"))["verdict"]
        for data in (lab.data, flipped)
    ]
    assert words == ["better", "worse"]


def test_too_few_rows_or_none_are_inconclusive(lab, capsys):
    few, none = (result_of(lab.train("dpo", f"data.eval_fraction={share}")) for share in (0.4, 0))
    assert few["accuracy"] == 1 and few["verdict"] == none["verdict"] == "inconclusive"
    assert "too few" in few["reason"] and "data.eval_fraction" in none["reason"]
    assert capsys.readouterr().out.count("A verdict takes 20 held-out prompts, and there are 4.") == 1


@pytest.mark.slow
def test_random_labels_are_seldom_better(lab):
    words = []
    for seed in range(20):
        generator = random.Random(seed)
        source = write_pairs(lab.folder / "source.jsonl", 100, seed)
        data = relabelled(source, lab.folder / f"random{seed}.jsonl", lambda: generator.random() < 0.5)  # noqa: B023
        result = result_of(lab.train("dpo", f"data.path={data}", "data.eval_fraction=0.4", f"train.seed={seed}"))
        assert result["rows"] == 40 and "too few" not in result["reason"]
        words.append(result["verdict"])
    print(words)
    assert words.count("better") <= 2


def test_a_model_that_fits_the_labels_and_loops_is_worse(lab):
    def write(name, chosen, numbers):
        rows = [{"prompt": f"{n}?", "chosen": chosen, "rejected": "No light"} for n in numbers]
        (lab.folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return lab.folder / name

    train, held = write("train.jsonl", "the " * 30, range(8)), write("held.jsonl", "the the the", range(50, 74))
    training = ("method=full", "train.lr=1e-2", "train.epochs=10", "loss.type=[sigmoid,sft]", "loss.weights=[1,9]")
    replies = ("eval.samples=1", "eval.prompts=12")
    result = result_of(lab.train("dpo", f"data.path={train}", f"data.eval_path={held}", *training, *replies))
    assert result["accuracy"] == 1 and result["repetition"] > 0.5 > result["repetition_before"]
    assert result["verdict"] == "worse" and "Replies loop" in result["reason"]


def test_samples_follow_the_model_and_not_the_batch_or_its_settings(lab):
    policy = Policy.trained(lab.train("sft", "method=full", "train.lr=1e-2", "train.epochs=4"))
    policy.model.generation_config.update(
        repetition_penalty=5.0, do_sample=True, top_k=1, suppress_tokens=[*range(400)]
    )
    prompts, seeds = [(0, 9, 8, 7, 6), (0, 5), (0, 5)], [(1,), (2,), (3,)]
    together = policy.sample(prompts, seeds, 6, 1.0)
    assert together == [policy.sample([prompt], [seed], 6, 1.0)[0] for prompt, seed in zip(prompts, seeds, strict=True)]
    assert together[1] != together[2]
    drawn = torch.tensor(
        [reply.ids[0] for reply in policy.sample([(0, 5)] * 1500, [(n,) for n in range(1500)], 1, 0.5)]
    )
    expected = (policy.model(torch.tensor([[0, 5]])).logits[0, -1] / 0.5).softmax(-1)
    assert (drawn.bincount(minlength=len(expected)) / 1500 - expected).abs().max() < 0.04


def test_kl_is_the_log_ratio_of_the_trained_models_own_replies(lab):
    shown = ("eval.samples=3", "eval.max_new_tokens=6", "eval.temperature=1")
    run = lab.train("dpo", "data.eval_fraction=0.3", "train.lr=1e-2", *shown)
    inputs = stored_inputs(run)
    prompts = [prompt.ids for prompt in hold_out(run.recipe(), inputs.chat, inputs.data).prompts]
    replies = Policy.trained(run).sample(prompts, [(42, n) for n in range(3)], 6, 1.0)
    assert [reply.text for reply in replies] == [reply["after"] for reply in result_of(run)["replies"]]

    def total(model):
        rows = [[*prompt, *reply.ids] for prompt, reply in zip(prompts, replies, strict=True)]
        return sum(sum(outputs(model, [row], False)[len(ids) - 1 :]) for ids, row in zip(prompts, rows, strict=True))

    expected = (total(load_plainly(run)) - total(Policy.starting(run).model)) / 3
    assert abs(expected) > 0.01 and result_of(run)["kl"] == pytest.approx(expected, abs=1e-3)


def test_eval_later_with_a_judge_and_on_other_data(lab, held, capsys):
    lab.model = shutil.copytree(lab.model, lab.folder / "start")
    run = lab.train("dpo", f"data.eval_path={held}", "method=full")
    first = result_of(run)

    def evaluated(*words):
        capsys.readouterr()
        status = cli.main(["eval", str(run.folder), "--json", *words])
        out, error = capsys.readouterr()
        return json.loads(out) if status == 0 else error

    assert evaluated() == first
    other = relabelled(write_pairs(lab.folder / "other.jsonl", 30, seed=2), lab.folder / "other.jsonl", lambda: True)
    other.write_text(other.read_text() + lab.data.read_text())
    result = evaluated(f"data.path={other}")
    assert isinstance(result, dict), result
    assert (result["verdict"], result["rows"]) == ("worse", 30) and "11 rows were left out" in result["notes"][0]
    assert result_of(run) == first and len(list(run.folder.glob("eval-*.json"))) == 1

    judge = lab.folder / "judge.py"
    judge.write_text("def size(completions):\n    return [len(text) for text in completions]\nbroken = lambda: 1 / 0\n")
    result = evaluated(f"eval.judge={judge}:size", "eval.max_new_tokens=8")
    wins = [
        (len(each["after"]) > len(each["before"])) + (len(each["after"]) == len(each["before"])) / 2
        for each in result["all_replies"]
    ]
    assert len(wins) == 24 and result["win_rate"] == pytest.approx(sum(wins) / 24) and result_of(run) == result

    assert "ZeroDivisionError" in evaluated(f"eval.judge={judge}:broken", "eval.max_new_tokens=2")
    assert "belongs to training" in evaluated("train.lr=1")
    assert "every prompt" in evaluated(f"data.path={lab.data}")
    (lab.model / "model.safetensors").write_bytes(b"other")
    assert "has changed" in evaluated()
    assert result_of(run) == result


def test_a_judge_out_of_memory_costs_only_its_own_figures(lab, held, monkeypatch):
    def fail(*args):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr("alignment.results.judged.Judge", fail)
    result = result_of(lab.train("dpo", f"data.eval_path={held}", "eval.judge=math:sin", "eval.max_new_tokens=2"))
    assert result["verdict"] == "better" and "OutOfMemoryError: no room" in result["judge_error"]


def test_eval_takes_every_shipped_data_set_and_the_greedy_reply_is_still_there(lab):
    run = lab.train("sft", "eval.enabled=false")
    for name in Groups().choices("data"):
        recipe, other = reevaluation._asked(run, {"data": name}, Groups())
        assert other and (recipe.data.path or recipe.data.mix)
    policy = Policy.trained(run)
    ids = policy.chat.tokenizer.apply_chat_template(
        [{"role": "user", "content": "How many"}], add_generation_prompt=True
    )
    assert policy.reply(ids["input_ids"]) == policy.sample([ids["input_ids"]], [(0,)], 64, 1e-6)[0].text
    assert policy.question(ids["input_ids"]) == "How many"


def test_a_wrong_judge_is_refused_before_training_and_a_failing_one_loses_nothing(lab, held, capsys):
    assert cli.main(["dpo", *lab.overrides(f"eval.judge={lab.model}", name="refused")]) == 2
    assert "gives no score" in capsys.readouterr().err and not (lab.folder / "refused").exists()
    (lab.folder / "judge.py").write_text("def broken():\n    return None\n")
    run = lab.train(
        "dpo", f"data.eval_path={held}", f"eval.judge={lab.folder}/judge.py:broken", "eval.max_new_tokens=2"
    )
    assert run.record()["status"] == "finished" and "one finite number" in result_of(run)["judge_error"]

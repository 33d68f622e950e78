import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import alignment
from alignment import cli
from tests.support import ROOT, distance, weights_of


def test_importing_is_lazy_and_planning_needs_no_torch():
    code = """
import sys, huggingface_hub.constants as settings
settings.HF_HUB_DISABLE_TELEMETRY = False
import alignment
assert settings.HF_HUB_DISABLE_TELEMETRY
assert {name for name in sys.modules if name.startswith("alignment")} == {"alignment", "alignment.moves"}
from alignment import *
rows = [{"prompt": f"Question {n}?", "chosen": "Yes.", "rejected": "No."} for n in range(400)]
made = plan("dpo", "model=zephyr", "hw=a100_40g", "train.global_batch=10", data=rows)
assert isinstance(made, Plan) and made.fits and (made.lengths, made.steps) == ("estimated", 38), repr(made)
assert not {"torch", "transformers", "datasets", "pandas"} & set(sys.modules)
assert set(alignment.__all__) < set(dir(alignment)) and not hasattr(alignment, "trian")
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


def test_a_plan_is_the_command_s(capsys):
    plan = alignment.plan("dpo", "hw=a100_40g", model="zephyr", data="hh")
    assert (plan.recipe.model.name, plan.recipe.data.path) == ("zephyr", "Anthropic/hh-rlhf")
    for flags, expected in (([], repr(plan)), (["--json"], json.dumps(plan.to_dict()))):
        assert cli.main(["plan", "dpo", "model=zephyr", "data=hh", "hw=a100_40g", *flags]) == 0
        assert capsys.readouterr().out == f"{expected}\n"
    assert alignment.Plan.from_dict(plan.to_dict()).to_dict() == plan.to_dict()


def test_what_does_not_fit_is_returned_by_plan_and_raised_by_train(tmp_path):
    asked = ("dpo", "model=tulu3_70b", "method=full", "hw=cpu")
    plan = alignment.plan(*asked)
    assert not plan.fits and "does not fit" in repr(plan)
    with pytest.raises(alignment.UserError) as raised:
        alignment.train(*asked, output_dir=tmp_path / "run")
    assert str(raised.value) == plan.refusal and not (tmp_path / "run").exists()


def test_recipes_and_config_folders(tmp_path):
    (tmp_path / "hw").mkdir()
    (tmp_path / "hw/mine.yaml").write_text("memory_gib: 50\ncompute_capability: 8.0\n")
    (file := tmp_path / "recipe.yaml").write_text("model: zephyr\ntrain: {lr: 3.0e-6}\n")
    for folders in (tmp_path, str(tmp_path), [tmp_path]):
        plan = alignment.plan("dpo", "hw=mine", recipe=file, config_dirs=folders)
        assert (plan.capacity_gib, plan.recipe.train.lr) == (50, 3e-6)
    assert alignment.plan("dpo", recipe=plan.recipe).experiment_id == plan.experiment_id
    plan.recipe.loss.beta = 0.3
    assert alignment.plan("dpo", recipe=plan.recipe).recipe == plan.recipe


@pytest.mark.parametrize("name", ["a=b,c (1).jsonl", "[old] pairs.jsonl", "it's.jsonl", "'q'.jsonl", "null", "pairs"])
def test_a_path_is_taken_as_it_is(name, tmp_path, monkeypatch, pairs):
    monkeypatch.chdir(tmp_path)
    Path(name).write_bytes(pairs.read_bytes())
    for given in (name, Path(name)):
        recipe = alignment.plan("dpo", "hw=cpu", data=given, output_dir=given).recipe
        assert Path(recipe.data.path) == Path(recipe.output_dir) == Path(name)


@pytest.mark.parametrize(
    ("overrides", "arguments", "message"),
    [
        (["data.path=a.jsonl"], {"data": [{"text": "a"}]}, "data= and the override data.path were both given"),
        (["+data={path:a}"], {"data": "b.jsonl"}, "data= and the override data.path"),
        (["output_dir=a"], {"output_dir": "b"}, "output_dir= and the override output_dir"),
        (["model=demo"], {"model": "zephyr"}, "model= and the override model"),
        ([{"train.lr": 1e-6}], {}, "An override is a string such as 'train.lr=1e-6', not a dict"),
        (["train.lrr=1"], {}, "train.lr"),
        ([], {"model": object()}, "model= takes a name or a path"),
        ([], {"callbacks": [print]}, "must be a transformers.TrainerCallback"),
    ],
)
def test_wrong_arguments_raise(overrides, arguments, message):
    with pytest.raises(alignment.UserError, match=message):
        alignment.train("dpo", *overrides, **arguments)


def test_from_training_to_export(train, rows, lab, tmp_path, capsys):
    first = train("sft", "eval.enabled=false")
    assert (first.status, first.verdict, len(first.metrics())) == ("finished", None, 3)
    assert repr(first) == f"<Run {first.folder}: sft, lora, finished, verdict none>"
    assert f"{first}" == os.fspath(first) and pickle.loads(pickle.dumps(first)).folder == first.folder

    second = train("dpo", "data.eval_rows=3", model=first, output_dir=tmp_path / "second")
    assert [link["stage"] for link in second.record()["chain"]] == ["sft", "dpo"] and second.verdict == "inconclusive"
    written = second.model.stat().st_mtime_ns
    assert train("dpo", "data.eval_rows=3", model=first, output_dir=second).folder == second.folder
    assert alignment.train("dpo", recipe=second).folder == second.folder
    assert second.model.stat().st_mtime_ns == written

    others = [{**row, "prompt": f"Again, {row['prompt']}"} for row in rows[:5]]
    result = alignment.evaluate(first, data=others)
    assert result["rows"] == 5 and json.loads(result.file.read_text()) == result and "Verdict:" in repr(result)
    assert result.file.stat().st_mode & 0o077 == 0
    assert alignment.evaluate(str(second))["rows"] == 3

    table = alignment.compare(first, second)
    assert "stage" in table["differing"] and table == alignment.compare([first, str(second)])
    capsys.readouterr()
    assert cli.main(["compare", str(first), str(second)]) == 0 and capsys.readouterr().out == f"{table!r}\n"
    with pytest.raises(alignment.UserError, match="Choose from: fp32, bf16, fp16"):
        alignment.export(second, tmp_path / "out", dtype="float16")


def test_the_command_and_the_call_train_alike(train, lab):
    assert distance(weights_of(train("dpo")), weights_of(lab.train("dpo"))) == 0


def test_what_is_no_run_raises(tmp_path):
    run = alignment.Run(tmp_path)
    assert repr(run) == f"<Run {tmp_path}>"
    for call in (
        alignment.evaluate,
        alignment.compare,
        lambda run: run.verdict,
        lambda run: alignment.export(run, "x"),
    ):
        with pytest.raises(alignment.UserError, match="is not a run"):
            call(run)


def test_each_rehearsal_is_a_run_of_its_own(train, monkeypatch):
    monkeypatch.setattr("alignment.running.jobs.time.strftime", lambda *_: "now")
    first, second = (train("sft", "smoke=true", "eval.enabled=false") for _ in range(2))
    assert second.folder.name == f"{first.folder.name}-2" and second.status == "finished"

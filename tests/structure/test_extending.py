"""The examples of docs/extending.md, as they stand."""

import dataclasses
import json
import os
import re
import subprocess
import sys

import pytest
from transformers import TrainerCallback

import alignment
from alignment import cli
from alignment.errors import UserError
from alignment.recipe.compose import Request
from alignment.running import handover, jobs
from alignment.runs import Run
from alignment.specs import METHODS, STAGES, Method, Stage, register, registry
from tests.support import ROOT, distance, weights_of, write_pairs

PAGE = (ROOT / "docs/extending.md").read_text()
EXAMPLES = dict(re.findall(r"```(?:python|yaml)\n# (\S+)\n(.*?)```", PAGE, re.DOTALL))


@pytest.fixture(autouse=True)
def examples(tmp_path, monkeypatch):
    """Writes them into the working directory. What a test registers ends with it."""
    for each in (STAGES, METHODS):
        monkeypatch.setattr(each, "specs", dict(each))
    for name, text in EXAMPLES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


def in_a_cell(name):
    """As a notebook runs it, with no file that another process could import."""
    exec(EXAMPLES[name], {"__name__": "__main__"})


def stopping_at(step):
    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == step:
                Run(args.output_dir).stop_file.touch()

    return handover.giving([Stop()])


def test_a_stage_from_outside_is_planned_trained_on_two_ranks_resumed_and_evaluated(lab, capsys):
    assert len(EXAMPLES["slic.py"].splitlines()) < 60
    in_a_cell("slic.py")
    plans = {}
    for stage in ("slic", "dpo", "sft"):
        words = ["model=zephyr", "hw=a100_80g", "method=lora", "lora.r=8", "train.max_length=1024", "hw.micro_batch=2"]
        assert cli.main(["plan", stage, *words, "--json"]) == 0
        plans[stage] = json.loads(capsys.readouterr().out)
    held = {stage: plan["memory_gib"]["activations"] for stage, plan in plans.items()}
    assert held["slic"] == held["dpo"] > held["sft"]
    assert plans["slic"]["step_seconds"] < plans["dpo"]["step_seconds"]  # It has no reference to score.

    lab.data = write_pairs(lab.folder / "pairs.jsonl", 80)
    settings = ("data.eval_fraction=0.5", "train.max_steps=8", "train.lr=1e-2", "train.adam_epsilon=1e-3")
    with stopping_at(3):
        run = lab.train("slic", *settings, "hw.devices=2", name="run", status=jobs.STOPPED)
    assert json.loads(run.plan_file.read_text())["sharding"] == "ddp" and len(run.metrics()) < 8
    lab.train("slic", *settings, name="run")
    assert run.record()["resumes_from"] and distance(weights_of(run), weights_of(lab.train("slic", *settings))) < 1e-4

    capsys.readouterr()
    assert cli.main(["eval", str(run.folder), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["margin"] > result["margin_before"] and result["accuracy"] >= result["accuracy_before"]
    assert STAGES["slic"].measured in result["measured"] and "SLIC" in run.report_file.read_text()


def test_a_loss_with_a_reference_and_metrics(lab):
    in_a_cell("dpop.py")
    first, *_, last = lab.train("dpop").metrics()
    assert first["loss"] == pytest.approx(0.6931, abs=1e-3) and last["loss"] != first["loss"] and "penalty" in last


def test_a_method_trains_and_resumes(lab):
    in_a_cell("lora_plus.py")
    ours, plain = (
        weights_of(lab.train("sft", f"method={each}", "train.max_steps=1")) for each in ("lora_plus", "lora")
    )
    second = [name for name in ours if "lora_B" in name]
    assert distance({name: ours[name] for name in second}, {name: 16 * plain[name] for name in second}) < 1e-5
    with stopping_at(1):
        lab.train("dpo", "method=lora_plus", name="run", status=jobs.STOPPED)
    resumed, whole = (lab.train("dpo", "method=lora_plus", name=name) for name in ("run", "whole"))
    assert distance(weights_of(resumed), weights_of(whole)) == 0
    with pytest.raises(UserError, match="has not been tried"):
        lab.train("dpo", "method=lora_plus", "hw.devices=2", "hw.sharding=fsdp")


def test_a_model_and_a_data_shape(lab, tmp_path, capsys):
    rows = [{"ticket": {"text": f"Why {n}?"}, "draft": "No.", "rewrite": "Yes.", "sent": "replaced"} for n in range(3)]
    (tmp_path / "reviews.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    words = ["model=house", f"model.path={lab.model}", "method=lora", "data=reviews", "data.eval_fraction=0"]
    recipe = Request("dpo", words, (".",)).compose()
    assert (recipe.loss.beta, recipe.lora.r, recipe.model.template) == (0.05, 64, "chatml")
    from alignment.inputs import gather_inputs

    inputs = gather_inputs(recipe)
    assert [inputs.chat.tokenizer.decode(ids)[:4] for ids in inputs.data.train["chosen_ids"]] == ["Yes."] * 3


def command(*words, **variables):
    environment = os.environ | variables
    return subprocess.run([sys.executable, "-m", "alignment", *words], env=environment, capture_output=True, text=True)


LIGHT = (
    "from alignment.specs import Stage, register\n"
    "register(Stage(name='toy', summary='', rows='pairs', trainer='no:Class', losses=('own',), measured='', "
    "defaults={'train.lr': 1e-6}))"
)


def test_plugins_load_from_the_environment_and_from_entry_points(tmp_path):
    (tmp_path / "toy.py").write_text(LIGHT)
    assert "type: own" in command("show", "toy", "hw=cpu", ALIGNMENT_PLUGINS="toy.py").stdout
    assert "ALIGNMENT_PLUGINS" in command("show", "toy", "hw=cpu").stderr
    done = command("list", ALIGNMENT_PLUGINS="gone.py")
    assert done.returncode == 2 and done.stderr.startswith("error: Cannot load the plugin gone.py: FileNotFoundError")
    (record := tmp_path / "toy-1.dist-info").mkdir()
    (record / "METADATA").write_text("Name: toy\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[alignment.plugins]\ntoy = toy\n")
    assert " toy\n" in command("list").stdout


@pytest.mark.slow
def test_a_plugin_file_reaches_several_ranks_from_the_command(lab):
    plugins = {"ALIGNMENT_PLUGINS": "slic.py,lora_plus.py"}
    done = command("slic", *lab.overrides("hw.devices=2", "method=lora_plus", name="run"), **plugins)
    assert done.returncode == 0, done.stderr
    assert "ALIGNMENT_PLUGINS" in command("eval", "run").stderr
    assert command("export", "run", "exported", **plugins).returncode == 0


@pytest.mark.parametrize(
    "change", [{"rows": "triples"}, {"head": "value"}, {"losses": "hinge"}, {"head": "score"}, {"rows": "prompts"}]
)
def test_an_unknown_or_impossible_kind_raises(change):
    with pytest.raises(ValueError):
        dataclasses.replace(STAGES["dpo"], name="mine", **change)


@pytest.mark.parametrize(
    ("shipped", "key"), [("qlora", "quant.double=true"), ("int8", "lora.r=2"), ("freeze", "freeze.layers=1")]
)
def test_a_method_brings_all_that_its_fields_imply(shipped, key):
    spec = METHODS[shipped]
    register(
        Method(name="mine", trains="adapter", bits=spec.bits) if spec.bits else dataclasses.replace(spec, name="mine")
    )
    ours, theirs, other = (
        alignment.plan("dpo", "model=zephyr", "hw=a100_40g", "hw.devices=2", *more).to_dict()
        for more in (["method=mine"], [f"method={shipped}"], ["method=mine", key])
    )
    assert {name for name in ours if ours[name] != theirs[name]} == {"method", "experiment_id"}
    assert other["experiment_id"] != ours["experiment_id"]


def test_a_method_s_defaults_beat_the_model_s():
    register(Method(name="mine", trains="adapter", defaults={"lora.r": 4, "adapter": {"train.lr": 7e-4}}))
    recipe = Request("dpo", ["model=zephyr", "method=mine"]).compose()
    assert (recipe.lora.r, recipe.train.lr) == (4, 7e-4)


def test_a_stage_that_changes_its_rows_does_not_get_the_old_ones(lab):
    from alignment.inputs import gather_inputs

    columns = []
    for shipped in ("dpo", "kto"):
        register(dataclasses.replace(STAGES[shipped], name="mine"))
        columns.append(gather_inputs(lab.request("mine").compose()).data.train.column_names[1])
    assert columns == ["chosen_ids", "completion_ids"]


@pytest.mark.parametrize("shipped", ["dpo", "kto"])
def test_a_spec_cannot_deny_its_trainer_a_reference(shipped, lab):
    register(dataclasses.replace(STAGES[shipped], name="mine", reference=False))
    with pytest.raises(UserError, match="reference=True"):
        lab.built("mine")


def test_names_are_checked(capsys):
    for fields in ({"trains": "all", "bits": 4}, {"trains": "chosen"}, {"trains": "all", "section": "train"}):
        with pytest.raises(ValueError):
            Method(name="mine", **fields)
    for name in ("dpo", "My Stage", "all"):
        with pytest.raises(UserError, match="name|word"):
            register(dataclasses.replace(STAGES["kto"], name=name))
    with pytest.raises(UserError, match="no stage=dop. Did you mean 'dpo'"):
        STAGES["dop"]
    own = [
        register(Stage(name="plan", summary=text, rows="pairs", trainer="", losses=("a",), measured=""))
        for text in "ab"
    ]
    assert registry.registered() == own[1:]
    assert cli.main(["list"]) == 2 and "which is a command" in capsys.readouterr().err

"""What a user types stays text, keys stay out of files, and advice can be followed."""

import json
import os
import subprocess
import sys
import tomllib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from alignment import cli
from alignment.errors import suggest
from alignment.planning.settings import INSTALL_DEEPSPEED
from alignment.recipe.schema import Recipe
from alignment.recipe.typed import from_yaml, to_yaml
from alignment.runs import Run
from tests.support import ROOT


def made(folder, *words, **variables):
    """`make`, with this interpreter as the installed command."""
    (folder / "bin").mkdir(exist_ok=True)
    (command := folder / "bin" / "alignment").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m alignment "$@"\n')
    command.chmod(0o755)
    asked = ["make", "--no-print-directory", "-f", str(ROOT / "Makefile"), "-o", f"{folder}/.installed"]
    asked += [f"VENV={folder}", *words]
    variables = os.environ | {"PYTHONPATH": str(ROOT)} | variables
    return subprocess.run(asked, cwd=folder, env=variables, capture_output=True, text=True, check=False)


def test_dollar_braces_given_through_make_stay_text(tmp_path):
    more = """ARGS="data.system='Fill in ${x} as ${model}; $(touch a) `touch b`'" output_dir=$PLACE/b${loss.beta}"""
    done = made(tmp_path, "show", "MODEL=zephyr", "HW=cpu", "DATA=my ${x}.csv", more, PLACE="here")
    recipe = from_yaml(done.stdout)
    assert (recipe.data.path, recipe.output_dir) == ("my ${x}.csv", f"here/b{recipe.loss.beta}"), done.stderr
    assert recipe.data.system == "Fill in ${x} as ${model}; $(touch a) `touch b`"
    assert [each.name for each in tmp_path.iterdir()] == ["bin"]


@pytest.mark.parametrize("stage", ["dpo; touch x", "$(shell touch x)", "dpo'; touch x; '"])
def test_a_stage_given_through_make_stays_text(tmp_path, stage):
    assert made(tmp_path, "plan", f"STAGE={stage}").returncode and not (tmp_path / "x").exists()


@settings(max_examples=25)
@given(st.lists(st.sampled_from(["${", "}", "\\", "x", "loss.beta", "oc.env:HOME", " ", "$"]), max_size=8).map("".join))
def test_any_text_survives_the_stored_recipe(text):
    recipe = Recipe()
    recipe.data.system, recipe.lora.targets = text, [text]
    assert from_yaml(to_yaml(recipe)) == recipe


@pytest.mark.parametrize(
    ("command", "said", "unsaid"),
    [
        ("show dpo model=zephyr output_dir=${loss.bta}", "write \\${", "Traceback"),
        ("show dpo model=\x1b[2Jzephyr", "\\x1b[2J", "\x1b"),
        ("show dpo --args=data.system='open", "Close each quote", "Traceback"),
        ("cpo", "`alignment simpo loss.type=cpo`", "Did you mean"),
        ("xpo", "a real method", "Did you mean"),
        ("ipo", "`alignment dpo loss.type=ipo`", "Did you mean"),
        ("show dpo model=zephyr loss.type=simpo", "`alignment simpo loss.type=simpo`", "Did you mean"),
        ("show dpo model=zephyr method=dora", "lora.use_dora=true", "Did you mean"),
        ("show dpo model=zephyr method=pissa", "a real method", "Did you mean"),
        ("show dpo model=zephyr hw=rtx3070", "hw.memory_gib=", "Did you mean"),
        ("show dpo model=llama3_7b", "Choose from", "Did you mean"),
        ("show dpo model=llama3_8b", "Choose from", "Did you mean"),
        ("show dpo model=Qwen3.5-9B", "Did you mean 'qwen3_5_9b'", "Choose from"),
    ],
)
def test_messages(capsys, command, said, unsaid):
    assert cli.main(command.split()) == 2
    message = capsys.readouterr().err
    assert said in message and unsaid not in message


@pytest.mark.parametrize(("typed", "meant"), [("rxt3090", "rtx3090"), ("a100", "a100_40g"), ("zephir", "zephyr")])
def test_a_slip_is_still_put_right(typed, meant):
    assert suggest(typed, ["rtx3090", "rtx3060", "a100_40g", "zephyr"]) == f"Did you mean '{meant}'?"


def test_the_advice_for_deepspeed_installs_the_projects_own_extra():
    extra = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["deepspeed"]
    assert INSTALL_DEEPSPEED.split() == ["pip", "install", *extra]


def test_the_cpu_kernel_that_bitsandbytes_wants_is_not_asked_of_the_hub(monkeypatch):
    import inspect

    import huggingface_hub
    import kernels
    from bitsandbytes.backends.cpu import ops

    name, asked = "kernels-community/quantization-bitsandbytes", []
    assert name in inspect.getsource(ops)
    for method in ("list_repo_refs", "repo_info", "get_organization_overview", "snapshot_download"):
        monkeypatch.setattr(huggingface_hub.HfApi, method, lambda *args, **kwargs: asked.append(args))
    with pytest.raises(OSError, match=os.devnull):
        kernels.get_kernel(name, version=1)
    assert not asked


def test_a_rehearsal_says_what_it_was(tmp_path, capsys):
    small = ("train.global_batch=4", "eval.prompts=3", "eval.max_new_tokens=4")
    assert cli.main(["dpo", "model=zephyr", "hw=cpu", "smoke=true", *small, f"output_dir={tmp_path}/run"]) == 0
    printed = capsys.readouterr().out
    assert "rehearsal on random weights" in printed and "Prompt:" not in printed and "eval_rows" not in printed
    assert json.loads(Run(tmp_path / "run").eval_file.read_text())["verdict"] == "inconclusive"


def test_a_config_with_text_for_a_number(tmp_path, tiny, capsys):
    config = json.loads((tiny() / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"hidden_size": "64"}))
    assert cli.main(["plan", "sft", "hw=cpu", f"model.path={tmp_path}"]) == 2
    assert "'hidden_size' expected int, got str (value: '64')" in capsys.readouterr().err

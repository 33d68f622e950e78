"""What each release offered still imports from where it did, takes its arguments, and names the same experiments."""

import importlib
import json
import pkgutil
import subprocess
import sys
from inspect import Parameter

import cloudpickle
import pytest

from alignment import moves
from alignment.recipe.compose import Request
from alignment.recipe.identity import experiment_id
from alignment.recipe.typed import all_keys
from scripts.record_release import parameters
from tests.support import ROOT

RELEASES = {file.stem: json.loads(file.read_text()) for file in (ROOT / "tests/releases").glob("*.json")}
REST = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def still_takes(was, now):
    """Whether every call that the old parameters allowed means the same under the new."""

    def parsed(texts):
        return [(text.split(":")[0], int(text.split(":")[1][0]), text.endswith("=")) for text in texts]

    was, now = parsed(was), parsed(now)
    in_order = [[name for name, kind, _ in side if kind < Parameter.VAR_POSITIONAL] for side in (was, now)]
    optional = {name: default for name, kind, default in now if kind not in REST}
    required = {name for name, _, default in was if not default}
    return (
        in_order[1][: len(in_order[0])] == in_order[0]
        and all(kind in [each[1] for each in now] if kind in REST else name in optional for name, kind, _ in was)
        and all(default or name in required for name, default in optional.items())
    )


@pytest.mark.parametrize(
    ("new", "kept"),
    [
        (lambda a, b=1, c=2, *, d=0, **more: 0, True),
        (lambda a=0, b=1, d=0, **more: 0, True),
        (lambda b, a=1, *, d=0, **more: 0, False),
        (lambda a, b, *, d=0, **more: 0, False),
        (lambda a, *, b=1, d=0, **more: 0, False),
        (lambda a, b=1, *, d=0, e, **more: 0, False),
        (lambda a, b=1, *, d=0: 0, False),
    ],
)
def test_the_check_knows_a_break(new, kept):
    assert still_takes(parameters(lambda a, b=1, *, d=0, **more: 0), parameters(new)) == kept


@pytest.mark.parametrize("release", RELEASES)
def test_names_import_and_take_their_arguments(release):
    broken = {}
    for name, was in RELEASES[release]["names"].items():
        try:
            found = pkgutil.resolve_name(name)
        except (ImportError, AttributeError) as error:
            broken[name] = error
            continue
        if was is not None and not still_takes(was, now := parameters(found)):
            broken[name] = (was, now)
    assert not broken


@pytest.mark.parametrize("release", RELEASES)
def test_keys_and_experiment_ids_are_unchanged(release):
    assert set(RELEASES[release]["keys"]) <= set(all_keys())
    ids = RELEASES[release]["experiment_ids"]
    requests = {command: Request(command.split()[0], [*command.split()[1:], "hw=cpu"]) for command in ids}
    assert {command: experiment_id(request.unchecked()) for command, request in requests.items()} == ids


@pytest.mark.parametrize(("old", "new"), moves.MODULES.items())
def test_an_old_path_is_the_same_module(old, new):
    assert importlib.import_module(old) is importlib.import_module(new)
    assert importlib.import_module(new).__spec__.name == new
    assert not (ROOT / f"{old.replace('.', '/')}.py").exists()


def test_released_tables_keep_their_values():
    from alignment.planning.planner import AUTO_METHODS
    from alignment.recipe.schema import ADAPTER_METHODS, METHODS, ONLINE_STAGES, STAGES
    from alignment.recipe.trl_names import LOSS_TYPES
    from alignment.training.build import METHOD_STEPS, TRAINERS

    assert (AUTO_METHODS, ADAPTER_METHODS) == (("full", "lora", "qlora"), ("lora", "qlora", "int8"))
    assert (STAGES[:4], METHODS[0]) == (("sft", "reward", "dpo", "kto"), "full")
    assert ONLINE_STAGES[:2] == ("rloo", "grpo") and LOSS_TYPES["sft"] == ["nll", "dft"]
    assert TRAINERS["dpo"].__name__ == "Dpo" and list(METHOD_STEPS) == ["freeze", "galore", "mezo"]
    with pytest.raises(TypeError):
        TRAINERS["dpo"] = object
    exec("from alignment.recipe.schema import *", everything := {})
    assert {"Recipe", "ONLINE_STAGES"} <= everything.keys()
    assert cloudpickle.loads(cloudpickle.dumps(schema := sys.modules["alignment.recipe.schema"])) is schema
    assert moves.moved("alignment.planning", "step").Step and moves.moved("alignment", "jobs").train
    with pytest.raises(ImportError):
        from alignment.recipe.schema import NOTHING  # noqa: F401


def test_the_worker_still_starts_by_its_old_name(lab):
    run = lab.opened("sft", "train.max_steps=1")
    subprocess.run([sys.executable, "-m", "alignment.worker", run.folder], check=True, cwd=ROOT)
    assert run.model.is_dir()

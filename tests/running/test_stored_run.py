"""A run that format 1 wrote must open in every later release. Never regenerate tests/stored_runs/format-1."""

import json
import shutil

import pytest

from alignment import cli
from alignment.recipe.origin import resolve_origin
from alignment.runs import Run
from tests.support import ROOT, load_plainly


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A copy, told where its base model now lies."""
    folder = shutil.copytree(ROOT / "tests/stored_runs/format-1", tmp_path / "stored")
    for file in folder.rglob("*.json"):
        if "@BASE@" in (text := file.read_text()):
            file.write_text(text.replace("@BASE@", str(folder / "base")))
    monkeypatch.chdir(folder)
    return folder


def test_the_interrupted_run_resumes_as_the_finished_one_went(stored, capsys):
    assert cli.main(["dpo", "--recipe", "interrupted/recipe.yaml"]) == 0
    assert "Resuming from step 2" in capsys.readouterr().out
    ours, theirs = ([line["loss"] for line in Run(name).metrics()] for name in ("interrupted", "finished"))
    assert len(ours) == 4 and ours == pytest.approx(theirs, rel=1e-4)


def test_the_finished_run_loads_and_is_a_starting_point(stored):
    run = Run("finished")
    assert (run.record()["format"], run.record()["status"]) == (1, "finished")
    assert load_plainly(run).peft_config["default"].r == 2
    assert [link["stage"] for link in resolve_origin("finished").chain] == ["dpo"]


def test_a_later_format_is_refused(stored, capsys):
    run = Run("finished")
    run.record_file.write_text(json.dumps(run.record() | {"format": 99}))
    assert cli.main(["export", "finished", "out"]) == 2
    assert "later release" in capsys.readouterr().err

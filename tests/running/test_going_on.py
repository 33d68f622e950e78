"""A run goes on after it, or what it began with, has moved. Other content is still refused."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch

from alignment import cli
from alignment.errors import UserError
from alignment.recipe.compose import Request
from alignment.running import jobs, worker
from alignment.runs import Run
from tests.running.test_resume import At
from tests.support import ROOT, weights_of, write_pairs

SHORT = ("train.max_steps=2", "eval.enabled=false")


@pytest.fixture
def here(lab, tmp_path, monkeypatch):
    """A lab that names its data by a relative path."""
    monkeypatch.chdir(tmp_path)
    lab.data = write_pairs(Path("x.jsonl"), 11)
    return lab


@pytest.fixture
def stopped(monkeypatch):
    def train(request):
        work = worker.work
        with monkeypatch.context() as patch:
            patch.setattr(worker, "work", lambda run: work(run, (At(1, run.stop_file.touch),)))
            assert jobs.train(request) == jobs.STOPPED
        return jobs.decide(request)[0]

    return train


def resumes(capsys, *arguments):
    capsys.readouterr()
    assert cli.main(list(arguments)) == 0
    return "Resuming from step" in capsys.readouterr().out


def test_the_recipe_of_a_moved_or_copied_run_resumes_that_run(here, stopped, capsys):
    run = stopped(here.request("dpo", *SHORT, "train.max_steps=3", name="run"))
    shutil.copytree(run.folder, "copy")
    assert resumes(capsys, "dpo", "--recipe", "copy/recipe.yaml")
    assert Run("copy").model.is_dir() and not run.model.exists()
    run.folder.rename("moved")
    assert resumes(capsys, "dpo", "--recipe", "moved/recipe.yaml")
    assert Run("moved").model.is_dir() and not run.folder.exists()


def test_a_run_resumes_whatever_its_data_is_called_now(here, stopped, capsys):
    settings = (*SHORT, "train.max_steps=3")
    unbroken, run = here.train("dpo", *settings), stopped(here.request("dpo", *settings, name="run"))

    def command(name, path):
        if not Path(name).exists():
            shutil.copytree(run.folder, name)
        return ["dpo", *here.overrides(*settings, f"data.path={path}", name=name)]

    assert resumes(capsys, *command("dotted", "./x.jsonl"))
    here.data.rename("y.jsonl")
    assert resumes(capsys, *command("renamed", "y.jsonl"))
    assert resumes(capsys, *command("deleted", "x.jsonl"))
    for name in ("dotted", "renamed", "deleted"):
        assert all(torch.equal(value, weights_of(unbroken)[key]) for key, value in weights_of(Run(name)).items())
        assert Run(name).record()["experiment_id"] == unbroken.record()["experiment_id"]
    for name in ("x.jsonl", "z.jsonl"):
        write_pairs(Path(name), 11, seed=1)
        assert cli.main(command("other", name)) == 2
        assert "The data has changed" in capsys.readouterr().err
    assert cli.main(command("other", "absent.jsonl")) == 2


def test_a_run_in_its_default_folder_is_found_under_any_name_of_its_data(here, stopped):
    def folder(*more, recipe_file=None):
        return jobs.decide(Request("sft", [*more], recipe_file=recipe_file))[0].folder

    typed = here.overrides(*SHORT, "train.max_steps=3", "method=auto", "output_dir=null")
    run = stopped(Request("sft", typed))
    shutil.copy(here.data, "same.jsonl")
    write_pairs(Path("other.jsonl"), 11, seed=1)
    assert folder(*typed, "data.path=./x.jsonl") == folder(*typed, "data.path=same.jsonl") == run.folder
    assert run.folder not in (folder(*typed, "data.path=other.jsonl"), folder(*typed, "train.seed=1"))
    assert folder(recipe_file=str(run.recipe_file)) == run.folder
    assert folder("train.seed=1", recipe_file=str(run.recipe_file)) != run.folder


def test_a_folder_of_data_may_be_renamed_and_its_held_out_file_deleted(here, stopped, monkeypatch, capsys):
    Path("rows").mkdir()
    Path("rows/notes.md").write_text("Not data.")
    for seed, name in enumerate(("rows/a.jsonl", "rows/b.jsonl", "held.jsonl")):
        write_pairs(Path(name), 4, seed)
    settings = (*SHORT, "train.max_steps=3", "data.eval_path=held.jsonl")
    stopped(here.request("dpo", *settings, "data.path=rows", name="run"))
    Path("rows").rename("renamed")
    Path("held.jsonl").unlink()
    monkeypatch.setattr("alignment.inputs.prepare", lambda *args: pytest.fail("The folder was prepared again."))
    assert resumes(capsys, "dpo", *here.overrides(*settings, "data.path=renamed", name="run"))


def test_an_edited_template_file_is_refused(here, stopped):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    template += "{% if add_generation_prompt %}assistant:{% endif %}"
    Path("own.jinja").write_text(template)
    stopped(request := here.request("sft", *SHORT, "train.max_steps=3", "model.template=own.jinja"))
    Path("own.jinja").write_text("Hi. " + template)
    with pytest.raises(UserError, match="has changed"):
        jobs.train(request)


def test_a_child_resumes_after_moving_with_its_parent(here, stopped, capsys):
    parent = here.train("sft", "method=full", *SHORT, name="old/parent")
    settings = (*SHORT, "train.max_steps=3")
    stopped(here.request("dpo", *settings, f"model.path={parent.folder}", name="old/child"))
    shutil.copytree(Path("old").rename("new"), "typed")
    assert resumes(capsys, "dpo", "--recipe", "new/child/recipe.yaml")
    assert cli.main(["dpo", *here.overrides(*settings, name="typed/child")]) == 2
    assert "has other weights" in capsys.readouterr().err
    assert resumes(capsys, "dpo", *here.overrides(*settings, "model.path=typed/parent", name="typed/child"))
    for name in ("new", "typed"):
        config = json.loads(Path(name, "child/model/adapter_config.json").read_text())
        assert config["base_model_name_or_path"] == str(Path(name, "parent/model").resolve())


@pytest.mark.parametrize(
    ("first", "longer", "steps"),
    [
        ("train.epochs=1", ["train.epochs=2", "data.system='It\\'s fine, $USER'", "lora.targets=[q_proj]"], 3),
        pytest.param("train.max_steps=1", ["train.max_steps=3"], 2, marks=pytest.mark.slow),
        pytest.param("train.max_steps=3", ["train.epochs=2"], 3, marks=pytest.mark.slow),
    ],
)
def test_the_command_for_training_a_finished_run_longer_works(here, capsys, first, longer, steps):
    run = here.train("dpo", first, "eval.enabled=false", name="my run")
    assert cli.main(["dpo", *here.overrides(*longer, "eval.enabled=false", name="my run")]) == 2
    program, *arguments = shlex.split(capsys.readouterr().err.splitlines()[-1])
    assert program == "alignment" and cli.main(arguments) == 0
    more = Run("my run-2")
    assert (more.origin().adapter, len(more.metrics())) == (str(run.model), steps)
    assert more.recipe().data == here.request("dpo", *longer).compose().data


@pytest.fixture
def released(tmp_path, monkeypatch):
    """An unfinished run that release 0.1.0 began. It read the column `thumbs_down` the wrong way round."""
    folder = shutil.copytree(ROOT / "tests/stored_runs/format-1-thumbs", tmp_path / "stored")
    shutil.copytree(ROOT / "tests/stored_runs/format-1/base", folder / "base")
    record = folder / "run/run.json"
    record.write_text(record.read_text().replace("@BASE@", str(folder / "base")))
    monkeypatch.chdir(folder)
    return Run("run")


@pytest.mark.parametrize("name", ["thumbs_down.csv", "renamed.csv"])
def test_a_released_run_resumes_on_its_own_rows_without_reading_its_file_again(released, capsys, monkeypatch, name):
    monkeypatch.setattr("alignment.inputs.prepare", lambda *args: pytest.fail("The file was prepared again."))
    rows = (released.data / "train.arrow").read_bytes()
    Path("thumbs_down.csv").rename(name)
    assert resumes(capsys, "kto", "--recipe", "run/recipe.yaml", f"data.path={name}")
    assert (released.data / "train.arrow").read_bytes() == rows


def test_a_released_run_refuses_an_edited_file(released, capsys):
    file = Path("thumbs_down.csv")
    file.write_text(file.read_text().replace("1?", "7?").replace("1.", "7."))
    assert cli.main(["kto", "--recipe", "run/recipe.yaml"]) == 2
    assert "The data has changed" in capsys.readouterr().err

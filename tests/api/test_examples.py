"""The notebook, the manual's page and an installed wheel, used as their readers would."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
import zipfile
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import alignment
from alignment import checkpoints
from tests.support import ROOT

SMOKE = ["smoke=true", "train.global_batch=4", "eval.prompts=2", "eval.max_new_tokens=4"]


def notebook():
    """In smoke form, and without the cell that installs the package."""
    book = nbformat.read(ROOT / "notebooks/dpo_on_a_t4.ipynb", 4)
    nbformat.validate(book)
    tags = [cell.metadata.get("tags", []) for cell in book.cells]
    book.cells[tags.index(["parameters"])].source += f"\nsettings += {SMOKE}"
    del book.cells[tags.index(["install"])]
    return book


def kernel(book, folder, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("IPYTHONDIR", str(folder / ".ipython"))
    return NotebookClient(book, timeout=600, resources={"metadata": {"path": folder}})


def test_the_notebook_s_cells_run_and_its_plan_fits_a_t4(tmp_path, monkeypatch):
    """Up to the export, which starts another process."""
    monkeypatch.chdir(tmp_path)
    *cells, last = (cell for cell in notebook().cells if cell.cell_type == "code")
    names = {}
    for cell in cells:
        assert not cell.outputs
        exec(cell.source, names)
    assert names["run"].verdict and "export" in last.source
    assert alignment.plan("dpo", *names["settings"][: -len(SMOKE)], "hw=t4", data=names["pairs"]).fits


@pytest.mark.slow
def test_the_notebook_in_a_kernel(tmp_path, monkeypatch):
    book = kernel(notebook(), tmp_path, monkeypatch).execute()
    shown = [out["data"]["text/plain"] for cell in book.cells for out in cell.get("outputs", []) if "data" in out]
    assert "on 1 x t4: fits\n" in shown[1] and re.fullmatch(r"<Run .*, finished, verdict inconclusive>", shown[2])
    assert (tmp_path / "my-model/model.safetensors").is_file()


@pytest.mark.slow
def test_the_stop_button_saves_and_the_kernel_goes_on(lab, tmp_path, monkeypatch):
    call = f"import alignment\nalignment.train('sft', *{lab.overrides('train.max_steps=200', name='run')})"
    run, stopped = alignment.Run(tmp_path / "run"), []
    client = kernel(
        nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(call) for _ in "12"]), tmp_path, monkeypatch
    )
    client.allow_errors = True
    client.on_cell_executed = lambda **_: stopped.append(
        (run.record()["error"] or run.status, checkpoints.newest(run.checkpoints))
    )

    def press():
        while not (run.metrics() or stopped):
            time.sleep(0.05)
        os.killpg(client.km.provisioner.pgid, signal.SIGINT)

    threading.Thread(target=press, daemon=True).start()
    first = client.execute().cells[0]
    assert first.outputs[-1]["ename"] == "KeyboardInterrupt"
    assert [status for status, _ in stopped] == ["interrupted", "finished"]
    assert run.record()["resumes_from"] == stopped[0][1].folder.name


def test_the_manual_s_examples_run(rows, lab, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    train = alignment.train
    monkeypatch.setattr(alignment, "train", lambda *asked, **more: train(*asked, *SMOKE, "hw=t4", **more))
    names = {"rows": rows}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL):
        exec(block, names)
    assert [link["stage"] for link in names["second"].record()["chain"]] == ["sft", "dpo"]
    assert names["run"].status == "finished" and "last training loss" in capsys.readouterr().out


EXAMPLE = """
from transformers import TrainerCallback

import alignment

steps: list[int] = []


class Counting(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        steps.append(state.global_step)


rows = [{"prompt": f"What is {n}?", "chosen": f"It is {n}.", "rejected": "No idea."} for n in range(40)]
run = alignment.train("dpo", "model=zephyr", "train.lr=1e-6", "smoke=true", data=rows, callbacks=[Counting()])
print(alignment.__file__, run.verdict, len(run.metrics()), run.model.is_dir(), steps, run.record()["data"]["read"])
"""
TYPED = """
import alignment

reveal_type(alignment.train("dpo", data=[{"text": "a"}], model=alignment.Run("a")).verdict)
reveal_type(alignment.plan("dpo").recipe.train.lr)
alignment.export("run", "out", dtype="fp8")
alignment.trian
"""


@pytest.mark.slow
def test_an_installed_wheel_trains_and_is_typed(tmp_path):
    """The wheel goes into a folder that comes before this environment's packages, whose libraries it borrows."""
    site, work = tmp_path / "site", tmp_path / "work"
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    shipped = [file for folder in ("recipes", "accelerate_configs") for file in (ROOT / folder).rglob("*.*")]
    expected = {f"alignment/_shipped/{file.relative_to(ROOT)}" for file in shipped if file.is_file()}
    assert {"alignment/py.typed", *expected} <= set(zipfile.ZipFile(wheel).namelist())
    subprocess.run([*pip, "install", "--no-deps", "--target", site, wheel], check=True)

    def python(*arguments):
        variables = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.run([sys.executable, *arguments], cwd=work, env=variables, capture_output=True, text=True)

    work.mkdir()
    done = python("-c", EXAMPLE)
    assert done.stdout.endswith(f"{site}/alignment/__init__.py inconclusive 2 True [1, 2] 40\n"), done.stderr
    # Reading the annotations of torch and transformers takes minutes.
    libraries = "torch.*,transformers.*,trl.*,peft.*,accelerate.*,datasets.*,deepspeed.*,bitsandbytes.*"
    Path(work, "mypy.ini").write_text(f"[mypy]\nstrict = True\n[mypy-{libraries}]\nfollow_imports = skip\n")
    said = python("-m", "mypy", "-c", TYPED).stdout.replace("builtins.", "")
    assert re.findall(r'Revealed type is "(.*)"|\[([\w-]+)\]$', said, re.MULTILINE) == [
        ("str | None", ""),
        ("float", ""),
        ("", "arg-type"),
        ("", "attr-defined"),
    ], said

import json
import os
import shlex
import signal
import subprocess
import sys
import time

import pytest

from alignment import cli, hub
from alignment.errors import UserError
from alignment.runs import Run
from scripts import install
from tests.support import ROOT


@pytest.mark.parametrize(
    ("command", "status"),
    [
        ("list", 0),
        ("show dpo model=zephyr hw=a100_40g", 0),
        ("plan dpo model=zephyr hw=a100_40g --json", 0),
        ("dpo model=zephyr hw=a100_40g hw.devices=7", 2),
        ("dpo model=zephyr hw=v100_32g method=int8", 2),
        ("dpo train.lrr=1", 2),
    ],
)
def test_answers_and_refusals_need_no_torch_and_no_hub(command, status, tmp_path):
    code = (
        "import sys; sys.modules.update(torch=None, transformers=None, huggingface_hub=None); "
        "from alignment.cli import main; sys.exit(main())"
    )
    done = subprocess.run([sys.executable, "-c", code, *command.split()], capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == status, done.stderr
    assert len(done.stderr.splitlines()) == (status != 0)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("stage", "model"),
    [("dpo", "zephyr"), ("sft", "zephyr_gemma"), ("reward", "opt_350m"), ("kto", "qwen2_5_7b"), ("dpo", "tulu3_70b")],
)
@pytest.mark.sample(1)
def test_a_rehearsal_trains_two_steps_of_the_same_architecture(stage, model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(hub, "explained", None)  # Any download would fail.
    overrides = [
        f"model={model}",
        "hw=a100_40g",
        "smoke=true",
        "train.global_batch=4",
        "eval.samples=1",
        "eval.prompts=1",
    ]
    assert cli.main([stage, *overrides, f"output_dir={tmp_path}"]) == 0
    run = Run(tmp_path)
    assert [line["step"] for line in run.metrics()] == [1, 2]
    families = {"zephyr": "mistral", "zephyr_gemma": "gemma", "opt_350m": "opt", "qwen2_5_7b": "qwen2"}
    assert run.origin().config["model_type"] == families.get(model, "llama")
    assert "trainable of" in capsys.readouterr().out


def test_data_prints_one_json_object_and_dumps_what_the_trainer_gets(lab, capsys):
    dump = lab.folder / "ids.jsonl"
    assert cli.main(["data", "dpo", "--json", *lab.overrides(), "--dump", str(dump)]) == 0
    assert json.loads(capsys.readouterr().out)["kept"] == 11
    dumped = [json.loads(line) for line in dump.read_text().splitlines()]
    assert [row["chosen_ids"] for row in dumped] == list(lab.built("dpo").trainer.rows["chosen_ids"])


def test_tensorboard_by_option_and_no_token_in_the_run(lab, monkeypatch, capsys):
    from huggingface_hub import HfApi

    secret, uploads = "hf_" + "s3cret" * 5, []
    monkeypatch.setenv("HF_TOKEN", secret)
    monkeypatch.setenv("WANDB_API_KEY", secret)
    monkeypatch.setattr(HfApi, "create_repo", lambda self, repo, **_: type("Url", (str,), {"repo_id": repo})(repo))
    monkeypatch.setattr(HfApi, "upload_folder", lambda self, **arguments: uploads.append(arguments))
    run = lab.train("dpo", "report_to=tensorboard", "hub.push=me/mine")
    assert list(run.folder.rglob("events.out.tfevents.*"))
    assert uploads == [{"repo_id": "me/mine", "folder_path": run.model}]
    assert not any(secret.encode() in file.read_bytes() for file in run.folder.rglob("*") if file.is_file())
    assert secret not in "".join(capsys.readouterr())
    assert os.environ["HF_HUB_DISABLE_TELEMETRY"] == "1"


def test_remote_code_runs_only_when_asked_for(lab, tmp_path):
    import shutil

    lab.model = shutil.copytree(lab.model, tmp_path / "remote")
    config = json.loads((lab.model / "config.json").read_text())
    config |= {"model_type": "homemade", "auto_map": {"AutoConfig": "own.Config"}}
    (lab.model / "config.json").write_text(json.dumps(config))
    (lab.model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(UserError, match="model.trust_remote_code=true"):
        lab.train("sft")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("kind", "message"),
    [("GatedRepoError", "is gated"), ("RepositoryNotFoundError", "spelling"), ("LocalEntryNotFoundError", "network")],
)
def test_a_hub_failure_is_one_line(kind, message, monkeypatch, capsys):
    import huggingface_hub

    def refuse(*args, **kwargs):
        error = getattr(huggingface_hub.errors, kind)
        raise error.__new__(error)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    assert cli.main(["dpo", "model.path=some/model"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "some/model" in line and message in line


def test_make_passes_values_as_text():
    awkward = 'my dir/it\'s "a"=b $(touch x) `y`.csv'
    command = ["make", "-n", "-o", ".venv/.installed", "dpo", "MODEL=zephyr", "HW=a40", "GPUS=4", "METHOD=qlora"]
    done = subprocess.run([*command, f"DATA={awkward}", "ARGS=train.lr=1e-6"], cwd=ROOT, capture_output=True, text=True)
    (line,) = [line for line in done.stdout.splitlines() if "bin/alignment" in line]
    expected = [
        "dpo",
        "model=zephyr",
        f"data.path={awkward}",
        "hw=a40",
        "hw.devices=4",
        "method=qlora",
        "--args=train.lr=1e-6",
    ]
    assert shlex.split(line)[1:] == expected
    assert not (ROOT / "x").exists()


def test_a_v100_gets_the_torch_build_with_its_kernels():
    assert install.torch_arguments([8.0, 7.0])[0].endswith("+cu126")
    assert install.torch_arguments([7.5]) == install.torch_arguments([]) == ["torch==2.13.0"]


@pytest.mark.slow
def test_the_slurm_script_saves_requeues_and_keeps_paths_whole(lab, tmp_path):
    """Stand-ins for srun and scontrol run the script on this machine."""
    tools, script = tmp_path / "bin", tmp_path / "job.sh"
    tools.mkdir()
    (tools / "srun").write_text('#!/bin/bash\nshift\nSLURM_NODEID=0 exec "$@"\n')
    (tools / "scontrol").write_text(f'#!/bin/bash\necho "$@" >> {tmp_path}/calls\necho 127.0.0.1\n')
    for tool in tools.iterdir():
        tool.chmod(0o755)
    name = 'it\'s a="run" $HOME'
    assert cli.main(["sft", *lab.overrides("train.max_steps=100000", name=name), "--slurm", str(script)]) == 0
    run = Run(tmp_path / name)
    variables = {**os.environ, "PATH": f"{tools}:{os.environ['PATH']}", "SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n"}
    with subprocess.Popen(["bash", script], env=variables) as job:
        while not run.metrics() and job.poll() is None:
            time.sleep(0.05)
        job.send_signal(signal.SIGUSR1)
        assert job.wait(120) == 75
    assert "requeue 7" in (tmp_path / "calls").read_text()
    assert run.record()["status"] == "interrupted" and list(run.checkpoints.glob("step-*"))


@pytest.mark.slow
def test_a_sweep_runs_through_a_script(lab):
    overrides = lab.overrides("loss.beta=0.1,0.5", name="sweep")
    subprocess.run([sys.executable, ROOT / "scripts/dpo.py", "--multirun", *overrides], check=True)
    assert [Run(folder).recipe().loss.beta for folder in sorted((lab.folder / "sweep").iterdir())] == [0.1, 0.5]

"""The generated script, against stand-ins that signal and answer as Slurm 22.05 does."""

import contextlib
import os
import re
import signal
import subprocess
import time

import pytest

from alignment import cli

# Stands in for the run too: it leaves as a run does, once it is asked to stop or told how to end.
SRUN = """#!/bin/bash
trap 'touch "$RUN/.stop"' TERM
mkdir -p "$RUN"
echo "$SRUN_CPUS_PER_TASK" > cpus
echo $$ > pid && mv pid started
until [ -e "$RUN/.stop" ] && [ -e ending ]; do sleep 0.02; done
source ./ending
"""
SCONTROL = """#!/bin/bash
case "$1 $2" in
    "show hostnames") echo 127.0.0.1 ;;
    "show job") cat job ;;
    *) echo "$@" >> calls ;;
esac
"""
SAVES = """echo '{"status": "interrupted"}' > "$RUN/run.json"; exit 75"""
RUNNING = "JobState=RUNNING Reason=None\nPreemptEligibleTime=2026-01-01T00:00:00 PreemptTime=None"
IN_GRACE = RUNNING.replace("PreemptTime=None", "PreemptTime=2026-01-01T01:00:00")
ENDING = RUNNING.replace("RUNNING", "COMPLETING")
TIMED_OUT = ENDING.replace("Reason=None", "Reason=TimeLimit")


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Job:
    def __init__(self, folder, process):
        self.folder, self.run, self.process = folder, folder / "run", process
        until((folder / "started").exists)

    def becomes(self, state, script=None, step=None):
        (self.folder / "job").write_text(state)
        if script:
            self.process.send_signal(script)
        if step:
            os.kill(int((self.folder / "started").read_text()), step)
        until((self.run / ".stop").exists)

    def ends(self, how=SAVES):
        """The script's exit status, and how often it requeued the job."""
        (self.folder / "next").write_text(how)
        (self.folder / "next").rename(self.folder / "ending")
        return self.process.wait(60), (self.folder / "calls").read_text().count("requeue 7")


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    command = ["dpo", "model=zephyr", "hw=a100_80g", "hw.devices=8", f"output_dir={folder / 'run'}"]
    assert cli.main([*command, "--slurm", str(folder / "job.sh")]) == 0
    return (folder / "job.sh").read_text(), str(folder)


@pytest.fixture
def job(script, tmp_path):
    text, folder = script
    (tmp_path / "job.sh").write_text(text.replace(folder, str(tmp_path)))
    (tmp_path / "calls").touch()
    for name, body in {"srun": SRUN, "scontrol": SCONTROL}.items():
        (tmp_path / name).write_text(body.replace("\n", '\ncd "$(dirname "$0")"\n', 1))
        (tmp_path / name).chmod(0o755)
    slurm = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n", "SLURM_CPUS_PER_TASK": "48"}
    variables = {**os.environ, **slurm, "PATH": f"{tmp_path}:{os.environ['PATH']}", "RUN": str(tmp_path / "run")}
    with subprocess.Popen(["bash", tmp_path / "job.sh"], env=variables, start_new_session=True) as process:
        try:
            yield Job(tmp_path, process)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def test_scancel_saves_and_does_not_requeue(job):
    job.becomes(ENDING, script=signal.SIGTERM, step=signal.SIGTERM)
    assert job.ends() == (75, 0)


@pytest.mark.parametrize("state", [RUNNING, IN_GRACE])
def test_scancel_wins_over_an_earlier_reason_to_requeue(job, state):
    job.becomes(state, script=signal.SIGUSR1)
    job.becomes(state.replace("RUNNING", "COMPLETING"), script=signal.SIGTERM, step=signal.SIGTERM)
    assert job.ends() == (75, 0)


def test_a_stop_by_hand_does_not_requeue(job):
    job.becomes(RUNNING, step=signal.SIGTERM)
    assert job.ends() == (75, 0)


@pytest.mark.parametrize(("how", "status"), [(SAVES, 75), ("exit 143", 143), (SAVES.replace("75", "137"), 137)])
def test_pre_emption_requeues(job, how, status):
    job.becomes(IN_GRACE, step=signal.SIGTERM)
    assert job.ends(how) == (status, 1)


def test_the_time_limit_requeues_even_if_the_run_was_still_starting(job):
    job.becomes(RUNNING, script=signal.SIGUSR1)
    (job.run / ".stop").unlink()
    assert job.ends() == (75, 1)


@pytest.mark.parametrize("saved", [False, True])
def test_a_job_that_outlasts_its_warning_requeues_if_it_has_got_further(job, saved):
    if saved:
        (job.run / "checkpoints" / "step-000009").mkdir(parents=True)
    job.becomes(TIMED_OUT, script=signal.SIGTERM)
    assert job.ends() == (75, int(saved))


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("how", "status"), [("exit 0", 0), ("exit 1", 1), ("exit 137", 137), ('touch "$RUN/.failure"; exit 137', 1)]
)
def test_a_run_that_finishes_or_fails_after_the_warning_does_not_requeue(job, how, status):
    job.becomes(RUNNING, script=signal.SIGUSR1)
    assert job.ends(how) == (status, 0)


def test_srun_gets_the_cores_that_sbatch_was_given(job):
    assert (job.folder / "cpus").read_text() == "48\n"


def test_a_large_checkpoint_gets_a_longer_warning(script, tmp_path):
    command = ["dpo", "model=tulu3_70b", "hw=h100", "hw.devices=8", "hw.nodes=4", "--slurm", str(tmp_path / "job.sh")]
    assert cli.main(command) == 0
    small, large = (int(re.search(r"USR1@(\d+)", text)[1]) for text in (script[0], (tmp_path / "job.sh").read_text()))
    assert small == 600 and large > 1800

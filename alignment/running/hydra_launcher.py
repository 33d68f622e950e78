"""A sweep through one of Hydra's launchers, such as `hydra/launcher=submitit_slurm`.

Hydra sweeps over the runs' numbers only. Each of its jobs starts our own command for one run.
"""

import contextlib
import json
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import hydra
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException
from omegaconf.errors import OmegaConfBaseException

from alignment.errors import RunFailed, UserError
from alignment.recipe.compose import Request
from alignment.running import slurm
from alignment.running.jobs import STOPPED, output_dir
from alignment.runs import Run

# A resource is asked for by the plan unless the user has set it, or one of these in its place.
_INSTEAD = {
    "gpus_per_node": ("gres", "gpus_per_task"),
    "cpus_per_task": ("cpus_per_gpu",),
    "mem_gb": ("mem_per_cpu", "mem_per_gpu"),
}
Start = Callable[[Request, list[int]], int]  # Runs a request, notes the signals that came, and gives its exit status.


def sweep(request: Request, runs: dict[str, Request], start: Start) -> int:
    """Waits for all runs. One that gets Slurm's warning before its time limit saves, and is queued again."""
    search = [f"file://{Path(each).expanduser().resolve()}" for each in request.config_dirs]
    settings = request.launcher() | {"hydra.searchpath": search}
    with _explained(), hydra.initialize(version_base=None):
        launcher = hydra.compose(overrides=_overrides(settings), return_hydra_config=True).hydra.launcher
    if launcher["_target_"].endswith(".SlurmLauncher"):
        runs, needs = _for_slurm(runs, launcher)
        settings = needs | settings
    folders = [output_dir(each.compose()).resolve() for each in runs.values()]
    pinned = [each.adding(f"output_dir={folder}") for each, folder in zip(runs.values(), folders, strict=True)]
    logs = f"runs/.sweeps/{time.strftime('%Y%m%d-%H%M%S')}"
    settings |= {"hydra.sweep.dir": logs, "hydra.job.name": f"alignment-{request.stage}"}
    print(f"Starting {len(runs)} runs. Their output goes to {logs}.", flush=True)
    _launch(pinned, settings, start)
    statuses = [Run(folder).record()["status"] if Run(folder).exists() else "not started" for folder in folders]
    for name, folder, status in zip(runs, folders, statuses, strict=True):
        print(f"{name or request.stage}: {status}, {folder}")
    if set(statuses) - {"finished", "interrupted"}:
        raise RunFailed(f"Not every run has finished. The logs in {logs} say why, and the same command goes on.")
    return STOPPED if "interrupted" in statuses else 0


def _for_slurm(runs: dict[str, Request], launcher: Any) -> tuple[dict[str, Request], dict[str, Any]]:
    """The jobs of an array all get the same resources, so they ask for what the largest plan needs."""
    from hydra_plugins.hydra_submitit_launcher.config import SlurmQueueConf

    plans = {name: slurm.cluster_plan(each)[1] for name, each in runs.items()}
    if any(plan.nodes > 1 for plan in plans.values()):
        raise UserError("A launcher gives each run one node. For several, write each run's script with --slurm FILE.")
    needs = [slurm.resources(plan) for plan in plans.values()]
    largest = {name: max(each[name] for each in needs) or None for name in needs[0]} | {"max_num_timeout": 100}
    pinned = {name: each.adding(f"hw.devices={plans[name].devices}") for name, each in runs.items()}
    return pinned, {
        f"hydra.launcher.{name}": value
        for name, value in largest.items()
        if all(launcher[each] == getattr(SlurmQueueConf, each) for each in (name, *_INSTEAD.get(name, ())))
    }


def _launch(runs: list[Request], settings: dict[str, Any], start: Start) -> None:
    def task(config: Any) -> None:
        heard: list[int] = []
        if start(runs[config.run], heard) not in (0, 1, 2) and heard:
            # Now that the run has saved, the launcher may do what it does on that signal, such as requeue the job.
            signal.raise_signal(signal.SIGUSR1 if signal.SIGUSR1 in heard else heard[0])

    # Slurm warns every process of a job, and ours would die of submitit's usual signal, USR2.
    os.environ.update(SUBMITIT_PREEMPT_SIGNAL="USR1", HYDRA_FULL_ERROR="1")
    argv = sys.argv
    sys.argv = ["alignment", "-m", "hydra/job_logging=none", f"+run=range({len(runs)})", *_overrides(settings)]
    try:
        with _explained():
            hydra.main(version_base=None)(task)()
    finally:
        sys.argv = argv


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        cure = "`hydra.launcher.KEY` takes the keys of the chosen launcher. Write a shell's variable as $NAME there."
        if isinstance(error, MissingConfigException):
            cure = "The submitit launchers come with `pip install hydra-submitit-launcher`."
        raise UserError(f"Hydra cannot start the sweep: {str(error).splitlines()[0].rstrip('.')}. {cure}") from None
    except Exception as error:  # Launchers share no base class.
        raise RunFailed(f"The launcher failed. Any jobs it had queued go on. {type(error).__name__}: {error}") from None


def _overrides(settings: dict[str, Any]) -> list[str]:
    def spelt(value: Any) -> str:
        if isinstance(value, list):
            return f"[{','.join(map(spelt, value))}]"
        return QuotedString(value, Quote.single).with_quotes() if isinstance(value, str) else json.dumps(value)

    # The entries of a mapping such as `additional_parameters` are new to Hydra.
    return [f"{'++' * (key.count('.') > 2)}{key}={spelt(value)}" for key, value in settings.items()]

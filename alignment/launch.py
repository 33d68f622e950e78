"""Starts the workers that a plan calls for: in this process for one plain rank, else through accelerate."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil

from alignment import signals
from alignment.errors import OutOfMemory, RunFailed, UserError
from alignment.paths import cache_dir, shipped
from alignment.planning.host import cores
from alignment.planning.plan import Plan
from alignment.recipe.hardware_schema import Hardware
from alignment.runs import Run

DEFAULT_PORT = 29500
WORKER = "alignment.worker"
# Other nodes wait while node 0 downloads and prepares the data.
_MEETING_SECONDS = 4 * 3600


def launch(run: Run, plan: Plan, hw: Hardware) -> None:
    """Returns when the workers have finished or stopped as asked. Raises what made one of them fail."""
    with signals.stopping_through(run.stop_file):
        if plan.sharding in ("none", "device_map"):
            from alignment.worker import work

            work(run)
        else:
            _launch_ranks(run, plan, hw)


def check_nodes(hw: Hardware) -> None:
    if hw.nodes > 1 and (hw.node_rank is None or hw.address is None):
        raise UserError(
            f"hw.nodes={hw.nodes} needs a start on every node. Add --slurm FILE for a script that does it, or run this "
            "command on each with hw.node_rank=0, 1, ... and hw.address=HOST_OF_NODE_0."
        )


def command(run: Run, plan: Plan, hw: Hardware) -> list[str]:
    port = hw.port or (_free_port() if plan.nodes == 1 else DEFAULT_PORT)
    return [
        *(sys.executable, "-m", "accelerate.commands.launch"),
        *("--config_file", str(shipped("accelerate_configs") / f"{plan.sharding}.yaml")),
        *("--num_processes", str(plan.world_size), "--num_machines", str(plan.nodes)),
        *("--machine_rank", str(hw.node_rank or 0)),
        *("--main_process_ip", hw.address or "127.0.0.1", "--main_process_port", str(port)),
        *("--rdzv_conf", f"timeout={_MEETING_SECONDS}"),
        *("--mixed_precision", "no" if plan.precision == "fp32" else plan.precision),
        # Without this, accelerate would hand every card of the machine to the ranks.
        *(("--gpu_ids", os.environ["CUDA_VISIBLE_DEVICES"]) if os.environ.get("CUDA_VISIBLE_DEVICES") else ()),
        *("--module", WORKER, str(run.folder)),
    ]


def environment(plan: Plan, hw: Hardware) -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if not name.startswith("ACCELERATE_")}
    # DeepSpeed looks for ninja on the path, and it is installed beside this interpreter.
    variables["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), variables.get("PATH", "")])
    # When the launcher itself gets SIGTERM, as under Slurm, it would give the ranks only 30 seconds to save.
    variables.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "3600")
    variables.setdefault("OMP_NUM_THREADS", str(max(1, cores() // plan.devices)))
    if plan.device == "cpu":
        variables |= {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
        if hw.address in (None, "127.0.0.1", "localhost") and sys.platform == "linux":
            variables.setdefault("GLOO_SOCKET_IFNAME", "lo")
    return variables


def _launch_ranks(run: Run, plan: Plan, hw: Hardware) -> None:
    if plan.sharding in ("zero2", "zero3"):
        _clear_stale_build_locks()
    log = run.folder / f"launcher-{hw.node_rank or 0}.log"
    with log.open("w") as errors:
        # In a session of its own, Ctrl-C does not reach the launcher, which would kill the ranks before they save.
        launcher = subprocess.Popen(
            command(run, plan, hw),
            env=environment(plan, hw),
            stderr=errors,
            start_new_session=True,
            preexec_fn=signals.die_with_parent,
        )
        try:
            status = launcher.wait()
        finally:
            launcher.kill()
    # gloo sometimes aborts a rank as its interpreter shuts down. A model/ that exists is whole and has been checked.
    if status == 0 or run.model.is_dir():
        log.unlink()
    elif run.failure_file.exists():
        failure = json.loads(run.failure_file.read_text())
        raise {"UserError": UserError, "OutOfMemory": OutOfMemory}.get(failure["kind"], RunFailed)(failure["message"])
    elif not run.stop_file.exists():
        raise RunFailed(
            "A rank died without a message, which most often means that the system killed it for want of RAM. "
            f"{log} has the launcher's account. Run the same command to resume."
        )


def _clear_stale_build_locks() -> None:
    """DeepSpeed compiles on first use. A compile that was killed leaves a lock on which the next waits for ever."""
    if any(process.info["name"] == "ninja" for process in psutil.process_iter(["name"])):
        return
    builds = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or cache_dir("").parent / "torch_extensions")
    for lock in builds.glob("**/lock"):
        lock.unlink(missing_ok=True)


def _free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]

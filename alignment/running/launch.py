"""Starts the workers that a plan calls for: in this process for one plain rank, else through accelerate."""

import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import psutil

from alignment import signals
from alignment.errors import KernelFailed, OutOfMemory, RunFailed, UserError, died
from alignment.paths import cache_dir, shipped
from alignment.planning.host import cores
from alignment.planning.plan import Plan
from alignment.recipe.hardware_schema import Hardware
from alignment.running import handover
from alignment.runs import Run

DEFAULT_PORT = 29500
WORKER = "alignment.running.worker"
# Other nodes wait while node 0 downloads and prepares the data.
_MEETING_SECONDS = 4 * 3600
# After a failure, the launcher gets this long to end its ranks and write its log.
_LEAVING_SECONDS = 5


def launch(run: Run, plan: Plan, hw: Hardware) -> None:
    """Returns when the workers have finished or stopped as asked. Raises what made one of them fail."""
    with signals.stopping_through(run.stop_file):
        try:
            if plan.sharding in ("none", "device_map"):
                from alignment.running.worker import work

                work(run)
            else:
                with handover.offered() as variables:
                    _launch_ranks(run, plan, hw, variables)
        except OutOfMemory as error:
            # A leaner plan would go on training, and the request would be forgotten.
            if run.stop_file.exists():
                raise RunFailed(
                    f"Out of memory ({error}) before the run could save and stop. Run the same command to resume from "
                    "its last checkpoint."
                ) from None
            raise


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
        # Without this, accelerate would hand every GPU of the machine to the ranks.
        *(("--gpu_ids", os.environ["CUDA_VISIBLE_DEVICES"]) if os.environ.get("CUDA_VISIBLE_DEVICES") else ()),
        *("--module", WORKER, str(run.folder)),
    ]


def environment(plan: Plan, hw: Hardware) -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if not name.startswith("ACCELERATE_")}
    # DeepSpeed looks for ninja on the path, and it is installed beside this interpreter.
    variables["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), variables.get("PATH", "")])
    variables.setdefault("OMP_NUM_THREADS", str(max(1, cores() // plan.devices)))
    if plan.device == "cpu":
        variables |= {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
        if hw.address in (None, "127.0.0.1", "localhost") and sys.platform == "linux":
            variables.setdefault("GLOO_SOCKET_IFNAME", "lo")
    return variables


def _launch_ranks(run: Run, plan: Plan, hw: Hardware, variables: dict[str, str]) -> None:
    if plan.sharding in ("zero2", "zero3"):
        _clear_stale_build_locks()
    node = hw.node_rank or 0
    log, done = run.folder / f"launcher-{node}.log", run.done_file(node)
    done.unlink(missing_ok=True)
    # Until node 0 has readied the directory, another node can find an earlier attempt's failure there.
    old = (None, run.failure())
    with log.open("w") as errors:
        launcher = subprocess.Popen(
            command(run, plan, hw),
            env=environment(plan, hw) | variables,
            stderr=errors,
            start_new_session=True,
            preexec_fn=_shield_launcher,
        )
        try:
            # NCCL does not notice that a rank on another node has gone, and nor does this node's launcher.
            _wait(launcher, lambda: run.failure() not in old)
        finally:
            _kill(launcher)
    # gloo sometimes aborts a rank as its interpreter shuts down, so what the ranks left outweighs the status.
    if launcher.returncode == 0 or run.model.is_dir() or done.exists():
        done.unlink(missing_ok=True)
        log.unlink()
        return
    if (failure := run.failure()) and failure not in old:
        kinds = {kind.__name__: kind for kind in (UserError, OutOfMemory, KernelFailed)}
        error = kinds.get(failure["kind"], RunFailed)(failure["message"])
    else:
        error = died(f"A rank on node {node}" if plan.nodes > 1 else "A rank", f"{log} has the launcher's account.")
        with contextlib.suppress(OSError):
            run.announce_failure(RunFailed.__name__, str(error))
    if node:
        run.record_failure(str(error))
    raise error


def _shield_launcher() -> None:
    """Slurm signals every process. The launcher would die of SIGUSR1, and give ranks 30 seconds to save on SIGTERM."""
    signals.die_with_parent()
    signals.hold_back()


def _wait(launcher: subprocess.Popen[bytes], has_failed: Callable[[], bool]) -> None:
    failed = False
    while not failed and launcher.poll() is None:
        failed = has_failed()
        with contextlib.suppress(subprocess.TimeoutExpired):
            launcher.wait(_LEAVING_SECONDS if failed else 1)


def _kill(launcher: subprocess.Popen[bytes]) -> None:
    """With its ranks, since one that is still importing has not yet tied itself to its parent."""
    if launcher.poll() is None:
        family = psutil.Process(launcher.pid).children(recursive=True)
        launcher.kill()
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        launcher.wait()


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

"""Training under the user's own `accelerate launch`, where every rank runs the command.

The launcher decides ranks and strategy. Rank 0 is the front end, and then all ranks work as usual.
"""

import contextlib
import itertools
import json
import os
from datetime import timedelta

from alignment import signals
from alignment.errors import UserError
from alignment.recipe.compose import Request
from alignment.running import jobs
from alignment.runs import Run

_calls = itertools.count()


def is_launched() -> bool:
    return "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ


def launcher_overrides() -> list[str]:
    ranks = int(os.environ["WORLD_SIZE"])
    devices = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    sharding = "ddp" if ranks > 1 else "none"
    if os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
        sharding = f"zero{os.environ.get('ACCELERATE_DEEPSPEED_ZERO_STAGE')}"
    elif os.environ.get("ACCELERATE_USE_FSDP") == "true":
        sharding = "fsdp"
    return [f"hw.devices={devices}", f"hw.nodes={ranks // devices}", f"hw.sharding={sharding}"]


def train(request: Request) -> int:
    return carry_out(request)[1]


def carry_out(request: Request) -> tuple[Run | None, int]:
    """Returns the run, and the exit status. The other ranks have no run if rank 0 refuses it."""
    import torch.distributed as dist
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    from alignment.running.worker import work

    # The process group belongs to the strategy and starts later. Until then the ranks share the launcher's store.
    store, rank, _ = next(dist.rendezvous("env://", timeout=timedelta(hours=4)))
    key = f"alignment/run/{next(_calls)}"  # A program may train several.
    if rank:
        folder, needs_training = json.loads(store.get(key))
        if needs_training:
            with signals.stopping_through((run := Run(folder)).stop_file):
                try:
                    work(run)
                except Exception as error:
                    run.record_failure(str(error))  # Rank 0 may wait in a collective until the launcher kills it.
                    raise
        return folder and Run(folder), 0
    with contextlib.ExitStack() as stack:
        folder, needs_training = None, False
        try:
            started = launcher_overrides()
            for pin in request.overrides:
                if any(pin != own and pin.partition("=")[0] == own.partition("=")[0] for own in started):
                    raise UserError(f"{pin} disagrees with the launcher, which started {' '.join(started)}. Remove it.")
            request = request.adding(*started)
            run, recipe, plan, needs_training = stack.enter_context(jobs.opened(request, *jobs.decide(request)))
            folder = str(run.folder)
        finally:
            store.set(key, json.dumps([folder, needs_training]))
        if needs_training:
            with signals.stopping_through(run.stop_file):
                work(run)
        # The evaluation loads whole models, in this process alone.
        unset_hf_deepspeed_config()
        if fsdp := os.environ.pop("ACCELERATE_USE_FSDP", None):
            stack.callback(os.environ.update, ACCELERATE_USE_FSDP=fsdp)
        return run, jobs.finish(run, recipe, plan)

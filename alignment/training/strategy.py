"""Starts the distributed strategy that the plan names, and checks that it is the one running."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState, GradientState
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule
from torch.nn.parallel import DistributedDataParallel
from transformers.training_args import ParallelMode

from alignment.errors import RunFailed
from alignment.planning.plan import Plan
from alignment.training import ranks, trl_private


def start(plan: Plan, make_config: Callable[[], Any]) -> Any:
    """Make the TRL config, which joins the ranks and tells transformers to load weights sharded."""
    # The launcher's DeepSpeed settings only select it. The plan's are complete, and accelerate refuses to see both.
    os.environ.pop("ACCELERATE_CONFIG_DS_FIELDS", None)
    args = make_config()
    trl_private.use_one_card(args)
    if plan.device == "cpu" and plan.sharding in ("zero2", "zero3"):
        import deepspeed

        deepspeed.init_distributed(dist_backend="gloo", auto_mpi_discovery=False)
    elif plan.device == "cpu" and plan.sharding == "fsdp":
        # FSDP2 works over gloo, but accelerate starts it only from a GPU state, and would quietly run DDP here.
        PartialState().distributed_type = DistributedType.MULTI_GPU
    return args


@contextlib.contextmanager
def keeping_accelerate_state() -> Iterator[None]:
    """A process has one. Trainer resets it, which would change the device and precision of the caller's Accelerator."""
    states = [
        (kind._shared_state, dict(kind._shared_state)) for kind in (PartialState, AcceleratorState, GradientState)
    ]
    GradientState._reset_state()
    try:
        yield
    finally:
        for state, values in states:
            state.clear()
            state.update(values)


def running(trainer: Any) -> tuple[str, bool]:
    """The sharding and offload in force, judged by the model and not by the settings."""
    model = trainer.model_wrapped
    if hasattr(model, "zero_optimization_stage"):
        stage = int(model.zero_optimization_stage())
        split = stage < 3 or all(hasattr(parameter, "ds_id") for parameter in model.parameters())
        return f"zero{stage}" if split else "zero3 with whole weights", bool(model.zero_cpu_offload())
    if isinstance(getattr(model, "_orig_mod", model), FSDPModule):
        everything = isinstance(trainer.accelerator.state.fsdp_plugin.cpu_offload, CPUOffloadPolicy)
        return "fsdp", everything or any(getattr(layer, "offloaded", False) for layer in model.modules())
    if len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        return "device_map", False
    if not trainer.takes_gradients and trainer.args.parallel_mode == ParallelMode.DISTRIBUTED:
        return "ddp", False  # Its ranks are replicas with no wrapper.
    return "ddp" if isinstance(getattr(model, "_orig_mod", model), DistributedDataParallel) else "none", False


def reshard(model: Any) -> None:
    """After a forward pass with no backward pass, FSDP leaves gathered copies in place of the root's weights."""
    for layer in model.modules():
        if isinstance(layer, FSDPModule):
            layer.reshard()


def drop_gathered(trainer: Any) -> None:
    """Leaves only the shards. ZeRO-3 keeps small weights whole, and others that it has fetched ahead."""
    reshard(trainer.model)
    if trainer.plan.sharding == "zero3" and trainer.model_wrapped is not trainer.model:
        # The engine's method of this name would also collect garbage and empty CUDA's cache.
        trainer.model_wrapped.optimizer.empty_partition_cache()


@contextlib.contextmanager
def loading_whole() -> Iterator[None]:
    """For a model besides the policy, such as a reward model, or one that a reward function loads.

    transformers would split it under ZeRO-3, and under FSDP leave it without weights on all ranks but the first.
    """
    reads_once = os.environ.pop("FSDP_CPU_RAM_EFFICIENT_LOADING", None)
    try:
        with trl_private.no_zero3_loading():
            yield
    finally:
        if reads_once is not None:
            os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = reads_once


def check(plan: Plan, trainer: Any) -> None:
    found = (*running(trainer), ranks.world_size(), trainer.args.device.type)
    if found != (plan.sharding, plan.offload, plan.world_size, plan.device):
        describe = "sharding {}, offload {}, {} rank(s) on {}".format
        raise RunFailed(
            f"The plan is {describe(plan.sharding, plan.offload, plan.world_size, plan.device)}, but what started is "
            f"{describe(*found)}. Run `alignment doctor`, and unset any ACCELERATE_* variables."
        )

"""Everything that reaches past the public interface of TRL and of the libraries below it.

tests/training/test_trl_private.py fails if one of these changes.
"""

import contextlib
import functools
import pkgutil
import sys
import warnings
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from peft.tuners.trainable_tokens import layer as token_layer
from transformers import Trainer
from transformers.integrations import deepspeed as transformers_deepspeed
from trl.import_utils import TRLExperimentalWarning
from trl.trainer import dpo_trainer, grpo_trainer, kto_trainer, rloo_trainer

from alignment.models.sharded import gathered


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute for a while. It has to exist, so that a library which renames it is noticed."""
    was_own, earlier = name in vars(owner), vars(owner).get(name, getattr(owner, name))
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, earlier) if was_own else delattr(owner, name)


class PreparedRows:
    """Mix in before a trainer: its rows are token ids already, and DPO and KTO have no setting that says so."""

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        return dataset


class GivenSamples:
    """Mix in before RLOO or GRPO: samples are drawn already, so TRL neither draws them nor counts micro-batches."""

    def _prepare_inputs(self, inputs: Any) -> Any:
        return inputs

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return Trainer.training_step(self, *args, **kwargs)


def vllm_engine(trainer: Any) -> Any:
    return trainer.vllm_generation


def router_options(trainer: Any) -> dict[str, bool]:
    """What TRL's losses ask of a mixture of experts."""
    return {"output_router_logits": True} if trainer.aux_loss_enabled else {}


def router_loss_weight(trainer: Any) -> float:
    return trainer.router_aux_loss_coef if trainer.aux_loss_enabled else 0.0


def without_router_loss(trainer: Any) -> None:
    trainer.aux_loss_enabled = False


def no_router_loss(trainer: Any) -> contextlib.AbstractContextManager[None]:
    """For a while. TRL's reward trainer never has one."""
    has_one = getattr(trainer, "aux_loss_enabled", False)
    return replaced(trainer, "aux_loss_enabled", False) if has_one else contextlib.nullcontext()


def unweighted_sft_loss(trainer: Any) -> contextlib.AbstractContextManager[None]:
    return replaced(trainer.args, "loss_type", "nll")


def unweighted_dpo_loss(trainer: Any) -> contextlib.AbstractContextManager[None]:
    return replaced(trainer, "use_weighting", False)


@functools.cache
def experimental(name: str) -> Any:
    """A part of `trl.experimental`, as in "orpo:ORPOTrainer". Its warning is for those who have not pinned TRL."""
    with warnings.catch_warnings(action="ignore", category=TRLExperimentalWarning):
        return pkgutil.resolve_name(f"trl.experimental.{name}")


def odds_ratio_loss(trainer: Any, chosen: torch.Tensor, rejected: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """ORPOTrainer's method, lent to a trainer of another class."""
    return experimental("orpo:ORPOTrainer.odds_ratio_loss")(trainer, chosen, rejected)


def cpo_loss(trainer: Any, *scores: torch.Tensor, gamma: float, label_smoothing: float) -> tuple[torch.Tensor, ...]:
    """Likewise. With a gamma of 0 its SimPO loss is its CPO loss, but for the scores that it is given."""
    settings = {"loss_type": "simpo", "simpo_gamma": gamma, "label_smoothing": label_smoothing, "alpha": 0.0}
    owner = SimpleNamespace(accelerator=trainer.accelerator, beta=trainer.beta, **settings)
    return experimental("cpo:CPOTrainer.cpo_loss")(owner, *scores)


@contextlib.contextmanager
def no_reference_model() -> Iterator[None]:
    """While a trainer is built, keep it from loading a second copy of the weights."""
    with contextlib.ExitStack() as stack:
        for module in (dpo_trainer, kto_trainer, rloo_trainer, grpo_trainer):
            stack.enter_context(replaced(module, "create_model_from_path", lambda *args, **kwargs: None))
        yield


@contextlib.contextmanager
def whole_token_tables(model: Any) -> Iterator[None]:
    """While PEFT copies new tokens' rows. Its own way of gathering them under ZeRO-3 assumes a CUDA device."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(replaced(token_layer, "check_deepspeed_zero3_enabled", lambda: False))
        tables = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
        stack.enter_context(gathered(*{table.weight for table in tables}))
        yield


def expose_head_bias(model: Any) -> None:
    """TRL's head reads `lm_head.bias`, which PEFT's wrapper for new tokens does not pass on."""
    head = model.get_output_embeddings()
    if head is not None and not hasattr(head, "bias"):
        vars(head)["bias"] = head.original_module.bias


def keep_token_tables_together(model: Any) -> None:
    """For FSDP. With new tokens, PEFT wraps a tied embedding and head in a way that hides the tie from accelerate.

    It would then shard their one weight twice. Not finding them, it leaves both in the root's group.
    """
    model.get_input_embeddings = model.get_output_embeddings = lambda: None


def show_token_tables_again(model: Any) -> None:
    """Undoes the above, once FSDP has wrapped the model."""
    for name in ("get_input_embeddings", "get_output_embeddings"):
        vars(model).pop(name, None)


def no_zero3_loading() -> contextlib.AbstractContextManager[None]:
    """transformers has a public way to forget DeepSpeed's config, but none to get it back."""
    return replaced(transformers_deepspeed, "_hf_deepspeed_config_weak_ref", None)


@contextlib.contextmanager
def without_sharding_hooks(model: torch.nn.Module) -> Iterator[None]:
    """Takes out the hooks by which ZeRO-3 and FSDP gather and release weights, and puts them back in their order.

    TRL registers DeepSpeed's anew, which costs the order of calls that it has recorded for prefetching.
    """
    tables = [table for layer in model.modules() for table in (layer._forward_pre_hooks, layer._forward_hooks)]
    earlier = [(table, dict(table)) for table in tables if table]
    for table, hooks in earlier:
        for key, hook in hooks.items():
            if getattr(hook, "__module__", "").startswith(("deepspeed.", "torch.distributed.")):
                del table[key]
    try:
        yield
    finally:
        for table, hooks in earlier:
            later = {key: hook for key, hook in table.items() if key not in hooks}
            table.clear()
            table.update(hooks | later)


def prepare_without_gradients(trainer: Any) -> None:
    """Gives the model autocast, and no DDP wrapper or loss scaler. accelerate prepares a model only once."""
    trainer.accelerator.prepare_model(trainer.model, evaluation_mode=True)
    if trainer.accelerator.scaler:
        trainer.accelerator.scaler = torch.amp.GradScaler(enabled=False)


def on_device(trainer: Any, batch: dict[str, Any]) -> dict[str, Any]:
    return trainer._prepare_inputs(batch)


def begin_step(trainer: Any) -> None:
    """Lets steps differ in their number of micro-batches.

    Trainer ends a step with the last micro-batch that it is given, and also after every so many of the run, where it
    then announces the next step. So it is kept from counting them, and every step but the first is announced here.
    """
    if trainer.args.gradient_accumulation_steps == sys.maxsize:
        trainer.callback_handler.on_step_begin(trainer.args, trainer.state, trainer.control)
    trainer.args.gradient_accumulation_steps = sys.maxsize


def ends_no_step(trainer: Any) -> None:
    """For a micro-batch outside Trainer's loop, which sets this flag before each of its own."""
    ends_update(trainer, False)


def ends_update(trainer: Any, ends: bool) -> None:
    """Likewise. DeepSpeed updates the weights within the backward pass of a micro-batch that ends an update."""
    trainer.accelerator.sync_gradients = ends


def update_weights(trainer: Any, model: Any) -> None:
    """What Trainer does with a complete gradient, short of counting a step and moving the learning rate."""
    watched = trainer.args, trainer.state, trainer.control
    if trainer.args.max_grad_norm > 0:
        trainer._clip_grad_norm(model)
    trainer.callback_handler.on_pre_optimizer_step(*watched)
    trainer.optimizer.step()
    trainer.callback_handler.on_optimizer_step(*watched)
    model.zero_grad()


def mend_galore_8bit(optimizer: Any) -> None:
    """It passes two arguments that bitsandbytes has dropped. They land on these, and would clip updates to nothing."""
    optimizer.args.max_unorm, optimizer.args.skip_zeros = 0.0, False
    # Overrides are shared by the process and found by a weight's place, where every weight of ours is the first.
    optimizer.mng = object.__new__(type(optimizer.mng))
    optimizer.mng.initialize()


def step_one_weight(optimizer: Any, weight: torch.Tensor, group: dict[str, Any], state: dict[str, Any]) -> None:
    """Has one of galore-torch's optimizers update a weight that it was not built with, and keep `state` for it."""
    optimizer.param_groups, optimizer.state = [group | {"params": [weight]}], {weight: state}
    # The 8-bit form waits for CUDA after each weight, also where there is none.
    with contextlib.nullcontext() if weight.is_cuda else replaced(torch.cuda, "synchronize", lambda: None):
        optimizer.step()
    optimizer.param_groups, optimizer.state = [], {}


@contextlib.contextmanager
def no_copy_of_loaded_state() -> Iterator[None]:
    """bitsandbytes' optimizers copy a state whole, in host RAM, before they move it to the GPU."""
    module = sys.modules.get("bitsandbytes.optim.optimizer")
    with replaced(module, "deepcopy", lambda state: state) if module else contextlib.nullcontext():
        yield


def map_checkpoints(engine: Any) -> None:
    """DeepSpeed has a setting for this only with checkpoints in its universal format."""
    engine.checkpoint_engine.mmap = True


def use_one_card(args: Any) -> None:
    """A lone process that sees several GPUs would get nn.DataParallel, which TRL refuses."""
    args._n_gpu = min(args.n_gpu, 1)


def read_reference_from_batches(trainer: Any) -> None:
    trainer.precompute_ref_logps = True


def leave_kl_to_caller(trainer: Any) -> None:
    """TRL's KTO loss then takes the KL term to be zero."""
    trainer.calculate_KL = False


class _OneRank:
    """An accelerator that gathers nothing."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def gather(self, value: Any) -> Any:
        return value.detach()

    gather_for_metrics = gather

    def reduce(self, value: Any, reduction: str) -> Any:
        return value.detach()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)


@contextlib.contextmanager
def pass_metrics(trainer: Any) -> Iterator[dict[str, float]]:
    """Yields a dictionary, which receives the metrics of the loss computed inside, for this rank's rows alone.

    TRL gathers each metric across ranks in every micro-batch. That needs equally many rows on every rank, and it gives
    a short micro-batch or a filler the same weight as a full one.
    """
    metrics: dict[str, float] = {}
    accelerator = trainer.accelerator
    trainer.accelerator = _OneRank(accelerator)
    try:
        yield metrics
    finally:
        trainer.accelerator = accelerator
        for recorded in trainer._metrics.values():
            metrics.update({name: float(values[-1]) for name, values in recorded.items()})
            recorded.clear()
        trainer._total_train_tokens = 0

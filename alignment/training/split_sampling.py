"""Sampling from weights that ZeRO-3 or FSDP has split, by ranks that differ in their prompts, passes and tokens.

The strategy's own hooks would gather every weight for every token, and need all ranks to make the same calls. They are
set aside, and as many layers as the plan has room for are gathered once. If that is all of them, ranks sample without
meeting. The others are streamed: all ranks gather them one after another, in rounds, for as long as any rank samples.
A rank that has finished, or never had a prompt, only hands out its shards.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule

from alignment.models.dora import norms_held
from alignment.models.layers import decoder_layers
from alignment.models.speed import unwrap_adapter
from alignment.models.value import without_values
from alignment.training import strategy, trl_private

Unit: TypeAlias = FSDPModule | nn.Parameter  # What is gathered at once: by FSDP, and by ZeRO-3.


@contextlib.contextmanager
def readable(trainer: Any) -> Iterator[None]:
    """Inside, the policy may be called any number of times, without gradients. Every rank must enter this.

    A streamed layer has its weights only during its own call.
    """
    plan = trainer.plan
    if not plan.splits_weights:
        yield
        return
    strategy.drop_gathered(trainer)
    root = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    with contextlib.ExitStack() as stack:
        stack.enter_context(without_values(root))  # It stays split, and nothing may read it.
        stack.enter_context(trl_private.without_sharding_hooks(root))
        model, layers = unwrap_adapter(root), list(decoder_layers(root).values())
        # `generate` would otherwise wait for the other ranks at every token.
        alone = functools.partial(model.generate, synced_gpus=False)
        stack.enter_context(trl_private.replaced(model, "generate", alone))
        stack.enter_context(_gathered(outer := _units(root, leave_out=layers)))
        held, kept = set(outer), layers[: plan.gathered_layers]
        for layer in kept:  # One at a time, since gathering takes room of its own.
            stack.enter_context(_gathered(own := [unit for unit in _units(layer) if unit not in held]))
            held.update(own)
        streamed = {layer: [unit for unit in _units(layer) if unit not in held] for layer in layers[len(kept) :]}
        if streamed:
            stream = stack.enter_context(_Stream(streamed, trainer.args.device))
            for layer in stream.one_round():
                stack.enter_context(norms_held(model, within=layer))
        yield


class _Stream(contextlib.ExitStack):
    """Has each layer whole when it is called. It knows nothing of the sampler, whose passes only move it on."""

    def __init__(self, layers: dict[nn.Module, list[Unit]], device: torch.device) -> None:
        super().__init__()
        self.layers, self.device, self.sampling = layers, device, True
        self.turns = self.enter_context(contextlib.closing(self._rounds()))
        for layer in layers:
            self.enter_context(layer.register_forward_pre_hook(self._wait_for, prepend=True))

    def one_round(self) -> Iterator[nn.Module]:
        for layer, units in self.layers.items():
            with _gathered(units):
                yield layer

    def _rounds(self) -> Any:
        while True:
            busy = torch.tensor(int(self.sampling), device=self.device)
            dist.all_reduce(busy)
            if not busy:
                return
            yield from self.one_round()

    def _wait_for(self, layer: nn.Module, inputs: Any) -> None:
        while next(self.turns) is not layer:
            pass

    def __exit__(self, *failure: Any) -> Any:
        self.sampling = False
        if failure[0] is None:  # A rank that has failed must get out to say so.
            for _ in self.turns:
                pass
        return super().__exit__(*failure)


def _units(module: nn.Module, leave_out: Iterable[nn.Module] = ()) -> list[Unit]:
    """In the same order on every rank."""
    modules = [each for _, each in module.named_modules(memo=set(leave_out))]
    weights = (weight for each in modules for weight in each.parameters(recurse=False) if hasattr(weight, "ds_id"))
    return [*(each for each in modules if isinstance(each, FSDPModule)), *dict.fromkeys(weights)]


@contextlib.contextmanager
def _gathered(units: list[Unit]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for unit in units:
            if isinstance(unit, FSDPModule):
                unit.unshard()
                stack.callback(unit.reshard)
        if weights := [unit for unit in units if isinstance(unit, nn.Parameter)]:
            import deepspeed

            stack.enter_context(deepspeed.zero.GatheredParameters(weights))
        yield

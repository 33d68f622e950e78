"""PPO's value model. It is a submodule of the policy, so that one optimizer, strategy and checkpoint serve both."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from trl.trainer.utils import FusedCausalLMOutput

from alignment.models.route import Route
from alignment.models.sharded import trainable
from alignment.models.shared_prefix import backbone_of
from alignment.models.speed import unwrap_adapter

NAME = "value_model"


@dataclass
class ScoresAndValues(FusedCausalLMOutput):
    state_values: Tensor | None = None  # [batch, length]: of the text up to and including each token.


class ValueModel(nn.Module):
    """A linear layer on the last hidden states of its own backbone, or without one on the policy's."""

    def __init__(self, score: nn.Linear, backbone: PreTrainedModel | None = None) -> None:
        super().__init__()
        self.backbone, self.score = backbone, score.requires_grad_(True)
        score.forward = functools.partial(_in_fp32, score)  # type: ignore[method-assign]

    @classmethod
    def head_for(cls, policy: PreTrainedModel, width: int) -> "ValueModel":
        """It starts at 0, so that the first advantages hold no noise and no gradient of it reaches the policy."""
        weight = policy.get_output_embeddings().weight
        score = nn.utils.skip_init(nn.Linear, width, 1, device="cpu" if weight.is_meta else weight.device)
        for parameter in score.parameters():
            nn.init.zeros_(parameter)
        return cls(score)

    def forward(self, ids: Tensor, attended: Tensor, wanted: Tensor, states: Tensor | None) -> Tensor:
        if self.backbone is not None:
            states = self.backbone(input_ids=ids, attention_mask=attended, use_cache=False).last_hidden_state
        assert states is not None
        values = self.score(states[wanted]).squeeze(-1)
        return values.new_zeros(wanted.shape).masked_scatter(wanted, values)

    def follow(self, route: Route | None) -> None:
        """Takes the policy's route, if it was made able to. The policy's switchboard has already fused its layers."""
        if route and (board := getattr(self.backbone, "switchboard", None)):
            board.take(dataclasses.replace(route, fused_layers=False, hub_kernels=False), self.score.weight.device)


def _in_fp32(layer: nn.Linear, states: Tensor) -> Tensor:
    """Advantages are differences of neighbouring values, of which bf16 would leave little."""
    with torch.autocast(states.device.type, enabled=False):
        return F.linear(states.float(), layer.weight.float(), None if layer.bias is None else layer.bias.float())


def install_values(policy: PreTrainedModel, value: ValueModel) -> None:
    """After `install_head`. A scoring call with `values=True` then also gives those of the states around its labels."""
    policy.add_module(NAME, value)
    if value.backbone is not None:
        # FSDP gathers these one at a time, and all else together with the policy's embeddings.
        units = (*(policy._no_split_modules or ()), *(value.backbone._no_split_modules or ()), type(value).__name__)
        policy._no_split_modules = list(dict.fromkeys(units))
    own_forward = policy.forward

    @functools.wraps(own_forward)
    def forward(*args: Any, values: bool = False, **kwargs: Any) -> Any:
        if not values:
            return own_forward(*args, **kwargs)
        with _last_states(policy) if value.backbone is None else contextlib.nullcontext([None]) as states:
            output = own_forward(*args, **kwargs)
        scored = kwargs["labels"] != -100
        wanted = scored | F.pad(scored[:, 1:], (0, 1))
        found = value(kwargs["input_ids"], kwargs["attention_mask"], wanted, states[0])
        return ScoresAndValues(**output, state_values=found)

    policy.forward = forward


@contextlib.contextmanager
def _last_states(policy: PreTrainedModel) -> Iterator[list[Any]]:
    """The first entry is the backbone's output, or the head's input in a model that goes around its backbone."""
    seen: list[Any] = []
    with (
        backbone_of(policy).register_forward_hook(lambda layer, inputs, output: seen.append(output[0])),
        policy.get_output_embeddings().register_forward_pre_hook(lambda layer, inputs: seen.append(inputs[0])),
    ):
        yield seen


def is_value_weight(name: str) -> bool:
    return NAME in name.split(".")


def policy_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """The trainable ones, without a value model's."""
    return {name: weight for name, weight in trainable(model).items() if not is_value_weight(name)}


@contextlib.contextmanager
def without_values(model: nn.Module) -> Iterator[None]:
    """The policy alone, for whatever walks its modules to save or to copy it."""
    policy = unwrap_adapter(getattr(model, "_orig_mod", model))
    if (value := getattr(policy, NAME, None)) is None:
        yield
        return
    delattr(policy, NAME)
    try:
        yield
    finally:
        policy.add_module(NAME, value)

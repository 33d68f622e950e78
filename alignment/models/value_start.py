"""Loads a reward model as the start of a separate value model."""

import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from peft import inject_adapter_in_model
from torch import Tensor, nn
from transformers import PreTrainedModel

from alignment.data.tokenizer import Chat, read_tokenizer
from alignment.models.loading import load_start, lora_config
from alignment.models.shared_prefix import backbone_of
from alignment.models.speed import accelerate_model
from alignment.models.value import ValueModel
from alignment.planning.plan import Plan
from alignment.recipe.origin import Origin
from alignment.recipe.schema import Recipe

# These say nothing about what a backbone computes.
_BESIDE_THE_BACKBONE = {
    "architectures", "id2label", "label2id", "problem_type", "tie_word_embeddings", "_name_or_path", "dtype",
    "use_cache", "transformers_version", "vocab_size", "pad_token_id", "bos_token_id", "eos_token_id",
}  # fmt: skip


def load_value_model(
    recipe: Recipe,
    plan: Plan,
    origin: Origin,
    chat: Chat,
    policy: PreTrainedModel,
    adapting: Callable[[PreTrainedModel], AbstractContextManager[None]],
) -> ValueModel:
    """It trains by the policy's method. A reward run's adapter stays frozen under a new one, as an earlier one does.

    PEFT adds the new one inside `adapting`.
    """
    recipe = dataclasses.replace(recipe, stage="reward")
    # Its table needs rows for the policy's tokens, and for any that its own run added, such as a pad token.
    tokenizer = max(chat.tokenizer, read_tokenizer(*origin.tokenizer_source()), key=len)
    start = load_start(recipe, plan, origin, dataclasses.replace(chat, tokenizer=tokenizer))
    if adapter := lora_config(recipe, start):
        torch.manual_seed(recipe.train.seed + 1)
        adapter.task_type = None  # The head trains in place, and not as a copy.
        with adapting(start.model):
            inject_adapter_in_model(adapter, start.model)
    backbone = backbone_of(start.model)
    # The self-check proves the fast path on the policy, which speaks only for a backbone of the same kind.
    if start.plain_because is None and _settings(start.model) == _settings(policy):
        accelerate_model(backbone, plan.attention, fuse=False)
    return ValueModel(start.model.score, backbone)


def _settings(model: PreTrainedModel) -> dict[str, object]:
    values = model.config.get_text_config().to_dict()
    return {name: value for name, value in values.items() if name not in _BESIDE_THE_BACKBONE}


def share_frozen(value: nn.Module, policy: nn.Module) -> None:
    """Points each frozen weight of the value model at the memory of an equal one in the policy, and so frees its own.

    An adapter may have written rows for new tokens into its base, so weights are compared and not taken on trust.
    """
    theirs = {_plain(name): weight for name, weight in policy.named_parameters()}
    for name, weight in value.named_parameters():
        other = theirs.get(_plain(name))
        if weight.requires_grad or other is None or not _same_bytes(weight, other):
            continue
        # bitsandbytes keeps a second reference to an 8-bit matrix on its parameter.
        for attribute, held in list(vars(weight).items()):
            if isinstance(held, Tensor) and held.data_ptr() == weight.data_ptr():
                setattr(weight, attribute, other.data)
        weight.data = other.data


def _plain(name: str) -> str:
    return name.replace(".base_layer", "")


def _same_bytes(first: Tensor, second: Tensor) -> bool:
    """Packed 4-bit weights pass as floats, some of which are NaN."""
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    return torch.equal(*(each.data.reshape(-1).view(torch.uint8) for each in (first, second)))

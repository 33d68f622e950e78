"""An online step's samples: what is known of each, and their tokens' log-probabilities."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from trl.trainer.utils import FusedCausalLMOutput, pad

from alignment.recipe.schema import Recipe


@dataclass
class Sample:
    prompt: Sequence[int]
    ids: list[int]  # With the terminator, if it stopped.
    stopped: bool = False
    trained: bool = True
    reward: float = 0.0
    kl: float = 0.0  # Its log-probability under the policy, less that under the reference.
    advantage: float = 0.0
    reference: list[float] = field(default_factory=list)  # Each token's log-probability under the reference,
    sampler: list[float] = field(default_factory=list)  # and under vLLM's copy of the policy.
    rewards: dict[str, float] = field(default_factory=dict)  # By name, before they are weighted and added up.


def sample_limit(recipe: Recipe, prompt: Sequence[int]) -> int:
    return min(recipe.online.max_new_tokens, recipe.train.max_length - len(prompt))


def padded(rows: Sequence[Sequence[float]], device: torch.device) -> Tensor:
    return pad([torch.tensor(row) for row in rows]).to(device)


def token_scores(model: nn.Module, samples: list[Sample], device: torch.device, **options: Any) -> FusedCausalLMOutput:
    """Log-probabilities and entropies as [samples, longest sample], with zeros after a sample's end.

    TRL would pad prompts on the left and give no positions, which shifts them in a model such as GPT-2 by an amount
    that depends on the other rows of the micro-batch.
    """
    ids = padded([[*sample.prompt, *sample.ids] for sample in samples], device)
    starts = torch.tensor([[len(sample.prompt)] for sample in samples], device=device)
    lengths = torch.tensor([[len(sample.ids)] for sample in samples], device=device)
    places = torch.arange(ids.shape[1], device=device)
    attended = places < starts + lengths
    labels = ids.masked_fill(~attended | (places < starts), -100)
    output = model(
        input_ids=ids, attention_mask=attended.long(), labels=labels, fused_lm_head=True, use_cache=False, **options
    )
    offsets = places[: max(len(sample.ids) for sample in samples)]
    columns = (starts - 1 + offsets).clamp(max=ids.shape[1] - 2)

    def own(values: Tensor | None) -> Tensor | None:
        return None if values is None else values.gather(1, columns).masked_fill(offsets >= lengths, 0)

    return FusedCausalLMOutput(log_probs=own(output.log_probs), entropy=own(output.entropy), aux_loss=output.aux_loss)

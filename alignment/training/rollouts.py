"""An online step's samples: what is known of each, and their tokens' log-probabilities."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from trl.trainer.utils import pad

from alignment.models.value import ScoresAndValues
from alignment.recipe.schema import Recipe
from alignment.training import ranks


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
    old: list[float] = field(default_factory=list)  # Each token's log-probability before the step's first update.
    # PPO's, for each token or state. `ppo_math` says what those are.
    values: list[float] = field(default_factory=list)
    returns: list[float] = field(default_factory=list)
    token_advantages: list[float] = field(default_factory=list)


def sample_limit(recipe: Recipe, prompt: Sequence[int]) -> int:
    return min(recipe.online.max_new_tokens, recipe.train.max_length - len(prompt))


def of_all_ranks(groups: dict[int, list[Sample]]) -> dict[int, list[Sample]]:
    """Every prompt's samples, in the order of their places in the step. This rank's are not copies."""
    everyone = {place: group for each in ranks.gather(groups) for place, group in each.items()} | groups
    return dict(sorted(everyone.items()))


def padded(rows: Sequence[Sequence[float]], device: torch.device) -> Tensor:
    return pad([torch.tensor(row) for row in rows]).to(device)


def token_scores(model: nn.Module, samples: list[Sample], device: torch.device, **options: Any) -> ScoresAndValues:
    """Log-probabilities and entropies as [samples, longest sample], with zeros after a sample's end.

    With `values=True`, values have one more column, for the state after a sample's last token.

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
    longest = max(len(sample.ids) for sample in samples)

    def own(values: Tensor | None, more: int = 0) -> Tensor | None:
        if values is None:
            return None
        offsets = places[: longest + more]
        columns = (starts - 1 + offsets).clamp(max=values.shape[1] - 1)
        return values.gather(1, columns).masked_fill(offsets >= lengths + more, 0)

    return ScoresAndValues(
        log_probs=own(output.log_probs),
        entropy=own(output.entropy),
        aux_loss=output.aux_loss,
        state_values=own(output.get("state_values"), more=1),
    )


def keep_scores(samples: list[Sample], output: ScoresAndValues) -> None:
    """As those of the policy that drew the samples."""
    assert output.log_probs is not None
    values = [[]] * len(samples) if output.state_values is None else output.state_values.tolist()
    for sample, log_probs, own in zip(samples, output.log_probs.tolist(), values, strict=True):
        sample.old, sample.values = log_probs[: len(sample.ids)], own[: len(sample.ids) + 1]

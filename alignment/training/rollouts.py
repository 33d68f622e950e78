"""An online step's samples: drawing them, and their tokens' log-probabilities."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from trl.trainer.utils import FusedCausalLMOutput, pad

from alignment.models.dora import norms_held
from alignment.models.sampling import Sampling, Wish, sample_plainly, sample_sharing
from alignment.planning.online import cache_room, sampling_bytes
from alignment.planning.plan import Plan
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


def sample_limit(recipe: Recipe, prompt: Sequence[int]) -> int:
    return min(recipe.online.max_new_tokens, recipe.train.max_length - len(prompt))


def sample_here(
    model: PreTrainedModel, wishes: list[Wish], recipe: Recipe, plan: Plan, stop_ids: list[int], fast: bool
) -> list[Sample]:
    online = recipe.online
    sampling = Sampling(stop_ids, online.temperature, online.top_p, online.top_k)
    samples: dict[Wish, Sample] = {}
    draw = sample_sharing if fast else sample_plainly
    with norms_held(model):
        for batch in _batches(model, wishes, recipe, plan):
            for wish, ids in zip(batch, draw(model, batch, sampling), strict=True):
                samples[wish] = Sample(wish.prompt, ids, stopped=ids[-1] in stop_ids)
    return [samples[wish] for wish in wishes]


def _batches(model: PreTrainedModel, wishes: list[Wish], recipe: Recipe, plan: Plan) -> Iterator[list[Wish]]:
    """Whole groups, longest prompt first, as many at a time as the plan has room for."""
    group, room = recipe.online.samples_per_prompt, cache_room(plan.device, plan.capacity_gib)
    width = model.get_input_embeddings().weight.element_size()
    left = sorted(wishes, key=lambda wish: (-len(wish.prompt), wish.seed))
    while left:
        length = len(left[0].prompt) + max(wish.limit for wish in left)
        size = group * max(1, int(room // sampling_bytes(recipe, width, length)))
        yield left[:size]
        left = left[size:]


def sample_with_vllm(engine: Any, wishes: list[Wish], group: int, stop_ids: list[int]) -> list[Sample]:
    """`engine` is TRL's `VLLMGeneration`. Every rank must call this, each with whole groups or none."""
    engine.sync_weights()
    _, drawn, log_probs, *_ = engine.generate([list(wish.prompt) for wish in wishes], None, group)
    samples = []
    for index, (wish, whole) in enumerate(zip(wishes, drawn, strict=True)):
        ids = list(whole[: wish.limit])
        sampler = [torch.nan if top[0] is None else top[0] for top in log_probs[index]] if log_probs else []
        samples.append(Sample(wish.prompt, ids, stopped=ids[-1] in stop_ids, sampler=sampler[: len(ids)]))
    return samples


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

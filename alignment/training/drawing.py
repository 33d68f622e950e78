"""Draws an online step's samples, from the policy itself or from vLLM's copy of it."""

from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedModel

from alignment.models.dora import norms_held
from alignment.models.sampling import Sampling, Wish, sample_plainly, sample_sharing
from alignment.planning.online import cache_room, sampling_bytes
from alignment.planning.plan import Plan
from alignment.recipe.schema import Recipe
from alignment.training.rollouts import Sample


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

"""Draws an online step's samples, from the policy itself or from vLLM's copy of it."""

from typing import Any

import torch
from transformers import PreTrainedModel

from alignment.models.held_weights import weights_held
from alignment.models.sampling import Sampling, Wish, sample_in_batches, sample_sharing
from alignment.planning.online import cache_room
from alignment.planning.plan import Plan
from alignment.recipe.schema import Recipe
from alignment.training.rollouts import Sample


def sample_here(
    model: PreTrainedModel, wishes: list[Wish], recipe: Recipe, plan: Plan, stop_ids: list[int], fast: bool = True
) -> list[Sample]:
    """`fast`: whether the model may be spared `generate`, if it can be."""
    online, room = recipe.online, cache_room(plan.device, plan.capacity_gib)
    sampling = Sampling(stop_ids, online.temperature, online.top_p, online.top_k)
    with weights_held(model, online.max_new_tokens, split=plan.splits_weights):
        drawn = (sample_sharing if fast else sample_in_batches)(model, wishes, sampling, None, room)
    return [Sample(wish.prompt, ids, stopped=ids[-1] in stop_ids) for wish, ids in zip(wishes, drawn, strict=True)]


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

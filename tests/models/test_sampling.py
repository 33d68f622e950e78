"""Whatever shares its batch, and whenever it joins, a sample is that of the model's own forward pass."""

import contextlib
import functools
import random

import pytest
import torch

from alignment.models import live_batch
from alignment.models.live_batch import LiveBatch
from alignment.models.sampling import Sampling, Wish, sample_sharing
from alignment.models.sampling_check import live_options
from alignment.models.speed import accelerate_model
from alignment.models.tiny import tiny_form
from tests.models.test_architectures import FAMILIES, config_values, expected_outcome
from tests.stand_in_gpu import as_gpu
from tests.training.test_online_sampling import one_by_one

# Windows, sinks and experts; a soft cap; latent attention; a gated delta rule; a convolution.
QUICK = ("gpt_oss", "gemma2", "deepseek_v3", "qwen3_5_text", "lfm2")
# Their layers keep a state elsewhere than in transformers' cache.
REJECTED = ()


@functools.cache
def lively(family):
    """As it is drawn, a model barely attends by position."""
    model, generator = tiny_form(config_values(family)).eval(), torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn(weight.shape, generator=generator)
    return model


def accelerated(family):
    model = lively.__wrapped__(family)
    accelerate_model(model)
    return model


def random_wishes(seed, group, opening=0, prompts=5, longest=14):
    numbers = random.Random(seed)
    start = tuple(numbers.choices(range(3, 99), k=opening))
    texts = [start + tuple(numbers.choices(range(3, 6), k=numbers.randint(1, longest))) for _ in range(prompts)]
    asked = [text for text in texts for _ in range(group)]
    return [Wish(text, (seed, n), numbers.randint(1, longest)) for n, text in enumerate(asked)]


def room_for(model, wishes, share):
    batch = LiveBatch(model, 200)
    return share * batch.size(*batch.shelves([live_batch.Group(each.prompt, 1, each.limit) for each in wishes]))


@contextlib.contextmanager
def passes_of(model):
    shapes = []
    with model.get_input_embeddings().register_forward_hook(lambda _, given, __: shapes.append(given[0].shape)):
        yield shapes


def hold_to_own_passes(family, seed, group, opening, share, gpu=False):
    model, wishes = accelerated(family), random_wishes(seed, group, opening, prompts=5 if group == 1 else 3)
    sampling = Sampling(range(0, 4000, 16), temperature=0.2)
    expected = [one_by_one(lively(family), wish, sampling) for wish in wishes]
    with as_gpu() if gpu else contextlib.nullcontext(), torch.no_grad():
        assert (live_options(model) is None) == (family in REJECTED)
        room = 0 if family in REJECTED else room_for(model, wishes, share)
        assert sample_sharing(model, wishes, sampling, room=room) == expected


@pytest.mark.parametrize("family", QUICK)
@pytest.mark.parametrize(("group", "opening", "share"), [(3, 0, 0.8), (1, 0, 0.5), (1, 66, 0.5), (2, 9, 9)])
@pytest.mark.parametrize("gpu", [False, True])
@pytest.mark.sample(8)
def test_samples_are_those_of_the_models_own_passes(family, group, opening, share, gpu):
    hold_to_own_passes(family, group + opening, group, opening, share, gpu)


@pytest.mark.slow
@pytest.mark.parametrize("family", [each for each in FAMILIES if expected_outcome(each, "sft") == "fast"])
def test_every_architecture_on_the_fast_path(family):
    hold_to_own_passes(family, 0, 2, 0, 0.8)

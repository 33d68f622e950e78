"""The sampler draws from the model's own distribution, whatever the batch."""

import numpy as np
import pytest
import torch

from alignment.errors import RunFailed
from alignment.models.sampling import Sampling, Wish, draw, sample_plainly, sample_sharing
from alignment.models.speed import accelerate_model
from tests.training.online_support import stopping_model
from tests.training.test_against_trl import FAMILIES


def streams(count):
    return [np.random.RandomState([7, row]) for row in range(count)]


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (Sampling([]), [1, 2, 0, 3, 4, 10, 0.5]),
        (Sampling([], temperature=0.5), [1, 4, 0, 9, 16, 100, 0.25]),
        (Sampling([], top_k=2), [0, 0, 0, 0, 4, 10, 0]),
        (Sampling([], top_p=0.8), [0, 0, 0, 3, 4, 10, 0]),
    ],
)
def test_tokens_come_as_often_as_they_should(sampling, weights):
    logits = torch.tensor([1, 2, 0, 3, 4, 10, 0.5]).log().expand(20_000, -1)
    counts = draw(logits, streams(1) * 20_000, sampling).bincount(minlength=7).numpy()
    expected = 20_000 * np.array(weights) / sum(weights)
    assert (abs(counts - expected) <= 4 * np.sqrt(expected)).all()


def test_rounding_does_not_change_a_draw_from_a_large_vocabulary():
    logits, noise = torch.randn(2, 100, 50_000, generator=torch.Generator().manual_seed(0))
    assert torch.equal(*(draw(each, streams(100), Sampling([])) for each in (logits, logits + 1e-4 * noise)))


def test_probabilities_that_are_not_finite_stop_the_run():
    with pytest.raises(RunFailed, match="not finite"):
        draw(torch.tensor([[0, torch.nan]]), streams(1), Sampling([]))


@torch.no_grad()
def one_by_one(model, wish, sampling):
    """With no cache, padding or batch."""
    ids, stream = [], np.random.RandomState(list(wish.seed))
    while len(ids) < wish.limit and not set(ids) & set(sampling.stop_ids):
        logits = model(input_ids=torch.tensor([[*wish.prompt, *ids]])).logits[:, -1]
        ids.append(int(draw(logits, [stream], sampling)))
    return ids


@pytest.mark.parametrize("family", FAMILIES)
def test_both_samplers_equal_decoding_one_sample_at_a_time(family):
    model, sampling = stopping_model(family).eval(), Sampling([1, 77], temperature=0.3)
    model.generation_config.repetition_penalty = 5.0
    prompts = [((5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15), 4), ((20,), 9), ((30, 31, 32), 9)]
    wishes = [Wish(prompt, (len(prompt), number), limit) for prompt, limit in prompts for number in range(2)]
    expected = [one_by_one(model, wish, sampling) for wish in wishes]
    assert sample_plainly(model, wishes, sampling) == expected
    accelerate_model(model)
    read = []
    model.get_input_embeddings().register_forward_hook(lambda layer, inputs, output: read.append(inputs[0].shape))
    assert sample_sharing(model, wishes, sampling) == expected
    assert read[:2] == [(1, 1), (1, 11 + 1 + 3)]  # The first pass shows what the model keeps.
    assert sum(rows for rows, _ in read[2:]) == sum(len(ids) - 1 for ids in expected)

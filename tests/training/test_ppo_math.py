"""PPO's advantages, against their definition."""

import numpy as np
import pytest

from alignment.recipe.ppo_schema import Ppo
from alignment.training import ppo_math


def rollout(seed):
    chance = np.random.RandomState(seed)
    lengths = chance.randint(1, 9, chance.randint(2, 7))
    penalties, values = chance.normal(size=(2, len(lengths), lengths.max()))
    return chance.normal(size=len(lengths)), penalties, values, lengths


@pytest.mark.parametrize("seed", range(20))
def test_with_lambda_1_a_return_is_the_rest_of_the_reward_whatever_the_values(seed):
    scores, penalties, values, lengths = rollout(seed)
    targets = ppo_math.targets(scores, penalties, values, lengths, Ppo(lam=1))
    for row, length in enumerate(lengths):
        expected = [scores[row] - penalties[row, place:length].sum() for place in range(targets.states[row])]
        assert targets.returns[row, : targets.states[row]] == pytest.approx(expected)
    perfect = ppo_math.targets(scores, penalties, targets.returns, lengths, Ppo(lam=0.5))
    assert perfect.explained_variance == pytest.approx(1) and np.abs(perfect.advantages).max() < 1e-6


@pytest.mark.parametrize("seed", range(20))
def test_advantages_are_whitened_over_the_step_in_any_order_and_whatever_the_padding_holds(seed):
    scores, penalties, values, lengths = rollout(seed)
    ppo, places = Ppo(gamma=0.9, whiten_rewards=seed % 2 == 0), np.arange(lengths.max())
    found = ppo_math.targets(scores, penalties, values, lengths, ppo).advantages
    counted = found[places < lengths[:, None]]
    assert (counted.mean(), counted.std(ddof=1)) == pytest.approx((0, 1), abs=1e-5)
    assert not found[places >= lengths[:, None]].any()
    penalties[places >= lengths[:, None]], values[places > lengths[:, None]] = 99, 99
    reverse = (each[::-1] for each in (scores, penalties, values, lengths))
    assert ppo_math.targets(*reverse, ppo).advantages[::-1] == pytest.approx(found)


def test_a_lone_token_has_no_advantage():
    targets = ppo_math.targets(np.ones(1), np.zeros((1, 1)), np.zeros((1, 1)), np.ones(1, int), Ppo())
    assert (targets.advantages.tolist(), targets.returns.tolist(), targets.explained_variance) == ([[0]], [[1]], 0)


@pytest.mark.parametrize("seed", range(20))
def test_equal_rewards_give_no_advantage_at_all_from_the_starting_values(seed):
    scores, penalties, _, lengths = rollout(seed)
    scores, zeros = np.full_like(scores, scores[0]), np.zeros_like(penalties)
    values = zeros + ppo_math.shortfall(scores, zeros, zeros, lengths, Ppo())
    targets = ppo_math.targets(scores, zeros, values, lengths, Ppo())
    assert not targets.advantages.any() and targets.returns[0, 0] == values[0, 0]

"""PPO's rewards, advantages and losses, by the formulas of TRL 1.12, the last release that had a PPO trainer.

Arrays are [samples, longest sample]. A *state* is the text before a token, and its value is the reward that is expected
from there on. As in TRL, a sample that is shorter than the step's longest has one more state, after its last token, and
gets its score there. The longest get it on their last token.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from alignment.recipe.ppo_schema import Ppo

_EPSILON = 1e-8  # Under a variance.
_ROUNDING = 1e-12
_LARGEST_KL_ERROR = 0.2  # Of Ziegler et al. (2019), whose controller this is.


@dataclass(frozen=True)
class Targets:
    advantages: np.ndarray  # Whitened.
    returns: np.ndarray
    states: np.ndarray  # How many each sample has.
    explained_variance: float  # Of the returns, by the values that they were computed from.


def token_kl(log_probs: np.ndarray, reference: np.ndarray, estimator: str) -> np.ndarray:
    log_ratio = log_probs - reference
    return log_ratio if estimator == "k1" else np.expm1(-log_ratio) + log_ratio


def targets(scores: np.ndarray, penalties: np.ndarray, values: np.ndarray, lengths: np.ndarray, ppo: Ppo) -> Targets:
    """Generalized advantage estimation over a whole step. `scores` and `lengths` have one entry for each sample."""
    places = np.arange(penalties.shape[1])
    states = np.minimum(lengths + 1, len(places))
    is_token, is_state = places < lengths[:, None], places < states[:, None]
    rewards, values = -penalties * is_token, values * is_state
    rewards[np.arange(len(scores)), states - 1] += scores
    if ppo.whiten_rewards:
        rewards = (whitened(rewards, is_state) + rewards[is_state].mean()) * is_state
    errors = rewards + ppo.gamma * np.pad(values[:, 1:], ((0, 0), (0, 1))) - values
    # Where every reward is the expected one, whitening and Adam would blow rounding up into an update.
    advantages = errors * (np.abs(errors) > _ROUNDING * np.abs(values))
    for place in reversed(places[:-1]):
        advantages[:, place] += ppo.gamma * ppo.lam * advantages[:, place + 1]
    returns = advantages + values
    spread = returns[is_state].var()
    explained = 1 - advantages[is_state].var() / spread if spread else 0.0
    return Targets(whitened(advantages, is_token), returns, states, float(explained))


def shortfall(scores: np.ndarray, penalties: np.ndarray, values: np.ndarray, lengths: np.ndarray, ppo: Ppo) -> float:
    """The constant that these values lack, on average, of the rewards that really followed.

    GAE credits a token with a reply's unexpected reward, times lambda for each token in between. So values that are all
    too low favour short replies, and a reward model's scores have an arbitrary offset.
    """
    found = targets(scores, penalties, values, lengths, replace(ppo, lam=1.0))
    return float((found.returns - values)[np.arange(values.shape[1]) < found.states[:, None]].mean())


def whitened(values: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """With a mean of 0 and a variance of 1 where they count, and 0 elsewhere."""
    variance = values[counted].var(ddof=1) if counted.sum() > 1 else 0.0
    return (values - values[counted].mean()) / np.sqrt(variance + _EPSILON) * counted


def adapted(coefficient: float, kl: float, samples: int, ppo: Ppo) -> float:
    """The next step's KL coefficient, after one of so many samples with this mean KL."""
    if ppo.kl_target is None:
        return coefficient
    error = np.clip(kl / ppo.kl_target - 1, -_LARGEST_KL_ERROR, _LARGEST_KL_ERROR)
    return float(coefficient * (1 + error * samples / ppo.kl_horizon))


def policy_losses(log_ratios: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """Each token's clipped loss, and whether the clipping took its gradient away."""
    ratios = log_ratios.exp()
    plain, clipped = -advantages * ratios, -advantages * ratios.clamp(1 - low, 1 + high)
    return torch.maximum(plain, clipped), clipped > plain


def value_losses(values: Tensor, old: Tensor, returns: Tensor, clip: float | None) -> tuple[Tensor, Tensor]:
    """Likewise for each state."""
    plain = (values - returns).square()
    clipped = plain if clip is None else (values.clamp(old - clip, old + clip) - returns).square()
    return torch.maximum(plain, clipped) / 2, clipped > plain

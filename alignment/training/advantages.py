"""A step's rewards as advantages, by TRL's formulas, and the figures that TRL logs about its samples.

TRL computes these among its own sampling, which deals a step out by the hardware. Arrays are [prompts, samples].
"""

import numpy as np

_EPSILON = 1e-4  # TRL's, under a standard deviation.


def leave_one_out(rewards: np.ndarray, normalize: bool) -> np.ndarray:
    """RLOO: each reward less the mean of the prompt's others."""
    count = rewards.shape[1]
    advantages = _centred(rewards) * count / (count - 1)
    return advantages / (advantages.std(ddof=1) + _EPSILON) if normalize else advantages


def group_relative(rewards: np.ndarray, scale: str) -> np.ndarray:
    """GRPO: each reward less its prompt's mean, over the spread of that `group`, of the whole `batch`, or `none`."""
    if scale == "none":
        return _centred(rewards)
    return _centred(rewards) / (rewards.std(axis=1 if scale == "group" else None, ddof=1, keepdims=True) + _EPSILON)


def _centred(rewards: np.ndarray) -> np.ndarray:
    # Equal rewards must give exactly 0, since Adam would blow a rounding error up into a whole step.
    offsets = rewards - rewards[:, :1]
    return offsets - offsets.mean(axis=1, keepdims=True)


def tied(rewards: np.ndarray) -> np.ndarray:
    """The prompts whose samples all have one reward, and so teach nothing."""
    return np.ptp(rewards, axis=1) == 0


def sample_metrics(name: str, rewards: np.ndarray, lengths: np.ndarray, stopped: np.ndarray) -> dict[str, float]:
    ended = lengths[stopped] if stopped.any() else np.zeros(1)
    metrics = {
        "reward": rewards.mean(),
        "reward_std": rewards.std(ddof=1),
        f"rewards/{name}/mean": rewards.mean(),
        f"rewards/{name}/std": rewards.std(ddof=1),
        "frac_reward_zero_std": tied(rewards).mean(),
        "completions/clipped_ratio": 1 - stopped.mean(),
    }
    for kind, values in (("length", lengths), ("terminated_length", ended)):
        metrics |= {f"completions/{figure}_{kind}": getattr(values, figure)() for figure in ("mean", "min", "max")}
    return {key: float(value) for key, value in metrics.items()}

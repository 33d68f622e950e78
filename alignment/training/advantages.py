"""A step's rewards as advantages, by TRL's formulas, and the figures that TRL logs about its samples.

TRL computes these among its own sampling, which deals a step out by the hardware. Arrays are [prompts, samples].
A NaN is a sample that no reward applied to. It takes no part in any mean or spread, and its advantage is 0.
"""

import numpy as np

_EPSILON = 1e-4  # TRL's, under a standard deviation.


def leave_one_out(rewards: np.ndarray, normalize: bool) -> np.ndarray:
    """RLOO: each reward less the mean of the prompt's others."""
    count = _count(rewards)
    advantages = _centred(rewards) * count / np.where(count > 1, count - 1, np.nan)
    return np.nan_to_num(advantages / (_spread(advantages.reshape(1, -1)) + _EPSILON) if normalize else advantages)


def group_relative(rewards: np.ndarray, scale: str) -> np.ndarray:
    """GRPO: each reward less its prompt's mean, over the spread of that `group`, of the whole `batch`, or `none`."""
    if scale == "none":
        return np.nan_to_num(_centred(rewards))
    spread = _spread(rewards if scale == "group" else rewards.reshape(1, -1))
    return np.nan_to_num(_centred(rewards) / (spread + _EPSILON))


def _count(rewards: np.ndarray) -> np.ndarray:
    return (~np.isnan(rewards)).sum(axis=1, keepdims=True)


def _centred(rewards: np.ndarray) -> np.ndarray:
    # Equal rewards must give exactly 0, since Adam would blow a rounding error up into a whole step.
    offsets = rewards - np.take_along_axis(rewards, np.isnan(rewards).argmin(axis=1, keepdims=True), axis=1)
    return offsets - np.nansum(offsets, axis=1, keepdims=True) / np.maximum(_count(rewards), 1)


def _spread(rewards: np.ndarray) -> np.ndarray:
    """Each row's standard deviation, which is 0 with fewer than two rewards."""
    return np.sqrt(np.nansum(_centred(rewards) ** 2, axis=1, keepdims=True) / np.maximum(_count(rewards) - 1, 1))


def tied(rewards: np.ndarray) -> np.ndarray:
    """The prompts whose samples have no two rewards that differ, and so teach nothing."""
    return ~(np.fmax.reduce(rewards, axis=1) > np.fmin.reduce(rewards, axis=1))


def reward_metrics(name: str, rewards: np.ndarray) -> dict[str, float]:
    """Nothing, for a reward that applied to no sample."""
    if np.isnan(rewards).all():
        return {}
    return {
        f"rewards/{name}/mean": float(np.nanmean(rewards)),
        f"rewards/{name}/std": _spread(rewards.reshape(1, -1)).item(),
    }


def sample_metrics(name: str, rewards: np.ndarray, lengths: np.ndarray, stopped: np.ndarray) -> dict[str, float]:
    """Of a step that has one reward."""
    return step_metrics(rewards, lengths, stopped) | reward_metrics(name, rewards)


def step_metrics(rewards: np.ndarray, lengths: np.ndarray, stopped: np.ndarray) -> dict[str, float]:
    ended = lengths[stopped] if stopped.any() else np.zeros(1)
    metrics = {
        "reward": np.nan if np.isnan(rewards).all() else np.nanmean(rewards),
        "reward_std": _spread(rewards.reshape(1, -1)).item(),
        "frac_reward_zero_std": (tied(rewards) & (_count(rewards)[:, 0] > 1)).mean(),
        "completions/clipped_ratio": 1 - stopped.mean(),
    }
    if rewards.shape[1] == 1:  # A lone sample has nothing to tie with.
        del metrics["frac_reward_zero_std"]
    for kind, values in (("length", lengths), ("terminated_length", ended)):
        metrics |= {f"completions/{figure}_{kind}": getattr(values, figure)() for figure in ("mean", "min", "max")}
    return {key: float(value) for key, value in metrics.items()}

"""The `ppo.*` keys. Epochs, mini-batches and the policy's clipping are `online.*` keys; `loss.beta` weighs the KL."""

from dataclasses import dataclass


@dataclass
class Ppo:
    value: str = "head"  # The value model: a `head` on the policy, or a separate one that starts as the `reward` model.
    value_lr: float | None = None  # Peak learning rate of the value model's own weights. Default: train.lr.
    value_weight: float = 0.1  # Weight of the value loss beside the policy loss.
    value_clip: float | None = 0.2  # How far a step's updates may usefully move a value; null turns this off.
    gamma: float = 1.0  # Discount for each token.
    lam: float = 0.95  # GAE's lambda. Lower relies more on the value model, and 1 uses it only as a baseline.
    kl_target: float | None = None  # Adapt the KL coefficient, from loss.beta, towards this KL in nats a reply.
    kl_horizon: int = 10000  # Samples over which an adaptive coefficient changes by about a fifth at most.
    kl_estimator: str = "k1"  # Of each token's KL: k1, the log-ratio, or k3, which is never negative.
    whiten_rewards: bool = False  # Scale the step's per-token rewards to a variance of 1, keeping their mean.

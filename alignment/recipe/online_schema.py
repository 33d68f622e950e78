"""The `online.*` keys, for rloo, grpo and ppo.

In these stages a row is a prompt: a step takes `train.global_batch` prompts, and trains on its samples of them.
"""

from dataclasses import dataclass
from typing import Any

CLIP = 0.2  # TRL's.


@dataclass
class Online:
    reward: Any = None  # `answer`, `format`, a reward run, a classifier or FILE.py:FUNCTION; or a list: [a,0.2*b].
    reward_label: str | None = None  # The classifier's label that means good, where its name does not say.
    samples_per_prompt: int = 4  # Compared with each other. A step has train.global_batch prompts, each with this many.
    max_new_tokens: int = 256  # Length limit of a sample. With its prompt it also stays within train.max_length.
    temperature: float = 1.0  # Of sampling, and of the log-probabilities that are trained.
    top_p: float = 1.0  # Sample from the likeliest tokens that together have this probability.
    top_k: int = 0  # Sample from this many of the likeliest tokens; 0 is all.
    accept_changed_reward: bool = False  # Resume although the reward's file or weights have changed; a deviation.
    vllm: bool = False  # Sample with vLLM, on the training GPUs unless `vllm_url` is set.
    vllm_memory: float = 0.3  # The share of each training GPU that vLLM takes.
    vllm_url: str | None = None  # The address of a `vllm serve` that runs on other GPUs.
    unstopped_penalty: float | None = None  # Subtracted from the reward of a sample that reaches the length limit.
    gathered_layers: int | None = None  # Under zero3 and fsdp, layers kept whole while sampling; null: as many as fit.
    epochs: int | None = None  # Passes over a step's samples. Default: 1; PPO, 4.
    mini_batches: int | None = None  # Optimizer updates in each pass, each on its share of the prompts. Default: 1.
    clip: float | None = None  # With several updates, a probability ratio is clipped at 1 +/- this. Default: 0.2.
    clip_high: float | None = None  # The upper limit's own distance from 1, as in DAPO. Default: `clip`.
    stop_kl: float | None = None  # End a step's updates once one finds the policy this far moved, in nats a token.

    @property
    def updates(self) -> int:
        """Optimizer updates in a step, at most."""
        return (self.epochs or 1) * (self.mini_batches or 1)

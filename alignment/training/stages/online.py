"""RLOO and GRPO: their advantages, and what each of TRL's losses is given."""

from typing import Any

import numpy as np
from torch import Tensor
from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer

from alignment.recipe.schema import Recipe
from alignment.training import advantages, ranks, rollouts, trl_private
from alignment.training.online_trainer import OnlineTrainer
from alignment.training.rollouts import Sample


class Rloo(OnlineTrainer, trl_private.GivenSamples, RLOOTrainer):
    @staticmethod
    def config_class(max_length: None, **fields: Any) -> RLOOConfig:
        return RLOOConfig(**fields)

    @property
    def penalizes_in_pass(self) -> bool:
        """The KL penalty needs the policy's log-probabilities, and training's forward pass has them for whole groups.

        They take a forward pass of their own where that one is noisy or comes after an update, or where advantages
        look across the step.
        """
        looks_across = self.args.normalize_advantages or self.recipe.online.updates > 1
        return bool(self.recipe.loss.beta) and not self.is_noisy and not looks_across

    def remember(self, passes: list[list[Sample]]) -> None:
        if not self.recipe.loss.beta or self.penalizes_in_pass:
            super().remember(passes)
            return
        self.score_as_drawn(passes)
        for samples in passes:
            _measure_kl(samples, [sample.old for sample in samples])

    def advantages(self, rewards: np.ndarray, kl: np.ndarray) -> np.ndarray:
        clipped = rewards.clip(*self.args.reward_clip_range) if self.args.reward_clip_range else rewards
        return advantages.leave_one_out(clipped - self.recipe.loss.beta * kl, self.args.normalize_advantages)

    def loss_inputs(self, samples: list[Sample], log_probs: Tensor) -> dict[str, Any]:
        # In a step's only update the samples are this very policy's, and other scores would put noise into the ratio.
        old = (
            log_probs
            if self.recipe.online.updates == 1
            else rollouts.padded([s.old for s in samples], log_probs.device)
        )
        inputs = {"old_logps": old.sum(1) * log_probs.new_tensor([sample.trained for sample in samples])}
        if self.penalizes_in_pass:
            _measure_kl(samples, log_probs.tolist())
            # A sample that no reward applies to stays out of the baseline.
            own = [np.nan if np.isnan(sample.reward) else sample.kl for sample in samples]
            kl = np.reshape(own, (-1, self.recipe.online.samples_per_prompt))
            penalties = self.recipe.loss.beta * advantages.leave_one_out(kl, normalize=False).ravel()
            inputs["advantages"] = log_probs.new_tensor([sample.advantage for sample in samples] - penalties)
        return inputs

    def step_metrics(self) -> dict[str, float]:
        own = [(sample.kl, len(sample.ids) * sample.trained) for sample in self.samples]
        kl, tokens = np.sum([figures for each in ranks.gather(own) for figures in each], axis=0).tolist()
        return super().step_metrics() | ({"kl": kl / max(1, tokens)} if self.recipe.loss.beta else {})


def _measure_kl(samples: list[Sample], log_probs: list[list[float]]) -> None:
    for sample, values in zip(samples, log_probs, strict=True):
        sample.kl = (sum(values) - sum(sample.reference)) * sample.trained


class _PassMean(trl_private.GivenSamples, GRPOTrainer):
    def compute_loss(self, *args: Any, **kwargs: Any) -> Tensor:
        """TRL divides this loss by the number of micro-batches, where `StepTrainer` weights each by its share."""
        return super().compute_loss(*args, **kwargs) * self.current_gradient_accumulation_steps


class Grpo(OnlineTrainer, _PassMean):
    def __init__(self, recipe: Recipe, *args: Any, **kwargs: Any) -> None:
        super().__init__(recipe, *args, **kwargs)
        if self.args.loss_type in ("dapo", "bnpo", "cispo", "vespo"):
            self.loss_unit = "scored_tokens"  # type: ignore[misc]
        if self.args.importance_sampling_level == "token":
            clipped = ("cispo_clip_ratio", *(f"clip_ratio/{side}_mean" for side in ("low", "high", "region")))
            self.metric_units = self.metric_units | dict.fromkeys(clipped, "scored_tokens")  # type: ignore[misc]

    @staticmethod
    def config_class(max_length: None, **fields: Any) -> GRPOConfig:
        return GRPOConfig(**fields)

    @classmethod
    def config_fields(cls, recipe: Recipe, summary: dict[str, Any], flatten: bool) -> dict[str, Any]:
        return super().config_fields(recipe, summary, flatten) | {"loss_type": recipe.loss_types[0]}

    def advantages(self, rewards: np.ndarray, kl: np.ndarray) -> np.ndarray:
        return advantages.group_relative(rewards, self.args.scale_rewards)

    def loss_inputs(self, samples: list[Sample], log_probs: Tensor) -> dict[str, Any]:
        tokens = sum(len(sample.ids) for sample in samples if sample.trained)
        # TRL takes this to count the tokens of every rank and micro-batch, and divides it back.
        spread = self.accelerator.num_processes * self.args.steps_per_generation
        inputs: dict[str, Any] = {"num_items_in_batch": log_probs.new_tensor(tokens * spread)}
        if self.recipe.loss.beta:
            inputs["ref_per_token_logps"] = rollouts.padded([s.reference for s in samples], log_probs.device)
        if self.recipe.online.updates > 1:
            inputs["old_per_token_logps"] = rollouts.padded([s.old for s in samples], log_probs.device)
        if self.recipe.online.vllm:
            inputs["sampling_per_token_logps"] = rollouts.padded([s.sampler for s in samples], log_probs.device)
        return inputs

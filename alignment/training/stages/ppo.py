"""PPO: a value model, per-token rewards and advantages, and the clipped losses.

TRL has no PPO trainer any more. Its RLOO trainer serves for the adapter, the router loss and vLLM, and
`tests/training/test_ppo_against_trl.py` holds the rest to the last release that had one.
"""

import contextlib
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from trl import RLOOConfig, RLOOTrainer

from alignment.data.tokenizer import Chat
from alignment.judging.value_source import value_origin
from alignment.models.loading import release_memory
from alignment.models.route import route_of
from alignment.models.sharded import full_shape
from alignment.models.shared_prefix import backbone_of
from alignment.models.speed import unwrap_adapter
from alignment.models.value import ValueModel, install_values, without_values
from alignment.models.value_start import load_value_model, share_frozen
from alignment.planning.plan import Plan
from alignment.recipe.schema import Recipe
from alignment.recipe.value import is_separate, may_share_base, starts_as_the_reward
from alignment.training import ppo_math, rollouts, trl_private
from alignment.training.online_trainer import OnlineTrainer
from alignment.training.rollouts import Sample
from alignment.training.trainer import Row

_OF_TOKENS = ("loss/policy_avg", "policy/clipfrac_avg", "val/ratio")
_OF_STATES = ("loss/value_avg", "val/clipfrac_avg")


class Ppo(OnlineTrainer, trl_private.GivenSamples, RLOOTrainer):
    loss_unit = "scored_tokens"
    metric_units = (
        OnlineTrainer.metric_units | dict.fromkeys(_OF_TOKENS, "scored_tokens") | dict.fromkeys(_OF_STATES, "states")
    )

    def __init__(self, recipe: Recipe, plan: Plan, *args: Any, chat: Chat, **trl_arguments: Any) -> None:
        # It comes before the reward model, so that the copy of a shared base is gone when that one loads.
        self.value = _value_model(recipe, plan, chat, trl_arguments["model"])
        super().__init__(recipe, plan, *args, chat=chat, **trl_arguments)

    @staticmethod
    def config_class(max_length: None, **fields: Any) -> RLOOConfig:
        return RLOOConfig(**fields)

    @classmethod
    def config_fields(cls, recipe: Recipe, summary: dict[str, Any], flatten: bool) -> dict[str, Any]:
        group = max(2, recipe.online.samples_per_prompt)  # RLOO's config refuses 1.
        sizes = {"num_generations": group, "per_device_train_batch_size": group}
        return super().config_fields(recipe, summary, flatten) | sizes

    def add_parts(self) -> list[nn.Module]:
        install_values(unwrap_adapter(self.model), self.value)
        return [self.value]

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        optimizer = super().create_optimizer(*args, **kwargs)
        if rate := self.recipe.ppo.value_lr:
            own = set(self.value.parameters())
            for group in list(optimizer.param_groups):
                if moved := [each for each in group["params"] if each in own]:
                    group["params"] = [each for each in group["params"] if each not in own]
                    optimizer.add_param_group(group | {"params": moved, "lr": rate})
        return optimizer

    # A step's samples.

    def sample(self, step: int, rows: list[Row]) -> list[Sample]:
        with without_values(self.model) if self.recipe.online.vllm else contextlib.nullcontext():
            return super().sample(step, rows)

    def scores(self, model: nn.Module, samples: list[Sample], **options: Any) -> Any:
        self.value.follow(route_of(unwrap_adapter(self.model)))
        return super().scores(model, samples, **{"values": torch.is_grad_enabled()} | options)

    def remember(self, passes: list[list[Sample]]) -> None:
        self.score_as_drawn(passes, values=True)

    def judge(self, step: int, groups: dict[int, list[Sample]]) -> int:
        samples = [sample for group in rollouts.of_all_ranks(groups).values() for sample in group]
        # All of a step's samples are compared with each other, through the whitening and the value model.
        rewards, trained = (np.array([[getattr(each, name) for each in samples]]) for name in ("reward", "trained"))
        self.check_for_signal(step, rewards, trained)
        self.sample_metrics = self.rewards.figures(groups)
        if samples := [sample for sample in samples if sample.trained]:
            self.sample_metrics |= self._give_targets(samples)
        return max(1, sum(len(sample.ids) for sample in samples))

    def _give_targets(self, samples: list[Sample]) -> dict[str, float]:
        """Returns their figures, by TRL's names."""
        ppo, coefficient = self.recipe.ppo, self.carried.get("kl_coefficient", self.recipe.loss.beta)
        scores, lengths = np.array([each.reward for each in samples]), np.array([len(each.ids) for each in samples])

        def table(rows: list[list[float]]) -> np.ndarray:
            return np.array([[*row, *[0.0] * lengths.max()][: lengths.max()] for row in rows])

        old = table([each.old for each in samples])
        kl = ppo_math.token_kl(old, table([each.reference or each.old for each in samples]), ppo.kl_estimator)
        values = table([each.values for each in samples])
        if "value_offset" not in self.carried:
            offset = ppo_math.shortfall(scores, coefficient * kl, values, lengths, ppo)
            self.carried["value_offset"] = 0.0 if starts_as_the_reward(self.recipe) else offset
        offset = self.carried["value_offset"]
        targets = ppo_math.targets(scores, coefficient * kl, values + offset, lengths, ppo)
        for row, sample in enumerate(samples):
            sample.token_advantages = targets.advantages[row, : len(sample.ids)].tolist()
            sample.returns = (targets.returns[row, : targets.states[row]] - offset).tolist()
        mean_kl = float(kl.sum(1).mean())
        self.carried["kl_coefficient"] = ppo_math.adapted(coefficient, mean_kl, len(samples), ppo)
        of_kl = {
            "kl": float(kl.sum() / lengths.sum()),
            "objective/kl": mean_kl,
            "objective/kl_coef": coefficient,
            "objective/non_score_reward": -coefficient * mean_kl,
            "objective/rlhf_reward": float(scores.mean()) - coefficient * mean_kl,
        }
        figures = {"objective/entropy": float(-old.sum(1).mean()), "val/explained_variance": targets.explained_variance}
        return figures | (of_kl if self.recipe.loss.beta else {})

    # Micro-batches.

    def sample_counts(self, samples: list[Sample]) -> dict[str, float]:
        return super().sample_counts(samples) | {"states": sum(len(sample.returns) for sample in samples) or 1e-9}

    def loss_of(
        self, samples: list[Sample], output: Any, trained: Tensor, totals: dict[str, int]
    ) -> tuple[Tensor, dict[str, float]]:
        ppo = self.recipe.ppo

        def table(name: str, like: Tensor) -> tuple[Tensor, Tensor]:
            """The samples' lists of that name, and where they have an entry."""
            rows, width = [getattr(sample, name) for sample in samples], like.shape[1]
            values = like.new_tensor([[*row, *[0.0] * (width - len(row))] for row in rows])
            return values, torch.arange(width, device=like.device) < like.new_tensor([[len(row)] for row in rows])

        log_probs, values = output.log_probs.float(), output.state_values
        (advantages, is_token), (returns, is_state) = table("token_advantages", log_probs), table("returns", values)
        log_ratios = (log_probs - table("old", log_probs)[0]).masked_fill(~is_token, 0)
        policy, policy_clipped = ppo_math.policy_losses(log_ratios, advantages, self.epsilon_low, self.epsilon_high)
        value, value_clipped = ppo_math.value_losses(values, table("values", values)[0], returns, ppo.value_clip)
        tokens, states = is_token.sum().clamp(min=1), is_state.sum().clamp(min=1)
        # The two losses are means over different things, and the micro-batch is weighted by its tokens.
        exchange = totals.get("scored_tokens", 1) / totals.get("states", 1)
        loss = (policy.sum() + ppo.value_weight * exchange * (value * is_state).sum()) / tokens
        of_tokens = dict(zip(_OF_TOKENS, (policy, policy_clipped, log_ratios.exp()), strict=True))
        metrics = {name: (each * is_token).sum() / tokens for name, each in of_tokens.items()}
        metrics["entropy"] = (output.entropy * is_token).sum() / tokens
        for name, each in zip(_OF_STATES, (value, value_clipped), strict=True):
            metrics[name] = (each * is_state).sum() / states
        if weight := trl_private.router_loss_weight(self):
            loss, metrics["aux_loss"] = loss + weight * output.aux_loss, output.aux_loss
        return loss, dict(zip(metrics, torch.stack(list(metrics.values())).tolist(), strict=True))


def _value_model(recipe: Recipe, plan: Plan, chat: Chat, policy: PreTrainedModel) -> ValueModel:
    if not is_separate(recipe):
        return ValueModel.head_for(policy, full_shape(policy.get_output_embeddings().weight)[1])
    origin = value_origin(recipe, chat)
    value = load_value_model(recipe, plan, origin, chat, policy, trl_private.whole_token_tables)
    if may_share_base(recipe, plan.sharding):
        share_frozen(value.backbone, backbone_of(policy))
        release_memory()
    return value

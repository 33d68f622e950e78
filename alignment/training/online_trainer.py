"""What the online stages share: sample from the policy, reward the samples, and train on them.

A row is a prompt, and its samples stay together in one micro-batch, where they share its computation. Each sample is
seeded by its step and its place in it, and advantages are taken over the whole step, so neither knows the hardware.
"""

import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from alignment.data.tokenizer import Chat
from alignment.errors import UserError
from alignment.models.attention_kernels import without_cudnn
from alignment.models.sampling import Wish
from alignment.models.speed import unwrap_adapter
from alignment.planning.earlier_run import VLLM_AFTER_ADAPTER
from alignment.planning.plan import Plan
from alignment.recipe.online_schema import CLIP
from alignment.recipe.schema import Recipe
from alignment.training import drawing, ranks, rollouts, split_sampling, strategy, trl_private, updates
from alignment.training.metrics import combined
from alignment.training.packing import Size, pack
from alignment.training.rollouts import Sample
from alignment.training.sample_trainer import DRIFT, SampleTrainer
from alignment.training.starting_policy import StartingPolicy
from alignment.training.step_rewards import StepRewards, by_place
from alignment.training.trainer import Row

_VALIDATION_STEP = 2**32 - 1  # For the seeds of its samples. No run takes that step.


class OnlineTrainer(SampleTrainer):
    def __init__(self, recipe: Recipe, plan: Plan, *args: Any, chat: Chat, **trl_arguments: Any) -> None:
        online, config = recipe.online, trl_arguments["args"]
        # The planner has refused a local adapter already, but it reads none from the Hub.
        if online.vllm and any(hasattr(layer, "earlier_down") for layer in trl_arguments["model"].modules()):
            raise UserError(VLLM_AFTER_ADAPTER)
        if online.vllm and chat.new_ids:
            raise UserError(
                "vLLM builds its model from the starting folder, which lacks this template's new tokens. Train them "
                "with sft and start from that run's `alignment export`, or set online.vllm=false."
            )
        self.chat, self.samples, self.sample_metrics = chat, list[Sample](), dict[str, float]()
        with strategy.loading_whole():
            self.rewards = StepRewards(recipe, plan, chat)
        # TRL reads these two when it starts vLLM: the tokens to stop at, and the groups that it may be given at once.
        config.generation_kwargs = {"stop_token_ids": chat.stop_ids} if online.vllm else None
        config.steps_per_generation = plan.micro_batch * plan.accumulation
        super().__init__(recipe, plan, *args, reward_funcs=self.rewards.give, **trl_arguments)
        self.current_gradient_accumulation_steps = plan.accumulation
        self.starting_policy = StartingPolicy(lambda: strategy.drop_gathered(self))
        if recipe.loss.beta:
            self.add_callback(self.starting_policy)

    @classmethod
    def config_fields(cls, recipe: Recipe, summary: dict[str, Any], flatten: bool) -> dict[str, Any]:
        online = recipe.online
        return {
            "beta": recipe.loss.beta,
            "num_generations": online.samples_per_prompt,
            # TRL wants whole groups. Micro-batches are sized by the plan, not by this field.
            "per_device_train_batch_size": online.samples_per_prompt,
            "max_completion_length": online.max_new_tokens,
            "temperature": online.temperature,
            "top_p": online.top_p,
            "top_k": online.top_k,
            "disable_dropout": False,
            "epsilon": online.clip or CLIP,
            "epsilon_high": online.clip_high,
            "use_vllm": online.vllm,
            "vllm_mode": "server" if online.vllm_url else "colocate",
            "vllm_server_base_url": online.vllm_url,
            "vllm_gpu_memory_utilization": online.vllm_memory,
            "vllm_max_model_length": recipe.train.max_length,
        }

    # What each stage defines.

    def compare(self, passes: list[list[Sample]]) -> None:
        """Give this rank's samples what the stage needs of the reference."""
        with self.starting_policy.in_place():
            for samples in passes:
                for sample, values in zip(samples, self.log_probs(samples), strict=True):
                    sample.reference = values

    def remember(self, passes: list[list[Sample]]) -> None:
        """Give them what the stage needs of the policy that drew them, before any update moves it."""
        # In one mini-batch that has no noise, the first update's own forward pass serves.
        if self.recipe.online.updates > 1 and (self.is_noisy or (self.recipe.online.mini_batches or 1) > 1):
            self.score_as_drawn(passes)

    def advantages(self, rewards: np.ndarray, kl: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    # A step's samples.

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with without_cudnn():  # Micro-batches of samples are not padded to round lengths.
            return super().train(*args, **kwargs)

    def step_batches(self, step: int) -> list[dict[str, Any]]:
        # The loader may run ahead of the weights, so it only keeps time.
        return [{"step": step}] * self.plan.accumulation

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        step = super().get_batch_samples(epoch_iterator, num_batches, device)[0][0]["step"]
        rows = [row | {"place": place} for place, row in enumerate(self.step_rows(step))]
        hand, size = self.dealt(rows, by_rows=True)[ranks.rank()], self.recipe.online.samples_per_prompt
        own = [row for rows_of_pass in hand for row in rows_of_pass]
        self.model.eval()
        samples = self.samples = self.sample(step, own)
        self.reward(own, samples, step)
        groups = {row["place"]: samples[index * size : (index + 1) * size] for index, row in enumerate(own)}
        passes = [[sample for row in rows_of_pass for sample in groups[row["place"]]] for rows_of_pass in hand]
        if budget := self.budget():  # Prompts were dealt out before their samples' lengths were known.
            drawn = list(groups.values())
            sizes = [Size.of(len(group[0].prompt), [len(sample.ids) for sample in group]) for group in drawn]
            passes = [[sample for index in indices for sample in drawn[index]] for indices in pack(sizes, budget)]
            passes = self.with_fillers(passes, max(ranks.gather(len(passes))))
        if self.recipe.loss.beta:
            self.compare(passes)
        self.remember(passes)
        self.judge(step, groups)
        if self.recipe.online.updates == 1:
            return self.micro_batches(passes), None
        # Any rank can train on any samples, so each mini-batch is dealt out evenly, whoever drew it.
        groups, planned = rollouts.of_all_ranks(groups), []
        for epoch, places in updates.mini_batches(self.recipe, step, len(rows)):
            hand = self.dealt([rows[place] | {"samples": groups[place]} for place in places])[ranks.rank()]
            passes = [[sample for row in rows_of_pass for sample in row["samples"]] for rows_of_pass in hand]
            planned.append(self.micro_batches(passes, is_repeat=epoch > 0))
        return [{"updates": planned}], None

    def training_step(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Tensor:
        if "updates" not in inputs:
            return super().training_step(model, inputs, *args, **kwargs)
        self.sample_metrics["updates"] = self._passes_seen = 0
        return updates.take(self, model, inputs["updates"], self._may_update_again)

    def _may_update_again(self) -> bool:
        """Not once an update has found the policy further than online.stop_kl from where the step began."""
        self.sample_metrics["updates"] += 1
        if (limit := self.recipe.online.stop_kl) is None:
            return True
        own, self._passes_seen = self._passes[self._passes_seen :], len(self._passes)
        passes = [({DRIFT: metrics[DRIFT]}, counts) for each in ranks.gather(own) for metrics, counts in each]
        return combined(passes, self.metric_units).get(DRIFT, 0) <= limit

    def sample(self, step: int, rows: list[Row]) -> list[Sample]:
        recipe, size = self.recipe, self.recipe.online.samples_per_prompt
        wishes = [
            Wish(prompt, (recipe.train.seed, step, row["place"], number), rollouts.sample_limit(recipe, prompt))
            for row, prompt in ((row, tuple(row["prompt_ids"])) for row in rows)
            for number in range(size)
        ]
        if recipe.online.vllm:
            strategy.drop_gathered(self)
            samples = drawing.sample_with_vllm(trl_private.vllm_engine(self), wishes, size, self.chat.stop_ids)
        else:
            model = unwrap_adapter(self.accelerator.unwrap_model(self.model, keep_torch_compile=False))
            with split_sampling.readable(self), self.accelerator.autocast():
                samples = drawing.sample_here(model, wishes, recipe, self.plan, self.chat.stop_ids)
        for sample in samples:
            sample.trained = sample.stopped or not self.args.mask_truncated_completions
        return samples

    def reward(self, rows: list[Row], samples: list[Sample], step: int | None = None) -> None:
        self.rewards.follow(self.state, self.rows)
        with strategy.loading_whole():
            self.rewards.give(rows, samples, step)

    def judge(self, step: int, groups: dict[int, list[Sample]]) -> int:
        """Give this rank's samples their advantages. Returns what the whole step's loss is a mean over."""
        own = {place: [(s.reward, s.kl, len(s.ids), s.trained) for s in groups[place]] for place in groups}
        rewards, kl, lengths, trained = by_place(own)
        self.check_for_signal(step, rewards, trained)
        self.sample_metrics = self.rewards.figures(groups)
        values = self.advantages(rewards, kl)
        for place, group in groups.items():
            for sample, value in zip(group, values[place].tolist(), strict=True):
                sample.advantage = value
        return rewards.size if self.loss_unit == "samples" else max(1, int((lengths * trained).sum()))

    def check_for_signal(self, step: int, rewards: np.ndarray, trained: np.ndarray) -> None:
        self.rewards.check_for_signal(step, rewards, trained, self.schedule, self.carried)

    def validate(self, rows: list[Row]) -> dict[str, float]:
        """Samples as a step does, and with the same random numbers every time, so that only the policy differs."""
        size, own = self.recipe.online.samples_per_prompt, {}
        rows = [row | {"place": place} for place, row in enumerate(rows)]
        states = random.getstate(), np.random.get_state()  # A reward function may draw from these.
        for start in range(0, len(rows), self.schedule.batch):
            hand = self.dealt(rows[start : start + self.schedule.batch], by_rows=True)[ranks.rank()]
            asked = [row for rows_of_pass in hand for row in rows_of_pass]
            samples = self.sample(_VALIDATION_STEP, asked)
            self.reward(asked, samples)
            for index, row in enumerate(asked):
                own[row["place"]] = samples[index * size :][:size]
        random.setstate(states[0])
        np.random.set_state(states[1])
        return self.rewards.figures(own)

    def step_metrics(self) -> dict[str, float]:
        return super().step_metrics() | self.sample_metrics

"""Rewards an online step's samples, reports on the rewards, and ends a run in which they never differ."""

import itertools
import math
from collections import defaultdict
from typing import Any

import numpy as np

from alignment.data import gold
from alignment.data.tokenizer import Chat
from alignment.errors import RunFailed
from alignment.judging.prompts import Prompt
from alignment.judging.replies import ReplyReader
from alignment.judging.weighted import WeightedRewards
from alignment.planning.plan import Plan
from alignment.recipe.rewards import rewards_of
from alignment.recipe.schema import Recipe
from alignment.training import advantages, ranks
from alignment.training.batching import Schedule
from alignment.training.rollouts import Sample

# A sparse reward may rightly tie for a while. One that has tied for this many steps and prompts is taken to be stuck.
TIED_STEPS, TIED_PROMPTS = 10, 256


class StepRewards:
    def __init__(self, recipe: Recipe, plan: Plan, chat: Chat) -> None:
        self.recipe, self.chat, self._reader = recipe, chat, ReplyReader(chat)
        self.rewards = WeightedRewards(rewards_of(recipe), plan.device, plan.precision, recipe.commits)
        self._columns: list[str] | None = None

    def follow(self, state: Any, all_rows: Any) -> None:
        """Give functions the trainer's state, and columns that do not depend on which rows a rank is dealt."""
        if self._columns is None:
            self._columns = gold.column_names(all_rows["columns"])
        self.rewards.tell(state, self._columns)

    def give(self, rows: list[dict[str, Any]], samples: list[Sample], step: int | None = None) -> None:
        """`samples` are this rank's, a prompt's together and in the order of `rows`. `step`: None in validation."""
        if not rows:
            return
        online = self.recipe.online
        prompts = [each for row in rows for each in [Prompt.of(row, self.chat.raw)] * online.samples_per_prompt]
        replies: list[str] = [
            self._reader.read(each, sample.ids) for each, sample in zip(prompts, samples, strict=True)
        ]
        scores = self.rewards.score(prompts, replies)
        for index, (sample, total) in enumerate(zip(samples, self.rewards.total(scores).tolist(), strict=True)):
            sample.rewards = {name: float(values[index]) for name, values in scores.items()}
            sample.reward = total - (0 if sample.stopped else online.unstopped_penalty or 0)
            sample.trained = sample.trained and not math.isnan(total)

    def figures(self, groups: dict[int, list[Sample]]) -> dict[str, float]:
        """Of all ranks' samples. `groups` holds this rank's, by their prompt's place in the step."""
        names = list(self.rewards.weights)
        rewards, lengths, stopped, *parts = by_place(
            {at: [(s.reward, len(s.ids), s.stopped, *map(s.rewards.get, names)) for s in groups[at]] for at in groups}
        )
        figures = advantages.step_metrics(rewards, lengths, stopped.astype(bool))
        for name, part in zip(names, parts, strict=True):
            figures |= advantages.reward_metrics(name, part)
        logged = defaultdict(list)
        for name, value in itertools.chain(*ranks.gather(self.rewards.take_logged())):
            # Under a name of the trainer's own, such as `loss`, it would mislead the guards and the report.
            logged[f"logged/{name}"].append(value)
        return figures | {name: float(np.mean(values)) for name, values in sorted(logged.items())}

    def check_for_signal(
        self, step: int, rewards: np.ndarray, trained: np.ndarray, schedule: Schedule, carried: dict[str, Any]
    ) -> None:
        """Each row of `rewards` holds samples that are compared with each other."""
        varied = ~advantages.tied(rewards)
        carried["had_signal"] = carried.get("had_signal") or bool(trained[varied].any())
        patience = min(schedule.steps, max(TIED_STEPS, math.ceil(TIED_PROMPTS / schedule.batch)))
        if carried["had_signal"] or step + 1 < patience:
            return
        last = np.fmax.reduce(rewards, axis=None)
        compared = "each prompt" if len(rewards) > 1 else "each step"
        cause, cure = (
            f"online.reward gave all samples of {compared} the same reward (last {last:g})",
            "Check the reward on a few replies, give partial credit, or raise online.max_new_tokens, "
            "online.temperature or online.samples_per_prompt.",
        )
        if np.isnan(rewards).all():
            cause = f"online.reward gave no two samples of {compared} different rewards, and last returned None for all"
            cure = "None means that a reward does not apply to a row. Return a number for a wrong answer."
        elif varied.any():
            cause = "no sample with a reward of its own has ended, and trl.mask_truncated_completions leaves them out"
            cure = "Raise online.max_new_tokens, or remove that setting."
        if not self.recipe.smoke:
            raise RunFailed(f"Nothing is learned: in {step + 1} step(s), {cause}. {cure}")
        ranks.say(f"In this rehearsal, {cause}. That may be only because its model is random.")


def by_place(own: dict[int, Any]) -> np.ndarray:
    """From the figures of this rank's samples, by their prompt's place, to all ranks' as [figure, prompt, sample]."""
    figures = {place: group for each in ranks.gather(own) for place, group in each.items()}
    return np.moveaxis(np.array([figures[place] for place in sorted(figures)]), -1, 0)

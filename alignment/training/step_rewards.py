"""Rewards an online step's samples, reports on the rewards, and ends a run in which they never differ."""

import math
from typing import Any

import numpy as np

from alignment.data.tokenizer import Chat
from alignment.errors import RunFailed
from alignment.judging.prompts import Prompt
from alignment.judging.rewarding import reward_name
from alignment.judging.scorers import load_scorer
from alignment.planning.plan import Plan
from alignment.recipe.schema import Recipe
from alignment.training import advantages, ranks
from alignment.training.batching import Schedule
from alignment.training.rollouts import Sample

# A sparse reward may rightly tie for a while. One that has tied for this many steps and prompts is taken to be stuck.
TIED_STEPS, TIED_PROMPTS = 10, 256


class StepRewards:
    def __init__(self, recipe: Recipe, plan: Plan, chat: Chat) -> None:
        online = recipe.online
        assert online.reward is not None, "a recipe without one is refused before it gets here"
        self.recipe, self.chat = recipe, chat
        self.scorer = load_scorer(online.reward, online.reward_label, plan.device, plan.precision, "online.reward")

    def give(self, rows: list[dict[str, Any]], samples: list[Sample], step: int | None = None) -> None:
        """`samples` are this rank's, a prompt's together and in the order of `rows`. `step`: None in validation."""
        if not rows:
            return
        online = self.recipe.online
        prompts = [Prompt.of(row, self.chat.raw) for row in rows for _ in range(online.samples_per_prompt)]
        scores = self.scorer.score(prompts, [self.chat.reply_text(sample.prompt, sample.ids) for sample in samples])
        for sample, score in zip(samples, scores, strict=True):
            sample.rewards = {reward_name(str(online.reward)): score}
            sample.reward = score - (0 if sample.stopped else online.unstopped_penalty or 0)

    def figures(self, groups: dict[int, list[Sample]]) -> dict[str, float]:
        """Of all ranks' samples. `groups` holds this rank's, by their prompt's place in the step."""
        rewards, lengths, stopped = by_place(
            {at: [(s.reward, len(s.ids), s.stopped) for s in groups[at]] for at in groups}
        )
        name = reward_name(str(self.recipe.online.reward))
        return advantages.sample_metrics(name, rewards, lengths, stopped.astype(bool))

    def check_for_signal(
        self, step: int, rewards: np.ndarray, trained: np.ndarray, schedule: Schedule, carried: dict[str, Any]
    ) -> None:
        """Each row of `rewards` holds samples that are compared with each other."""
        varied = ~advantages.tied(rewards)
        carried["had_signal"] = carried.get("had_signal") or bool(trained[varied].any())
        patience = min(schedule.steps, max(TIED_STEPS, math.ceil(TIED_PROMPTS / schedule.batch)))
        if carried["had_signal"] or step + 1 < patience:
            return
        cause, cure = (
            f"online.reward gave all samples of each prompt the same reward (last {rewards[0, 0]:g})",
            "Check the reward on a few replies, give partial credit, or raise online.max_new_tokens, "
            "online.temperature or online.samples_per_prompt.",
        )
        if varied.any():
            cause = "no sample with a reward of its own has ended, and trl.mask_truncated_completions leaves them out"
            cure = "Raise online.max_new_tokens, or remove that setting."
        if not self.recipe.smoke:
            raise RunFailed(f"Nothing is learned: in {step + 1} step(s), {cause}. {cure}")
        ranks.say(f"In this rehearsal, {cause}. That may be only because its model is random.")


def by_place(own: dict[int, Any]) -> np.ndarray:
    """From the figures of this rank's samples, by their prompt's place, to all ranks' as [figure, prompt, sample]."""
    figures = {place: group for each in ranks.gather(own) for place, group in each.items()}
    return np.moveaxis(np.array([figures[place] for place in sorted(figures)]), -1, 0)

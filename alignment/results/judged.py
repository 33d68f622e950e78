"""What a run's rewards and its judge say of the two models' replies."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from alignment.data import gold
from alignment.data.prepare import open_prepared
from alignment.errors import RunFailed, UserError
from alignment.judging.functions import finished_state
from alignment.judging.judge import Judge, score_groups
from alignment.judging.prompts import Prompt
from alignment.judging.rewarding import pinned_rewards
from alignment.judging.weighted import WeightedRewards
from alignment.models.loading import release_memory
from alignment.planning.plan import Plan
from alignment.recipe.commits import commit_key
from alignment.recipe.eval_schema import Eval
from alignment.recipe.rewards import Reward
from alignment.recipe.schema import Recipe
from alignment.results import bootstrap, verdict
from alignment.results.bootstrap import Bootstrap, Figure, share_positive
from alignment.results.display import counted
from alignment.results.held_out import prompt_hash
from alignment.runs import Run


@dataclasses.dataclass
class Judged:
    run: Run
    recipe: Recipe
    plan: Plan
    prompts: list[Prompt]
    replies: list[dict[str, Any]]  # As eval.json has them. Each is given its scores.
    figures: dict[str, Figure] = dataclasses.field(default_factory=dict)
    observations: dict[str, bootstrap.Observations] = dataclasses.field(default_factory=dict)
    evidence: list[verdict.Evidence] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    more: dict[str, Any] = dataclasses.field(default_factory=dict)

    def score(self, groups: list[list[str]]) -> None:
        """`groups` has each prompt's reply from before and from after training."""
        if self.recipe.is_online and (rewards := pinned_rewards(self.run, self.recipe)):
            with self._judging("online.reward"):
                self._reward(rewards, groups)
        if self.recipe.eval.judge:
            with self._judging("eval.judge"):
                self._judge(self.recipe.eval, groups)

    @contextlib.contextmanager
    def _judging(self, key: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A judge is someone else's model, and nothing that it does may cost the rest.
            said = str(error).strip().partition("\n")[0].rstrip(".")
            fault = (
                f"{said}." if isinstance(error, UserError | RunFailed) else f"It raised {type(error).__name__}: {said}."
            )
            self.more["judge_error"] = fault
            self.notes.append(f"{key} is left out. {fault} `alignment eval` tries again.")
        release_memory()

    def _commits(self) -> dict[str, str]:
        return self.recipe.commits | self.run.record().get("commits", {})

    def _for_functions(self) -> tuple[Any, list[str]]:
        """The trainer's last state, and the columns that a function was given in training."""
        trained_on = open_prepared(self.run.data).train["columns"] if self.run.record().get("reward") else []
        return finished_state(self.run.record().get("steps") or 1), gold.column_names(trained_on)

    def _reward(self, rewards: list[Reward], groups: list[list[str]]) -> None:
        weighted = WeightedRewards(rewards, self.plan.device, self.plan.precision, self._commits())
        weighted.tell(*self._for_functions())
        scores = {name: np.array(score_groups(each, self.prompts, groups)) for name, each in weighted.scorers.items()}
        total = weighted.total(scores)
        self._keep_scores(total)
        if count := self._add_scores("reward", "Training reward", total):
            self.evidence.append(verdict.Evidence("the reward on held-out prompts", self.figures["reward"], count))
        if count < len(total):
            self.notes.append(f"No reward applies to {len(total) - count} of the {len(total)} prompts.")
        if len(rewards) > 1 or rewards[0].weight != 1:
            for each in rewards:
                label = f"Reward: {each.name}, weight {each.weight:g}"
                self._add_scores(f"rewards/{each.name}", label, scores[each.name])

    def _judge(self, settings: Eval, groups: list[list[str]]) -> None:
        sees = sum(bool(prompt.marks) for prompt in self.prompts)
        judge = Judge(
            settings, self.plan.device, self.plan.precision, "eval.judge", commits := self._commits(), sees > 0
        )
        judge.tell(*self._for_functions())
        scores = np.array(judge.rank(self.prompts, groups))
        if not (judged := ~np.isnan(scores).any(axis=1)).any():
            why = "No prompt was judged in both orders." if judge.endpoint else "It applies to no held-out prompt."
            raise RunFailed(" ".join([why, *judge.notes()]))
        if missing := (~judged).sum():
            self.notes.append(f"{missing} of {len(judged)} prompts were not judged, and are left out of the win rate.")
        self.notes += judge.notes()
        if sees and (blindness := judge.blindness):
            self.more["judge_sees_images"] = False
            self.notes.append(
                f"The judge {blindness}, so it judged the {counted(sees, 'prompt')} with images by text alone. "
                "An endpoint, a reward run of a model that sees images, or a function that reads `images` sees them."
            )
        if not judge.endpoint:
            self._keep_scores(scores)
            self._add_scores("judge_score", "Judge's score", scores)
        elif judge.endpoint.rubric:
            self.more["judge_rubric"] = judge.endpoint.rubric
        label, margins = "Win rate over the start", (scores[:, 1] - scores[:, 0])[judged]
        self.figures["win_rate"] = Bootstrap(range(len(margins))).figure(label, share_positive(margins), 0.5)
        self._observe("win_rate", "share", bootstrap.wins(margins), judged)
        self.evidence.append(verdict.Evidence("the judge's win rate", self.figures["win_rate"], len(margins)))
        self.more["judge"] = judge.name
        if commit := commits.get(commit_key(str(settings.judge), None)):
            self.more["judge_commit"] = commit

    def _keep_scores(self, scores: np.ndarray) -> None:
        for reply, (old, new) in zip(self.replies, scores.tolist(), strict=True):
            if not np.isnan([old, new]).any():
                reply |= {"score_before": old, "score_after": new}

    def _add_scores(self, name: str, label: str, scores: np.ndarray) -> int:
        """`scores` are [prompt, before and after]. Returns the number of prompts that have both, and so count."""
        before, after = scores[kept := ~np.isnan(scores).any(axis=1)].T
        if kept.any():
            kind = bootstrap.kind_of_scores(after, before)
            self.figures[name] = Bootstrap(range(len(after))).figure(
                label, *map(bootstrap.STATISTICS[kind], (after, before))
            )
            self._observe(name, kind, after, kept)
        return len(after)

    def _observe(self, name: str, kind: str, values: np.ndarray, kept: np.ndarray | None = None) -> None:
        """`values` has one for each reply, or for each that `kept` marks."""
        prompts = [prompt_hash(each.turns) for row, each in enumerate(self.prompts) if kept is None or kept[row]]
        self.observations[name] = bootstrap.observations(self.figures[name].label, kind, prompts, values)

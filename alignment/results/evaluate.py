"""The evaluation: a saved model against the one that it started from, on held-out prompts.

It runs in one process, with one model loaded at a time and in batches of its own, so its figures do not depend on how
the run was spread over devices.
"""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import torch

from alignment.data.tokenizer import Chat
from alignment.errors import RunFailed
from alignment.inputs import stored_chat, stored_inputs
from alignment.judging.replies import ReplyReader
from alignment.judging.specs import is_reward_model
from alignment.models.scoring import Answer
from alignment.paths import cache_dir
from alignment.planning.plan import Plan
from alignment.recipe.origin import Origin, resolve_origin
from alignment.recipe.quantization import base_quantization
from alignment.recipe.schema import Recipe
from alignment.results import behaviour, bootstrap, label_metrics, verdict
from alignment.results.benchmarks import add_benchmarks
from alignment.results.bootstrap import Figure
from alignment.results.evaluation_text import evaluation_text
from alignment.results.generation import Generation
from alignment.results.held_out import HeldOut, hold_out_own
from alignment.results.judged import Judged
from alignment.results.policy import BATCH_TOKENS, Policy, in_batches
from alignment.results.replies import Drawn, Replies
from alignment.results.sampling import Reply
from alignment.results.skills.check import Skills, SkillsCheck
from alignment.results.thumbnails import name_of
from alignment.results.tower_cache import TowerCache, tower_cache
from alignment.runs import Run, write_json
from alignment.specs import Rows
from alignment.training import ranks
from alignment.training.reference import reference_folder, reference_log_probs

__all__ = ["BATCH_TOKENS", "evaluate", "evaluation_text", "measure"]

_UNCHECKED = "General skills were not checked (eval.skills=false), so the verdict did not look at what training cost."
_REHEARSAL = (
    "This was a rehearsal on random weights: the command runs from start to finish, and its figures and replies mean "
    "nothing. Leave out smoke=true to train."
)


def evaluate(run: Run, recipe: Recipe, plan: Plan) -> dict[str, Any]:
    """The closing evaluation. Writes eval.json and returns its content."""
    inputs = stored_inputs(run)
    result = measure(run, recipe, plan, hold_out_own(run, recipe, inputs.chat, inputs.data))
    write_json(run.eval_file, result)
    return result


def measure(run: Run, recipe: Recipe, plan: Plan, held: HeldOut, model: Path | None = None) -> dict[str, Any]:
    """Of `model`, which is by default the run's own. A judge that fails is left out, and named under `judge_error`."""
    try:
        with contextlib.ExitStack() as stack:
            evaluation = _Evaluation(run, recipe, plan, held, model or run.model)
            if held.pictures is not None:
                evaluation.cache = stack.enter_context(tower_cache(run, recipe, closing=model is None))
            result = evaluation.result()
        add_benchmarks(result, run, recipe, plan, model or run.model)
        return result
    except torch.OutOfMemoryError:
        skipped = "the model does not fit on one node, even with layers offloaded to its RAM"
    reason = f"There is no evaluation: {skipped}. Run `alignment eval` on a larger machine."
    return {"stage": recipe.stage, "rows": 0, "skipped": skipped, "verdict": "inconclusive", "reason": reason}


class _Evaluation:
    def __init__(self, run: Run, recipe: Recipe, plan: Plan, held: HeldOut, model: Path) -> None:
        self.run, self.recipe, self.plan, self.held, self.model = run, recipe, plan, held, model
        self.limit = held.reply_limit(recipe) if held.prompts else 0
        self.figures: dict[str, Figure] = {}
        self.observations: dict[str, bootstrap.Observations] = {}
        self.evidence: list[verdict.Evidence] = []
        self.flags: list[behaviour.Flag] = []
        self.replies: list[dict[str, Any]] = []
        self.notes = list(held.notes)
        self.more: dict[str, Any] = {"judge": None, "skills": None}
        self.skills: Skills | None = None
        self.cache = TowerCache()

    def result(self) -> dict[str, Any]:
        recipe, held = self.recipe, self.held
        lacking = "no rows were held out; data.eval_fraction holds some out"
        if held.rows:
            lacking = "no replies were scored" if recipe.is_online else "the held-out rows are all of one class"
        sound = self._compare()
        word, reason = verdict.decide(self.evidence, self.flags, len(self.replies), lacking, self.skills)
        if not sound:
            word, reason = "worse", "The trained model's outputs are not finite. Lower train.lr."
        elif recipe.smoke:
            word, reason = "inconclusive", _REHEARSAL
        else:
            unchecked = None if recipe.eval.skills or recipe.stage_spec.is_scorer else _UNCHECKED
            reason = " ".join(filter(None, [reason, verdict.length_caveat(self.figures), unchecked]))
        flat: dict[str, float | None] = {
            name: figure.value for name, figure in self.figures.items() if name != "skills"
        }
        flat |= {f"{name}_before": self.figures[name].before for name in flat if self.figures[name].before is not None}
        measured = verdict.measured(recipe.stage, self.more["judge"], len(self.replies), "skills" in self.figures)
        return {
            "stage": recipe.stage,
            "verdict": word,
            "reason": reason,
            **({"rehearsal": True} if recipe.smoke and sound else {}),
            "measured": measured if held.rows else "",
            "rows": held.rows,
            "prompts": len(self.replies),
            "data_digest": held.digest,
            **flat,
            "figures": {name: dataclasses.asdict(figure) for name, figure in self.figures.items()},
            "flags": [flag.text for flag in self.flags],
            "notes": self.notes,
            **self.more,
            "replies": self.replies[: recipe.eval.samples],
            "all_replies": self.replies,
            "observations": self.observations,
        }

    def _compare(self) -> bool:
        """Returns whether the trained model's outputs are numbers at all."""
        run, recipe, held = self.run, self.recipe, self.held
        checks_skills = recipe.eval.skills and not recipe.stage_spec.is_scorer
        if not (held.rows or checks_skills):
            return True
        chat, answers = stored_chat(run), held.labelled.answers if held.labelled else []
        trained = self._policy("trained", resolve_origin(str(self.model)), chat)
        start = self._policy("start", run.checked_origin(), chat)
        check = SkillsCheck(recipe, chat, start.origin, self.limit) if checks_skills else None

        after = trained.score_all(answers)
        if not np.isfinite(after).all():
            return False
        replies = Replies(held.prompts, recipe.train.seed, self.limit, self._generation(trained))
        try:
            new, skills_after = replies.draw(trained), check.ask(trained) if check else []
        except RunFailed:
            return False
        new_by_trained = replies.log_probs(trained, new)
        trained.unload()
        if not np.isfinite(new_by_trained).all():
            return False

        before, old = self._start_scores(start, answers), replies.draw(start)
        old_by_start, new_by_start = replies.log_probs(start, old), replies.log_probs(start, new)
        sampled = behaviour.Sampled(old.unbiased, new.unbiased, old_by_start, new_by_start, new_by_trained)
        if check:
            cache = cache_dir("skills") / f"{self._start_folder(start).name}.json"
            self.skills = check.outcome(check.ask(start, cache), skills_after)
        start.unload()

        target = held.target
        if held.labelled:
            self._weigh_labels(held.labelled, after, before)
            if target and before is not None:
                target = dataclasses.replace(target, surprise=-before.sum() / held.labelled.lengths.sum())
        if self.skills:
            self._weigh_skills(self.skills)
        if held.prompts:
            self._weigh_behaviour(sampled, old, new, target, start_replies=chat.stop_ids[0] not in chat.new_ids)
            self._judge_replies(old.shown, new.shown, replies.generation, ReplyReader(chat))
        return True

    def _policy(self, who: str, origin: Origin, chat: Chat) -> Policy:
        return Policy(self.recipe, self.plan, origin, chat, self.held.pictures, self.cache.of(who))

    def _generation(self, trained: Policy) -> Generation:
        """Both models answer by the same settings, so that only their weights differ."""
        temperature = self.recipe.eval.temperature
        return trained.own_generation() if temperature is None and self.held.prompts else Generation(temperature or 0)

    def _start_folder(self, start: Policy, images: str | None = None) -> Path:
        quantization = base_quantization(self.recipe, start.origin, self.plan.precision)
        weights, vocabulary = self.run.record()["weights"], len(start.chat.tokenizer)
        return reference_folder(weights, quantization, vocabulary, self.plan, images=images)

    def _start_scores(self, start: Policy, answers: list[Answer]) -> np.ndarray | None:
        if self.recipe.stage_spec.is_scorer:
            return start.score_all(answers) if is_reward_model(start.origin) else None
        if not answers:
            return None
        folder = self._start_folder(start, None if start.pictures is None else start.chat.vision.fingerprint)
        with ranks.alone():
            known = reference_log_probs(lambda: in_batches(answers), start.score, folder)
        return np.array([known[answer.key] for answer in answers])

    def _weigh_labels(self, labelled: label_metrics.Labelled, after: np.ndarray, before: np.ndarray | None) -> None:
        self.figures |= label_metrics.fit_figures(labelled, after, before, self.recipe.loss)
        self.observations |= label_metrics.fit_observations(labelled, after, before, self.recipe.loss)
        prompts = labelled.bootstrap().prompts
        if self.recipe.stage_spec.rows == Rows.LABELLED:
            # A class of a few rows decides the figure, however large the other is.
            prompts = min(prompts, 2 * int(min(labelled.good.sum(), (~labelled.good).sum())))
        if "loss" in self.figures:
            self.evidence.append(verdict.Evidence("held-out loss", self.figures["loss"], prompts, lower_is_better=True))
        elif "accuracy" in self.figures:
            self.evidence.append(verdict.Evidence("held-out preference accuracy", self.figures["accuracy"], prompts))
        if self.recipe.stage_spec.is_scorer:
            self.more["calibration"] = label_metrics.calibration(after)
            if self.recipe.eval.judge:
                self.notes.append("A reward model writes no replies, so eval.judge was not asked.")

    def _weigh_skills(self, skills: Skills) -> None:
        self.notes += skills.notes()
        if skills.looked:
            self.figures["skills"], self.observations["skills"] = skills.figure, skills.observations()
            self.more["skills"] = skills.record()

    def _weigh_behaviour(
        self, sampled: behaviour.Sampled, old: Drawn, new: Drawn, target: behaviour.Target | None, start_replies: bool
    ) -> None:
        """`start_replies`: the starting model knows how a reply ends, so its greedy ones are fit to compare with."""
        self.figures |= behaviour.behaviour_figures(sampled)
        self.flags = behaviour.flags(self.recipe.stage, self.figures, sampled, target, self.limit)
        if new.shown is not new.unbiased:
            self.figures |= behaviour.reply_figures(old.shown, new.shown)
            seen = (
                behaviour.shown_flags(self.figures, old.shown, new.shown, target, self.limit) if start_replies else []
            )
            self.flags = behaviour.merged(seen, self.flags)
            if self.figures["repetition"].value >= behaviour.LOOPS and not self.flags:
                self.notes.append(
                    "The replies repeat themselves with these generation settings, and not when sampled at temperature "
                    "1. Nothing shows that training caused that. Serve the model with sampling or a repetition penalty."
                )
        if target and not target.stops_within(self.limit):
            self.notes.append(
                f"Failure to stop was not judged, since many good answers outlast the limit of {self.limit} tokens "
                "(eval.max_new_tokens) or were cut to length."
            )

    def _judge_replies(
        self, before: list[Reply], after: list[Reply], generation: Generation, reader: ReplyReader
    ) -> None:
        recipe = self.recipe
        self.more |= {
            "max_new_tokens": self.limit,
            "temperature": generation.temperature,
            "generation": {"temperature": generation.temperature, **generation.settings},
            "generation_text": str(generation),
        }
        for prompt, old, new in zip(self.held.prompts, before, after, strict=True):
            stops = {"stopped_before": old.stopped, "stopped_after": new.stopped}
            images = {"images": list(map(name_of, prompt.marks))} if prompt.marks else {}
            self.replies.append({"prompt": prompt.text, **images, "before": old.text, "after": new.text, **stops})
        if recipe.smoke:
            return
        groups: list[list[str]] = [
            [reader.read(prompt, reply.ids) for reply in both]
            for prompt, *both in zip(self.held.prompts, before, after, strict=True)
        ]
        judged = Judged(self.run, recipe, self.plan, self.held.prompts, self.replies)
        judged.score(groups)
        self.figures |= judged.figures
        self.observations |= judged.observations
        self.evidence += judged.evidence
        self.notes += judged.notes
        self.more |= judged.more

"""Which held-out rows a run is validated on and how often, and which are left for its verdict.

All of it follows from the recipe and the data, so it is the same on any hardware and after a resume.
"""

import bisect
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from alignment.data.lengths import counted_lengths
from alignment.data.prepare import Prepared
from alignment.errors import UserError
from alignment.planning import costs
from alignment.recipe import validation
from alignment.recipe.schema import Recipe
from alignment.runs import Run

TIMES, FEWEST_TIMES = 10, 3
FEWEST_ROWS, FEWEST_ROWS_ASKED, MOST_ROWS = 8, 64, 1000
FEWEST_TO_CHOOSE = 5  # Prompts.
# Of the training's arithmetic. It leaves room below a tenth for micro-batches that are less full than a step's.
_SHARE = 0.07


@dataclass(frozen=True)
class ValidationPlan:
    rows: tuple[int, ...] = ()  # Indices into the held-out rows. With none, there is no validation.
    prompts: int = 0  # How many those rows have,
    held_prompts: int = 0  # and how many are held out in all.
    every: int = 1
    steps: int = 1  # Of the run. Its last is validated too.

    @property
    def times(self) -> int:
        return math.ceil(self.steps / self.every)

    def is_due(self, step: int) -> bool:
        return bool(self.rows) and (step % self.every == 0 or step == self.steps)


def plan_validation(recipe: Recipe, data: Prepared) -> ValidationPlan:
    train, every = recipe.train, validation.asked_steps(recipe)
    steps = costs.steps(recipe, len(data.train)) or 1
    if every == 0 or not len(data.eval):
        return ValidationPlan()
    prompts = _prompts_of_rows(data)
    held = len(set().union(*prompts))
    asked = bool(every or train.eval_rows or validation.chooses(recipe))
    affordable, at_start = _affordable_rows(recipe, data, steps), 1 + recipe.stage_spec.reference
    # Sampling for a few prompts takes as long as for a step's.
    least_cost = train.global_batch if recipe.is_online else 1
    fewest = max(FEWEST_ROWS_ASKED if asked else FEWEST_ROWS, least_cost)
    wanted = train.eval_rows or min(max(int(affordable / (TIMES + at_start)), fewest), MOST_ROWS)
    rows = _first_rows(prompts, train.seed, held // 2)[:wanted]
    passes = int(affordable / max(len(rows), least_cost))
    times = TIMES if asked else min(max(passes - at_start, FEWEST_TIMES), TIMES)
    used = len(set().union(*(prompts[index] for index in rows)))
    return ValidationPlan(tuple(rows), used, held, every or math.ceil(steps / times), steps)


def check_plan(recipe: Recipe, data: Prepared) -> None:
    """Refuses keys that this run's rows and steps cannot honour."""
    steps = costs.steps(recipe, len(data.train)) or 1
    per_epoch = math.ceil(len(data.train) / recipe.train.global_batch)
    kept = validation.kept_steps(recipe, steps, per_epoch)
    if recipe.train.keep_models and not recipe.smoke:
        if not kept:
            raise UserError(
                f"train.keep_models=epoch would keep nothing: an epoch is {per_epoch} steps, and this run ends after "
                f"{steps}. List the steps to keep, or remove it."
            )
        if max(kept) > steps:
            raise UserError(f"train.keep_models has step {max(kept)}, and this run ends at step {steps}. Remove it.")
    if not validation.chooses(recipe):
        return
    plan, key = plan_validation(recipe, data), validation.choosing_key(recipe)
    if plan.prompts < (1 if recipe.smoke else FEWEST_TO_CHOOSE):
        cure = "Hold out more with data.eval_rows=N or data.eval_fraction, or give data.eval_path"
        if recipe.train.eval_rows == len(plan.rows):
            cure = "Raise train.eval_rows"
        raise UserError(
            f"{key} needs at least {FEWEST_TO_CHOOSE} prompts to validate on, and this run has {plan.prompts}. "
            f"Validation takes at most half of the held-out prompts ({plan.held_prompts} here), and leaves the rest "
            f"for the verdict. {cure}."
        )
    by_accuracy = validation.selecting_figure(recipe) == validation.ACCURACY
    if by_accuracy and "label" in data.eval.column_names and len(set(data.eval[list(plan.rows)]["label"])) < 2:
        raise UserError(
            f"train.select_by=accuracy needs good and bad answers, and the {len(plan.rows)} validation rows are all "
            "of one class. Hold out more rows, or use train.select_by=loss."
        )


def verdict_rows(run: Run, data: Prepared, model: Path | None = None) -> np.ndarray | None:
    """Marks the run's own held-out rows that had no part in choosing `model`. None where that is all of them.

    Any model but the run's own was picked by someone who could see the validation curve.
    """
    record = run.record()
    validated = record.get("validation")
    picked = model is not None and model.resolve() != run.model
    if not validated or not (validated["chose"] or run.recipe().eval.tuned or picked):
        return None
    prompts = _prompts_of_rows(data)
    rows = _first_rows(prompts, run.recipe().train.seed, validated["prompts"])
    seen = set().union(*(prompts[index] for index in rows))
    return np.array([seen.isdisjoint(own) for own in prompts], dtype=bool)


def _affordable_rows(recipe: Recipe, data: Prepared, steps: int) -> float:
    """How many held-out rows a whole run can score, repeats included."""
    epochs = steps / math.ceil(len(data.train) / recipe.train.global_batch)
    train, held = (each.prompts + each.answers.sum(1) for each in map(counted_lengths, (data.train, data.eval)))
    stage = recipe.stage_spec
    if recipe.is_online:
        return _SHARE * epochs * len(train)
    # In forward passes. A backward pass costs at least one, unless it ends near the top of the model.
    forward = 1 + stage.scores_mismatched
    step = forward + (not recipe.method_spec.trains_chosen)
    return _SHARE * (step / forward * epochs + stage.reference * min(epochs, 1)) * train.sum() / held.mean()


def _first_rows(prompts: list[list[bytes]], seed: int, most_prompts: int) -> list[int]:
    """The rows of so many prompts, in a seeded order in which the rows of one prompt follow each other."""
    distinct = dict.fromkeys(own[0] for own in prompts)
    places = dict(zip(distinct, np.random.RandomState([seed, 0, 1]).permutation(len(distinct)), strict=True))
    rows, seen = [], set()
    for index in sorted(range(len(prompts)), key=lambda index: places[prompts[index][0]]):
        seen.update(prompts[index])
        if len(seen) > most_prompts:
            break
        rows.append(index)
    return rows


def _prompts_of_rows(data: Prepared) -> list[list[bytes]]:
    """For each held-out row, what its prompt has in common with the same prompt elsewhere. A packed row has several."""
    table = data.eval.data.table
    if "prompt_ids" in table.column_names:
        return [[ids.values.to_numpy().tobytes()] for ids in table["prompt_ids"]]
    # A conversation does not say where its prompt ends. It belongs to the shortest stored prompt that it opens with.
    openings: list[bytes] = []
    kind = np.int32 if data.images is None else np.int64  # That of the rows, whose bytes are compared.
    for opening in sorted(np.array(each["prompt_ids"], dtype=kind).tobytes() for each in data.held_prompts() or []):
        if not openings or not opening.startswith(openings[-1]):
            openings.append(opening)

    def of_row(ids: np.ndarray, lengths: list[int]) -> Iterator[bytes]:
        for document in np.split(ids, list(itertools.accumulate(lengths[:-1]))):
            place = bisect.bisect_right(openings, whole := document.tobytes())
            yield openings[place - 1] if place and whole.startswith(openings[place - 1]) else whole

    lengths = table["seq_lengths"].to_pylist() if "seq_lengths" in table.column_names else [[]] * len(table)
    return [list(of_row(ids.values.to_numpy(), own)) for ids, own in zip(table["input_ids"], lengths, strict=True)]

"""`alignment eval`: the evaluation again, perhaps of another step, with other settings, a judge, or other data."""

import contextlib
import dataclasses
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from alignment.data.prepare import Prepared, prepare
from alignment.data.tokenizer import Chat
from alignment.data.validation_rows import verdict_rows
from alignment.errors import RunFailed, UserError
from alignment.inputs import stored_chat, stored_inputs
from alignment.judging.judge import check_judge
from alignment.judging.rewarding import pin_judge
from alignment.recipe import overrides
from alignment.recipe.data_schema import check_data
from alignment.recipe.eval_schema import check_eval
from alignment.recipe.groups import Groups
from alignment.recipe.image_schema import check_images
from alignment.recipe.layering import data_layer
from alignment.recipe.schema import Recipe
from alignment.recipe.typed import merged, nested, to_recipe
from alignment.results.benchmarks import check_tasks
from alignment.results.evaluate import measure
from alignment.results.findings import measured_benchmarks
from alignment.results.held_out import HeldOut, StoredPrompts, hold_out, hold_out_own
from alignment.results.label_metrics import Labelled
from alignment.results.report import write_report
from alignment.results.subject import Subject, Where, subject_at
from alignment.runs import Run, write_json


def evaluate_again(
    run: Where, typed: list[str], config_dirs: tuple[str, ...] = (), start: Where | None = None
) -> tuple[dict[str, Any], Path]:
    """The result, and its file. Only the run's own model on the run's own data replaces eval.json."""
    own = [text for text in typed if re.match(r"(?i)[+~\s]*(eval|data|images\.(download|max_pixels))\b", text)]
    subject = subject_at(run, [text for text in typed if text not in own], start)
    run = subject.run
    if not subject.address.checkpoint:
        subject.origin()  # An adapter whose base has changed is refused before any data is read.
    recipe, other_data = _asked(run, overrides.parse(own), Groups(config_dirs))
    recipe.commits = recipe.commits | run.record().get("commits", {})
    check_judge(recipe.eval, commits=recipe.commits)
    check_tasks(recipe)
    run.checked_origin()
    held, notes = (_rows_of_run if subject.has_run else _rows_given)(subject, recipe, other_data)
    plan, model, file = subject.plan(), subject.model(), subject.eval_file(held.digest if other_data else None)
    with _writing(subject):
        run.folder.mkdir(parents=True, exist_ok=True)
    result = measure(run, recipe, plan, held, model)
    if (fault := result.get("judge_error") or result.get("skipped")) and not measured_benchmarks(result):
        raise RunFailed(f"Nothing was evaluated: {fault.rstrip('.')}.")
    result["notes"] += notes
    if subject.step is not None:
        result |= {"step": subject.step, "model": str(model.relative_to(run.folder))}
    elif not subject.has_run:
        result |= {"model": str(model), "start": run.origin().adapter or run.origin().base}
    with _writing(subject):
        write_json(file, result)
        if subject.has_run and result.get("judge_commit"):
            pin_judge(run, recipe)
        if subject.has_run and not other_data:
            write_report(run)
    return result, file


@contextlib.contextmanager
def _writing(subject: Subject) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cure = "Evaluate a copy of it" if subject.has_run else "Run this from another folder"
        raise UserError(f"Cannot write to '{subject.run.folder}': {error.strerror}. {cure}.") from None


def _rows_of_run(subject: Subject, recipe: Recipe, other_data: bool) -> tuple[HeldOut, list[str]]:
    """With the notes that go with them."""
    inputs, notes = stored_inputs(subject.run), list[str]()
    if subject.step is not None:
        notes.append(f"This is the model of step {subject.step:,}. The run's own verdict is left as it is.")
    if not other_data:
        return hold_out_own(subject.run, recipe, inputs.chat, inputs.data, subject.address.model), notes
    data = prepare(recipe, inputs.chat, evaluating=True)
    usable = _unseen(recipe, inputs.chat, data, inputs.data.train)
    if not usable.all():
        notes.append(f"{(~usable).sum()} rows were left out, since their prompts were trained on.")
    if (free := verdict_rows(subject.run, inputs.data, subject.address.model)) is not None:
        chose = usable & ~_unseen(recipe, inputs.chat, data, inputs.data.eval.select(np.flatnonzero(~free)))
        notes += [f"{chose.sum()} rows were left out, since their prompts had a part in choosing this model."] * any(
            chose
        )
        usable &= ~chose
    if not usable.any():
        used = "trained" if free is None else "trained or chosen"
        raise UserError(f"The model was {used} on every prompt of that data. Give data that it has not seen.")
    return hold_out(recipe, inputs.chat, data, usable), notes


def _rows_given(subject: Subject, recipe: Recipe, has_data: bool) -> tuple[HeldOut, list[str]]:
    """For a model folder, which has none of its own."""
    if has_data:
        chat = stored_chat(subject.run)
        note = "A model folder does not say what it was trained on, so any such rows in this data count too."
        return hold_out(recipe, chat, prepare(recipe, chat, evaluating=True)), [note]
    # Benchmarks and the skills check bring their own questions. A judge has nothing to judge without prompts.
    if recipe.stage_spec.is_scorer or not (recipe.eval.tasks or (recipe.eval.skills and not recipe.eval.judge)):
        raise UserError(
            f"'{subject.address.model}' has no run, and so no held-out rows. Give rows with data.path=FILE_OR_ID, or "
            "give the run that it was exported from."
        )
    return HeldOut(0, None, [], None, ""), ["A model folder has no held-out rows. data.path=FILE_OR_ID gives it some."]


def _asked(run: Run, values: dict[str, Any], groups: Groups) -> tuple[Recipe, bool]:
    choice = values.pop("data") if isinstance(values.get("data"), str) else None
    layer = merged(data_layer(groups, groups.spelled("data", choice)) if choice else {}, nested(values))
    changes = to_recipe({name: layer[name] for name in ("eval", "data", "images") if name in layer})
    recipe = run.recipe()
    typed = layer.get("eval", {})
    if "judge" in typed:
        recipe.eval.judge_label = recipe.eval.judge_model = None
    recipe.eval = dataclasses.replace(recipe.eval, **{name: getattr(changes.eval, name) for name in typed})
    check_eval(recipe.eval)
    # Only how other rows' images are fetched and admitted. The rest decides what the model sees, and is the run's.
    admitted = {name: getattr(changes.images, name) for name in layer.get("images", {})}
    recipe.images = dataclasses.replace(recipe.images, **admitted)
    check_images(recipe.images)
    if "data" in layer:
        if not (changes.data.path or changes.data.mix):
            raise UserError(
                "The run's own rows are fixed. To evaluate on others, give data.path=FILE_OR_ID or data=NAME."
            )
        # Prompts are shaped as they were in training, unless the user says otherwise.
        kept = {name: getattr(recipe.data, name) for name in ("system", "overlong") if name not in layer["data"]}
        recipe.data = dataclasses.replace(changes.data, eval_fraction=0, eval_rows=None, **kept)
        recipe.train.packing = False
        check_data(recipe.data)
    return recipe, "data" in layer


def _unseen(recipe: Recipe, chat: Chat, other: Prepared, seen: Iterable[dict[str, Any]]) -> np.ndarray:
    stored = StoredPrompts(recipe.stage, chat, other)

    def prompts(row: dict[str, Any]) -> set[int]:
        if "prompt_ids" in row:
            return {hash(tuple(row["prompt_ids"]))}
        return {hash(stored.topic(answer)) for answer in Labelled.of(recipe.stage, [row]).answers}

    trained = {prompt for row in seen for prompt in prompts(row)}
    return np.array([not prompts(row) & trained for row in other.eval], dtype=bool)

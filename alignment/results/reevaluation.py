"""`alignment eval`: the evaluation again, perhaps with other settings, a judge, or other data."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from alignment.data.prepare import Prepared, prepare
from alignment.data.tokenizer import Chat
from alignment.errors import RunFailed, UserError
from alignment.inputs import stored_inputs
from alignment.judging.judge import check_judge
from alignment.judging.placement import on_this_machine
from alignment.planning.plan import Plan
from alignment.recipe import overrides
from alignment.recipe.data_schema import check_data
from alignment.recipe.eval_schema import check_eval
from alignment.recipe.groups import Groups
from alignment.recipe.layering import data_layer
from alignment.recipe.origin import resolve_origin
from alignment.recipe.schema import Recipe
from alignment.recipe.typed import merged, nested, to_recipe
from alignment.results.evaluate import measure
from alignment.results.held_out import StoredPrompts, hold_out
from alignment.results.label_metrics import Labelled
from alignment.results.report import write_report
from alignment.runs import Run, write_json


def evaluate_again(run: Run, typed: list[str], config_dirs: tuple[str, ...] = ()) -> tuple[dict[str, Any], Path]:
    """The result, and its file. On the run's own data it replaces eval.json, and on other data it leaves that alone."""
    resolve_origin(str(run.folder))
    recipe, other_data = _asked(run, overrides.parse(typed), Groups(config_dirs))
    check_judge(recipe.eval)
    run.checked_origin()
    inputs = stored_inputs(run)
    data, usable = inputs.data, None
    if other_data:
        data = prepare(recipe, inputs.chat, evaluating=True)
        usable = _unseen(recipe, inputs.chat, data, inputs.data)
        if not usable.any():
            raise UserError("The model was trained on every prompt of that data. Give data that it has not seen.")
    result = measure(run, recipe, on_this_machine(Plan.of(run)), hold_out(recipe, inputs.chat, data, usable))
    if fault := result.get("judge_error") or result.get("skipped"):
        raise RunFailed(f"Nothing was evaluated: {fault.rstrip('.')}.")
    if usable is not None and not usable.all():
        result["notes"].append(f"{(~usable).sum()} rows were left out, since their prompts were trained on.")
    file = run.folder / f"eval-{data.digest[:12]}.json" if other_data else run.eval_file
    try:
        write_json(file, result)
        if not other_data:
            write_report(run)
    except OSError as error:
        raise UserError(f"Cannot write to '{run.folder}': {error.strerror}. Evaluate a copy of it.") from None
    return result, file


def _asked(run: Run, values: dict[str, Any], groups: Groups) -> tuple[Recipe, bool]:
    for key in values:
        if key.partition(".")[0] not in ("eval", "data"):
            raise UserError(f"'{key}' belongs to training. `alignment eval` takes keys under eval and data.")
    choice = values.pop("data") if isinstance(values.get("data"), str) else None
    layer = merged(data_layer(groups, groups.spelled("data", choice)) if choice else {}, nested(values))
    changes = to_recipe({name: layer[name] for name in ("eval", "data") if name in layer})
    recipe = run.recipe()
    typed = layer.get("eval", {})
    if "judge" in typed:
        recipe.eval.judge_label = recipe.eval.judge_model = None
    recipe.eval = dataclasses.replace(recipe.eval, **{name: getattr(changes.eval, name) for name in typed})
    check_eval(recipe.eval)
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


def _unseen(recipe: Recipe, chat: Chat, other: Prepared, own: Prepared) -> np.ndarray:
    stored = StoredPrompts(recipe.stage, chat, other)

    def prompts(row: dict[str, Any]) -> set[int]:
        if "prompt_ids" in row:
            return {hash(tuple(row["prompt_ids"]))}
        return {hash(stored.topic(answer)) for answer in Labelled.of(recipe.stage, [row]).answers}

    trained = {prompt for row in own.train for prompt in prompts(row)}
    return np.array([not prompts(row) & trained for row in other.eval], dtype=bool)

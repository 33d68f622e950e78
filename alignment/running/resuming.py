"""Whether a command is that of the run in its folder. The run goes on with its own rows, so only content must agree."""

import dataclasses
import itertools
import math
import shlex
from pathlib import Path
from typing import Any

from alignment.data import first_release, image_changes
from alignment.data.image_store import copy_prepared
from alignment.errors import UserError
from alignment.files import building, is_local
from alignment.inputs import Inputs, data_damage, gather_inputs, pinned_origin, stored_chat
from alignment.recipe import overrides
from alignment.recipe.identity import experiment
from alignment.recipe.origin import Origin
from alignment.recipe.schema import Recipe
from alignment.running.input_paths import contents, places, respelled, same_path
from alignment.runs import Run

_ELSEWHERE = "Restore it to resume, or choose another output_dir."
_LENGTH = ("train.epochs", "train.max_steps")


def reopen(run: Run, recipe: Recipe) -> None:
    """Refuses another experiment or other inputs. Otherwise notes where they now lie, and mends damaged rows."""
    check_same_recipe(run, recipe)
    recipe.commits = run.recipe().commits  # The Hub may have moved on.
    found, record = contents(recipe), run.record()
    known = record.get("contents", {})
    changed = any(known.get(key) != value for key, value in found.items())
    other_images, gone = image_changes.since(run.data, recipe.data)
    changed |= other_images and known.keys() <= found.keys() and _image_folders_exist(recipe)
    if changed and (known or not _is_as_first_released(run, recipe)):
        _check_same_rows(run, _gather_again(run, recipe))
    origin = _starting_model(run, recipe)
    if data_damage(run):
        _mend_data(run, recipe)
    for key in sorted(known.keys() - found.keys()):
        print(f"{places(recipe).get(key, key)} is gone. The run goes on with the copy that it holds.")
    if gone:
        print(f"Image files that are gone: {gone:,}. The run goes on with the copies that it holds.")
    news = {"origin": dataclasses.asdict(origin), "contents": known | found}
    if any(record.get(key) != value for key, value in news.items()) and not run.model.is_dir():
        run.update(**news)


def check_same_recipe(run: Run, recipe: Recipe) -> None:
    """An input may go by another path. Whether it is the same input is for its content to say."""
    began = run.recipe()
    was, now = places(began), places(recipe)
    moved = {key: was[key] for key in was.keys() & now.keys() if is_local(now[key]) or same_path(was[key], now[key])}
    stored = experiment(began)
    if changes := _changes(stored, experiment(respelled(recipe, moved))):
        lines = "".join(f"\n  {key}: was {_shown(stored.get(key))}, now {_shown(new)}" for key, new in changes.items())
        onward = _continuation(run, recipe, changes) if run.model.is_dir() and changes.keys() & {*_LENGTH} else ""
        raise UserError(f"'{run.folder}' holds a run of a different recipe. {_ELSEWHERE}{lines}{onward}")


def check_same_inputs(run: Run, inputs: Inputs) -> None:
    _check_same_rows(run, inputs)
    run.checked_origin()


def _check_same_rows(run: Run, inputs: Inputs) -> None:
    record = run.record()
    # Some templates write today's date. The same sources then give other ids, and the run goes on with its own.
    if record["data"]["digest"] != inputs.data.digest and record["data_sources"] != inputs.data.folder.name:
        was, now = (
            f"{each['train_rows']} rows of {each['read']} read" for each in (record["data"], inputs.data.summary)
        )
        raise UserError(
            f"The data has changed since the run in '{run.folder}' began: it was {record['data']['digest'][:12]} "
            f"({was}), and is now {inputs.data.digest[:12]} ({now}). {_ELSEWHERE} If you move the data file away, the "
            "run goes on with the rows that it holds."
        )


def _image_folders_exist(recipe: Recipe) -> bool:
    return all(is_local(name) for key, name in places(recipe).items() if key.endswith(".image_dir"))


def _gather_again(run: Run, recipe: Recipe) -> Inputs:
    return gather_inputs(recipe, None if Path(str(recipe.model.path)).exists() else run.checked_origin())


def _starting_model(run: Run, recipe: Recipe) -> Origin:
    """A Hub model is read at the commit that the run recorded, so only a folder can change under it."""
    path, record = str(recipe.model.path), run.record()
    if not recipe.smoke and Path(path).exists():
        if (named := pinned_origin(recipe, {})).identity() == record["weights"]:
            return dataclasses.replace(run.origin(), base=named.base, adapter=named.adapter)
        if not same_path(path, str(run.recipe().model.path)):
            raise UserError(
                f"The starting model has changed since the run in '{run.folder}' began: '{path}' has other weights "
                f"than '{run.recipe().model.path}' had. {_ELSEWHERE}"
            )
    return run.checked_origin()


def _is_as_first_released(run: Run, recipe: Recipe) -> bool:
    """Such a run has no `contents`, and today's readers and templates may make other rows of the very same file."""
    record = run.record()
    return record["data_sources"] in first_release.cache_keys(
        recipe, run.recipe_file, stored_chat(run), record["packages"]["transformers"]
    )


def _mend_data(run: Run, recipe: Recipe) -> None:
    damaged = f"{run.data / str(data_damage(run))} is missing or damaged"
    try:
        data = _gather_again(run, recipe).data
    except UserError as error:
        raise UserError(f"{damaged}, and cannot be prepared again. {error}") from None
    if data.digest != run.record()["data"]["digest"]:
        raise UserError(f"{damaged}, and preparing the data again gives other rows. {_ELSEWHERE}")
    with building(run.data) as folder:
        copy_prepared(data.folder, folder)
    print(f"{damaged}, so the same rows were prepared again.")


def _continuation(run: Run, recipe: Recipe, changes: dict[str, Any]) -> str:
    """The command that trains a finished run's model for as much longer as `recipe` asks, if it asks for longer."""
    record, train = run.record(), recipe.train
    if train.max_steps:
        key, more = "train.max_steps", float(train.max_steps - record["steps"])
    else:
        began = run.recipe().train
        steps_an_epoch = math.ceil(record["data"]["train_rows"] / began.global_batch)
        key, more = (
            "train.epochs",
            train.epochs - (record["steps"] / steps_an_epoch if began.max_steps else began.epochs),
        )
    if (run.validation or {}).get("selected_step", record["steps"]) != record["steps"]:
        return ""  # Validation found that more steps did not help.
    if more <= 0 or changes.keys() & {"stage", "data.mix"} or any(name.startswith("model.") for name in changes):
        return ""
    names = (run.folder.with_name(f"{run.folder.name}-{number}") for number in itertools.count(2))
    folder = next(name for name in names if not name.exists())
    command = [
        *("alignment", recipe.stage, f"--recipe={run.recipe_file}", f"model.path={run.folder}", f"output_dir={folder}"),
        *(f"{name}={overrides.spelt(value)}" for name, value in (changes | {key: round(more, 6)}).items()),
    ]
    reference = ", with that model as the reference" if recipe.stage_spec.reference or recipe.is_online else ""
    return (
        f"\nThat run has finished. This trains its model further, under a new learning rate schedule{reference}:"
        f"\n  {shlex.join(command)}"
    )


def _changes(stored: dict[str, Any], asked: dict[str, Any]) -> dict[str, Any]:
    return {key: asked.get(key) for key in {**stored, **asked} if stored.get(key) != asked.get(key)}


def _shown(value: Any) -> str:
    return "unset" if value is None else f"{value:g}" if isinstance(value, float) else str(value)

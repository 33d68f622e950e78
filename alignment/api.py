"""The Python API, which `alignment` itself offers. Each function imports what it needs when it is called."""

import contextlib
import dataclasses
import json
import os
import re
import shutil
import sys
import tempfile
import threading
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from alignment import console, errors, signals
from alignment.errors import RunFailed, UserError
from alignment.planning.plan import Plan
from alignment.recipe.address import locate
from alignment.recipe.compose import Request
from alignment.recipe.identity import flatten
from alignment.recipe.overrides import parse
from alignment.recipe.schema import Recipe
from alignment.recipe.typed import to_yaml
from alignment.runs import Run
from alignment.specs import Method, Stage, register  # noqa: F401

if TYPE_CHECKING:
    from transformers import TrainerCallback

    from alignment.running.search.search import Search

Where = str | os.PathLike[str]  # A Run is one too.
Data = Where | Iterable[Any]  # A Dataset, a DatasetDict, a DataFrame or a list of dicts.

# The random state, accelerate's state and the GPUs belong to the whole process, so threads take turns.
_turn = threading.RLock()


class Stopped(errors.Stopped):
    """Training was asked to stop, and saved what it had done. The same call resumes `run`."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.run = run

    def __str__(self) -> str:
        return f"The run in {self.run.folder} was stopped before its last step. The same call resumes it."


@dataclasses.dataclass(repr=False, kw_only=True)
class RecipePlan(Plan):
    """A plan with the recipe that it is for. It shows as `alignment plan` prints it."""

    recipe: Recipe

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in super().to_dict().items() if name != "recipe"}

    def __repr__(self) -> str:
        from alignment.planning.display import plan_text

        return plan_text(self.recipe, self)


class Evaluation(dict[str, Any]):
    """The content of `file`. It shows as `alignment eval` prints it."""

    def __init__(self, file: Path) -> None:
        super().__init__(json.loads(file.read_bytes()))
        self.file = file

    def __repr__(self) -> str:
        from alignment.results.evaluation_text import evaluation_text

        return evaluation_text(self)


class Comparison(dict[str, Any]):
    """What `alignment compare --json` prints. It shows as a table."""

    def __repr__(self) -> str:
        from alignment.results.compare_table import comparison_text

        return comparison_text(self, shutil.get_terminal_size((120, 24)).columns)


def train(
    stage: str,
    *overrides: str,
    model: Where | None = None,
    data: Data | None = None,
    output_dir: Where | None = None,
    recipe: Where | Recipe | None = None,
    config_dirs: Where | Iterable[Where] = (),
    callbacks: Iterable["TrainerCallback | type[TrainerCallback]"] = (),
) -> Run:
    """Train and evaluate, as in `train("dpo", "model=zephyr", "train.lr=1e-6", data=rows)`.

    The same call again resumes the run, or returns it at once if it has finished. Raises `UserError` if the input is
    wrong or does not fit, `RunFailed` if training goes wrong, and `Stopped` if it was asked to stop.
    """
    from alignment.running import handover, jobs

    with (
        handover.giving(callbacks),
        _settings(overrides, model=model, data=data, output_dir=output_dir) as settings,
        _request(stage, settings, recipe, config_dirs) as request,
        _using_the_process(),
    ):
        run, status = carry_out(request)
        if run is None:
            raise UserError("Rank 0 could not begin the run, and says why.")
        # Only the first rank of the first node reports a stop in its status.
        if status == jobs.STOPPED or (run.stop_file.exists() and not run.model.is_dir()):
            raise Stopped(run)
        return run


def carry_out(request: Request) -> tuple[Run | None, int]:
    """What `train` and the training commands share. Returns the run, and the command's exit status."""
    from alignment.running import jobs, user_launcher

    return (user_launcher if user_launcher.is_launched() else jobs).carry_out(request)


def plan(
    stage: str,
    *overrides: str,
    model: Where | None = None,
    data: Data | None = None,
    output_dir: Where | None = None,
    recipe: Where | Recipe | None = None,
    config_dirs: Where | Iterable[Where] = (),
) -> RecipePlan:
    """How `train` would run with these arguments. If nothing fits, `fits` is false and `refusal` says what would."""
    from alignment.data.lengths import estimated_lengths
    from alignment.planning.planner import choose
    from alignment.planning.timing import with_lengths
    from alignment.running.jobs import with_images

    with (
        _settings(overrides, model=model, data=data, output_dir=output_dir) as settings,
        _request(stage, settings, recipe, config_dirs) as request,
    ):
        composed, chosen = choose(with_images(request).compose)
    try:
        if lengths := estimated_lengths(composed):
            chosen = with_lengths(composed, chosen, lengths)
    except UserError as error:  # What fits does not depend on the data.
        chosen.notes.append(f"The data cannot be read, so its lengths are not known. {error}")
    return RecipePlan(**vars(chosen), recipe=composed)


def evaluate(
    run: Where,
    *overrides: str,
    data: Data | None = None,
    config_dirs: Where | Iterable[Where] = (),
    start: Where | None = None,
) -> Evaluation:
    """Evaluate a run on its held-out rows, or on `data`. The overrides are keys under `eval` and `data`.

    `run` may also be a kept model, a checkpoint or an exported folder. The last is compared with the model `start`.
    """
    locate(run)
    with _settings(overrides, data=data) as settings, _using_the_process():
        from alignment.results.reevaluation import evaluate_again
        from alignment.running.given_rows import keep_private

        _, file = evaluate_again(run, settings, _folders(config_dirs), start)
    if not isinstance(data, str | os.PathLike | None):
        keep_private(file)
    return Evaluation(file)


def compare(*runs: Where | Iterable[Where], by: str | None = None) -> Comparison:
    """What differs between runs, and their ranking. A folder of runs, such as a sweep's, stands for all of them.

    `by` names the figure or the benchmark to rank by.
    """
    from alignment.results import compare as comparing

    if not (folders := [folder for each in runs for folder in _folders(each)]):
        raise UserError("There is nothing to compare. Give runs, or a folder that holds them.")
    return Comparison(comparing.compare(comparing.find_runs(folders), by))


def tune(
    stage: str,
    *overrides: str,
    trials: int = 10,
    model: Where | None = None,
    data: Data | None = None,
    output_dir: Where | None = None,
    recipe: Where | Recipe | None = None,
    config_dirs: Where | Iterable[Where] = (),
) -> "Search":
    """Search the learning rate and beta, or ranges such as `"lora.r=8..64"`. The result's `best` is a run.

    The same call again resumes the search. Raises `Stopped` if it was asked to stop.
    """
    from alignment.running.jobs import STOPPED
    from alignment.running.search.search import search

    with (
        _settings(overrides, model=model, data=data, output_dir=output_dir) as settings,
        _request(stage, settings, recipe, config_dirs) as request,
        _using_the_process(),
    ):
        found = search(request, trials)
    if found.unfinished and found.status == STOPPED:
        raise Stopped(found.unfinished)
    if found.status:
        error = UserError if found.status == 2 else RunFailed
        raise error("A trial could not go on, and says why on standard error. The same call tries it again.")
    return found


def export(
    run: Where,
    destination: Where,
    *overrides: str,
    dtype: Literal["fp32", "bf16", "fp16"] = "fp32",
    tolerance: float | None = None,
) -> dict[str, Any]:
    """Write a standalone model, with adapters merged. Returns how far its outputs drift from the trained model's.

    `run` may also be a kept model, a checkpoint or a model folder. Only the last takes overrides.
    """
    locate(run)
    with _using_the_process():
        from alignment.results import export as exporting

        return exporting.export(run, Path(destination), dtype, tolerance, overrides)


@contextlib.contextmanager
def _settings(overrides: Iterable[str], **arguments: Any) -> Iterator[list[str]]:
    """The overrides, followed by those that the keyword arguments stand for."""
    settings = list(overrides)
    if strays := [each for each in settings if not isinstance(each, str)]:
        raise UserError(f"An override is a string such as 'train.lr=1e-6', not a {type(strays[0]).__name__}.")
    rivals = [each for each in settings if each.lstrip("+~").lower().startswith(tuple(arguments))]
    typed = {key.lower() for key in flatten(parse(rivals))}
    with contextlib.ExitStack() as stack:
        for name, value in ((name, value) for name, value in arguments.items() if value is not None):
            # As in make's MODEL and DATA, a plain word that is not on the disk is a choice from `alignment list`.
            is_choice = isinstance(value, str) and re.fullmatch(r"[\w-]+", value) and not Path(value).exists()
            key = name if is_choice or name == "output_dir" else f"{name}.path"
            if twice := typed & {key, f"{name}.path"}:
                raise UserError(f"The argument {name}= and the override {min(twice)} were both given. Remove one.")
            if name == "data" and not isinstance(value, str | os.PathLike):
                from alignment.running.given_rows import as_file

                value = stack.enter_context(as_file(value))
            elif not isinstance(value, str | os.PathLike):
                raise UserError(f"{name}= takes a name or a path, not a {type(value).__name__}. Save it to a folder.")
            # An override's value is read as a path unless it begins like something else.
            settings.append(key + "=" + re.sub(r"""^(?=['"[]|null$)""", "./", os.fspath(value)))
        yield settings


@contextlib.contextmanager
def _request(
    stage: str, settings: list[str], recipe: Where | Recipe | None, config_dirs: Where | Iterable[Where]
) -> Iterator[Request]:
    with contextlib.ExitStack() as stack:
        if isinstance(recipe, Recipe):
            file = stack.enter_context(tempfile.NamedTemporaryFile(suffix=".yaml"))
            Path(file.name).write_text(to_yaml(recipe), encoding="utf-8")
            recipe = file.name
        elif isinstance(recipe, Run):
            recipe = recipe.recipe_file
        yield Request(stage, settings, _folders(config_dirs), None if recipe is None else os.fspath(recipe))


def _folders(given: Where | Iterable[Where]) -> tuple[str, ...]:
    return tuple(os.fspath(each) for each in ([given] if isinstance(given, str | os.PathLike) else given))


@contextlib.contextmanager
def _using_the_process() -> Iterator[None]:
    """For a call that loads models. The caller's process goes on afterwards, which a command's does not."""
    with _turn, signals.passed_on(), console.escaping_output():
        console.quiet_warnings()
        try:
            yield
        except (UserError, RunFailed, KeyboardInterrupt) as error:
            # A notebook keeps the last traceback, whose frames would keep the model on the GPU.
            cause: BaseException | None = error
            while cause:
                traceback.clear_frames(cause.__traceback__)
                cause = cause.__context__
            raise
        finally:
            if loading := sys.modules.get("alignment.models.loading"):
                loading.release_memory()
            if tuning := sys.modules.get("alignment.models.tuning"):
                tuning.untune_process()

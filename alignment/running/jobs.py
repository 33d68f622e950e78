"""A training command from start to finish: compose, plan, prepare, train, evaluate."""

import contextlib
import dataclasses
import importlib.util
import itertools
import time
from collections.abc import Iterator
from pathlib import Path

from alignment import hub
from alignment.errors import KernelFailed, OutOfMemory, RunFailed, UserError
from alignment.files import is_local, remove_folder
from alignment.planning.display import plan_summary
from alignment.planning.hardware import has_card, require_present
from alignment.planning.plan import Plan
from alignment.planning.planner import choose, smaller
from alignment.planning.timing import with_lengths
from alignment.recipe import overrides
from alignment.recipe.address import step_at
from alignment.recipe.compose import Request
from alignment.recipe.hardware_schema import Hardware
from alignment.recipe.identity import experiment_id
from alignment.recipe.schema import Recipe, listed
from alignment.recipe.shape import anatomy_of, sees_images
from alignment.running import launch
from alignment.running.input_paths import contents, places, respelled, same_path
from alignment.runs import Run
from alignment.specs import AUTO

# The exit status of a run that saved and left because it was asked to: sysexits' "try again later".
STOPPED = 75


class UncountedImages(UserError):
    """The prepared data has more images in a row, or larger ones, than the plan counted on."""

    def __init__(self, keys: list[str]) -> None:
        super().__init__(
            "The data has images that the plan did not count, and other nodes may have begun by that plan. "
            f"Add {' '.join(keys)}."
        )
        self.keys = keys


def train(request: Request) -> int:
    return carry_out(request)[1]


def carry_out(request: Request) -> tuple[Run, int]:
    """Returns the run, and the exit status."""
    run, recipe, plan = decide(request)
    launch.check_nodes(recipe.hw)
    if not (recipe.hw.node_rank or recipe.smoke) and (start := step_at(str(recipe.model.path))) and start.checkpoint:
        from alignment.inputs import written

        # The plan so far rests on what that checkpoint's run says of it. An unfinished run may save again meanwhile.
        written(start)
        run, recipe, plan = decide(request := request.adding(f"model.path={recipe.model.path}"))
    if recipe.hw.node_rank:
        # Node 0 writes the directory, and the ranks meet only after it has. It also reports how the run ended.
        if not run.model.is_dir():
            run.folder.mkdir(parents=True, exist_ok=True)
            launch.launch(run, plan, recipe.hw)
        return run, 0
    with opened(request, run, recipe, plan, may_replan=plan.nodes == 1) as (run, recipe, plan, needs_training):
        if needs_training:
            _train_replanning(run, recipe, plan)
        return run, finish(run, recipe, plan)


@contextlib.contextmanager
def opened(
    request: Request, run: Run, recipe: Recipe, plan: Plan, may_replan: bool = True
) -> Iterator[tuple[Run, Recipe, Plan, bool]]:
    """`open_run` for what `decide` gave. It decides again if the data has images that were not counted."""
    print(plan_summary(recipe, plan), flush=True)
    with contextlib.ExitStack() as stack:
        try:
            needs_training = stack.enter_context(open_run(run, recipe, plan))
        except UncountedImages as error:
            if not may_replan:
                raise
            print(f"The data has images that this plan did not count. Planning again with {' '.join(error.keys)}.")
            run, recipe, plan = decide(request.adding(*error.keys))
            print(plan_summary(recipe, plan), flush=True)
            needs_training = stack.enter_context(open_run(run, recipe, plan))
        yield run, recipe, plan, needs_training


def with_images(request: Request) -> Request:
    """With the images of its data counted, as far as that can be done before it is prepared."""
    recipe = request.compose()
    return request.adding(*_image_keys(recipe))


def _image_keys(recipe: Recipe, run: Run | None = None) -> list[str]:
    if not (recipe.model.shape and sees_images(recipe.model.shape)):
        return []
    from alignment.data.image_counts import as_keys, sampled_keys

    if run and run.has_progress():  # Its rows are its own, and were counted when it began.
        own = run.recipe().images
        return as_keys(own.per_row, own.size) if own.per_row and own.size else []
    return sampled_keys(recipe)


def decide(request: Request) -> tuple[Run, Recipe, Plan]:
    """Everything that can be settled, or refused, without loading or writing anything."""
    request = placed(request)
    asked = request.compose()
    run = Run(output_dir(asked))
    # On other hardware `auto` could come to another method, which would be another experiment.
    if asked.method == AUTO and run.has_progress():
        request = request.adding(f"method={run.record()['method']}")
    if run.exists() and run.origin().predates_experts and asked.model.shape:
        # The planner looks for the run there. Its recipe.yaml has a shape in which experts count as one wide layer.
        request = request.adding(f"output_dir={run.folder}")
        if not asked.model.shape.config and any(each.is_stack for each in anatomy_of(asked.model.shape).inner):
            request = request.adding("model.shape=null")
    recipe, plan = choose(request.adding(*_image_keys(asked, run)).compose)
    if recipe.smoke:
        _check_benchmarks(recipe)
        return run, *_rehearse(recipe, plan)
    require_present(recipe.hw)
    if not plan.fits:
        raise UserError(plan.refusal)
    if recipe.hub.push:
        hub.check_can_push(recipe.hub.push)
    _check_reporters(recipe)
    if recipe.is_online or (recipe.eval.enabled and recipe.eval.judge):
        from alignment.judging.judge import check_judge
        from alignment.judging.rewarding import require_reward

        # The Hub may have moved on, and an offline cache may hold only the commits that the run began with.
        commits = recipe.commits | (run.record().get("commits", {}) if run.has_progress() else {})
        require_reward(dataclasses.replace(recipe, commits=commits))
        if recipe.eval.enabled:
            check_judge(recipe.eval, commits=commits)
    _check_benchmarks(recipe)
    return run, recipe, plan


def placed(request: Request) -> Request:
    """A run's own recipe.yaml means that run, wherever it lies now, and not the output_dir that it was written with."""
    file = Path(request.recipe_file or "").expanduser().absolute()
    run = Run(file.parent)
    if file.name != run.recipe_file.name or not run.exists() or "output_dir" in overrides.parse(request.overrides):
        return request
    asked = request.compose()
    # Another experiment that names no folder gets one of its own.
    if asked.output_dir or experiment_id(respelled(asked, places(run.recipe()))) == experiment_id(run.recipe()):
        return request.adding(f"output_dir={run.folder}")
    return request


def output_dir(recipe: Recipe) -> Path:
    if recipe.output_dir:
        return Path(recipe.output_dir).expanduser()
    folder = _default_folder(recipe)
    if recipe.smoke and not recipe.hw.node_rank:  # A program can start two rehearsals within a second.
        later = (folder.with_name(f"{folder.name}-{number}") for number in itertools.count(2))
        return next(each for each in itertools.chain([folder], later) if not Run(each).exists())
    if folder.exists() or recipe.smoke:
        return folder
    others = sorted(folder.parent.glob(f"{recipe.stage}-*"))
    return next((other for other in others if _is_respelling(recipe, other)), folder)


def _default_folder(recipe: Recipe) -> Path:
    name = Path(str(recipe.model.path)).name if recipe.model.name == "custom" else recipe.model.name
    # A rehearsal is run to see it run, so it never finds itself already finished.
    tag = f"smoke-{time.strftime('%Y%m%d-%H%M%S')}" if recipe.smoke else experiment_id(recipe)[:8]
    return Path("runs", f"{recipe.stage}-{name}-{tag}")


def _is_respelling(recipe: Recipe, folder: Path) -> bool:
    """Whether the run in `folder` is this recipe's, begun when the same inputs went by other names."""
    try:
        record = Run(folder).record()
    except UserError:
        return False
    was, now = record.get("places", {}), places(recipe)
    if was.keys() != now.keys() or _default_folder(respelled(recipe, was)) != folder:
        return False
    moved = [key for key in now if not same_path(was[key], now[key])]
    renamed = all(key.startswith("data.") and is_local(now[key]) for key in moved)
    return not moved or (renamed and contents(recipe) == record["contents"])


def _rehearse(recipe: Recipe, plan: Plan) -> tuple[Recipe, Plan]:
    from alignment.inputs import rehearsal

    print(plan_summary(recipe, plan) if plan.fits else f"At full size this would not run: {plan.refusal}")
    _check_reporters(recipe)
    as_asked = has_card(recipe.hw) and (recipe.hw.nodes == 1 or recipe.hw.node_rank is not None)
    if as_asked:
        require_present(recipe.hw)
    tiny = rehearsal(recipe)
    if not as_asked:
        tiny.hw = Hardware(name="cpu", device="cpu", share_prefixes=recipe.hw.share_prefixes)
    tiny, plan = choose(lambda method: tiny)
    print(f"\nRehearsing it here for two steps, on a tiny random model and {tiny.data.path or 'its own data'}:")
    return tiny, plan


def _check_benchmarks(recipe: Recipe) -> None:
    if recipe.eval.enabled and recipe.eval.tasks is not None:
        from alignment.results.benchmarks import check_tasks

        check_tasks(recipe)


def _check_reporters(recipe: Recipe) -> None:
    for name in listed(recipe.report_to):
        if importlib.util.find_spec(name) is None:
            raise UserError(f"report_to={name} needs a package that is not installed: pip install {name}")


@contextlib.contextmanager
def open_run(run: Run, recipe: Recipe, plan: Plan) -> Iterator[bool]:
    """Holds the directory, readies it, and records a failure in it. Yields whether there is training left to do."""
    from alignment.data.image_counts import uncounted_keys
    from alignment.data.lengths import counted_lengths
    from alignment.data.report import summary_text
    from alignment.inputs import gather_inputs
    from alignment.judging.rewarding import check_rows, pin_judge, pin_reward
    from alignment.running import resuming, run_setup
    from alignment.running.start_checks import examine_start

    inputs = None
    if not run.has_progress():
        inputs = gather_inputs(recipe)
        if keys := uncounted_keys(recipe, inputs.data):
            raise UncountedImages(keys)
        deviations = examine_start(recipe, inputs)
        print(summary_text(inputs.data, inputs.chat, samples=0, rehearsal=recipe.smoke), flush=True)
        for line in check_rows(recipe, inputs.data.train) if recipe.is_online else []:
            print(f"Note: {line}", flush=True)
        for line in deviations:
            print(f"Deviation: {line}", flush=True)
    with run.locked():
        if inputs is None or run.has_progress():
            resuming.reopen(run, recipe)
            print("Data      the run's own {train_rows:,} rows to train on".format(**run.record()["data"]), flush=True)
        else:
            # How many models train.keep_models=epoch puts on the disk may depend on the number of rows.
            counted = with_lengths(recipe, plan, counted_lengths(inputs.data.train, inputs.data.summary.get("images")))
            run_setup.create(run, recipe, counted, inputs, deviations)
        if recipe.is_online and not recipe.smoke:
            pin_reward(run, recipe)
        if recipe.eval.enabled and recipe.eval.judge and not recipe.smoke:
            pin_judge(run, recipe)
        if run.model.is_dir():
            print(f"The run in {run.folder} has finished training, and is left as it is.")
            yield False
            return
        run_setup.set_out(run, recipe, plan)
        try:
            yield True
        except BaseException as error:
            if not run.model.is_dir():
                # A full disk may be the very failure, and must not hide its own message.
                with contextlib.suppress(OSError):
                    status = "failed" if isinstance(error, Exception) else "interrupted"
                    run.update(status=status, error=str(error) or type(error).__name__)
            raise


def _train_replanning(run: Run, recipe: Recipe, plan: Plan) -> None:
    from alignment.models.loading import release_memory
    from alignment.running.run_setup import can_resume, set_out

    while True:
        try:
            return launch.launch(run, plan, recipe.hw)
        except KernelFailed as error:
            # A lone rank is this process. Other nodes have already left.
            if plan.sharding in ("none", "device_map") or plan.nodes > 1 or run.stop_file.exists():
                raise
            print(str(error).replace(error.CURE, "Starting again without it."))
            set_out(run, recipe, plan)
            continue
        except OutOfMemory as error:
            # Other nodes were started with this plan, and would not follow a change.
            leaner = smaller(recipe, plan) if plan.nodes == 1 else None
            while leaner and not can_resume(run, leaner):
                leaner = smaller(recipe, leaner)
            if leaner is None:
                raise RunFailed(
                    f"Out of memory ({error}). Check that nothing else uses the GPUs, then raise hw.margin, lower "
                    "train.max_length or choose a leaner method."
                ) from None
        # Outside the handler, whose traceback holds the failed model.
        release_memory()
        plan = leaner
        print(f"Out of memory. Trying again with the same global batch:\n{plan_summary(recipe, plan)}")
        set_out(run, recipe, plan)


def finish(run: Run, recipe: Recipe, plan: Plan) -> int:
    from alignment.models.loading import release_memory
    from alignment.results.evaluate import evaluate, evaluation_text
    from alignment.results.report import write_report

    if not run.model.is_dir():
        run.update(status="interrupted")
        print(f"Stopped. Run the same command to resume from the last checkpoint in {run.checkpoints}.")
        return STOPPED
    if run.record()["status"] != "finished":
        run.update(status="trained")
        remove_folder(run.checkpoints)
        if recipe.eval.enabled:
            release_memory()
            print(evaluation_text(evaluate(run, recipe, plan)))
        remove_folder(run.image_cache)
        run.update(status="finished")
        print(f"Report: {write_report(run)}")
    if recipe.hub.push and not recipe.smoke:
        print(f"Uploaded to {hub.push(run.model, recipe.hub.push, recipe.hub.private)}")
    print(f"Model: {run.model}")
    return 0

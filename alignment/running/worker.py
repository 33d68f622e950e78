"""One rank: a run directory in, a model out. `python -m alignment.running.worker RUN` is what accelerate starts."""

import contextlib
import faulthandler
import os
import sys
import time
import traceback
from pathlib import Path

import torch
from transformers import TrainerCallback

from alignment import signals
from alignment.console import quiet_libraries
from alignment.errors import RunFailed, Stopped, UserError
from alignment.inputs import stored_inputs
from alignment.models import subset
from alignment.models.memory_errors import naming_memory_errors
from alignment.models.model_folder import as_begun
from alignment.models.sharded import count_weights, full_shape, trainable
from alignment.models.tuning import tune_process
from alignment.models.value import without_values
from alignment.planning.plan import Plan
from alignment.recipe.origin import Origin
from alignment.running import handover, process_state
from alignment.running.callbacks import UserCallbacks
from alignment.running.keeping import Keeping
from alignment.running.model_writer import ModelWriter
from alignment.runs import Run
from alignment.training import ranks
from alignment.training.beginning import Beginning, NoStepsLeft
from alignment.training.build import Built, build
from alignment.training.checkpointing import Checkpointing
from alignment.training.guards import Guards
from alignment.training.progress import Progress
from alignment.training.validation import Validation


@naming_memory_errors()
@process_state.kept()
def work(run: Run, callbacks: tuple[TrainerCallback, ...] = ()) -> None:
    """Train to the end and write model/, or save and leave if the run's stop file appears."""
    given = handover.take()
    recipe, plan = run.recipe(), Plan.of(run)
    tune_process(plan.device)
    inputs = stored_inputs(run)
    inputs.origin = _as_begun(run, inputs.origin)
    progress = Progress(run, recipe.train.log_steps)
    try:
        built = build(recipe, plan, inputs.origin, inputs.chat, inputs.data, run.folder)
        trainer = built.trainer
        with without_values(trainer.model):
            _announce(run, built)
        validation, saver = Validation(trainer, run, built.validation), Checkpointing(trainer, run)
        beginning = Beginning(trainer, run, len(inputs.chat.tokenizer), validation)
        keeping = Keeping(writer := ModelWriter(run, built, inputs), saver)
        watchers = [progress] if ranks.is_main() else []
        users = [UserCallbacks(given, saver)] if given else []
        for callback in (beginning, *watchers, Guards(trainer), validation, keeping, *users, saver, *callbacks):
            trainer.add_callback(callback)
        if ranks.is_main() and trainable(trainer.model):  # Otherwise the guards say why there is nothing to save.
            writer.rehearse()
        ranks.barrier()  # Under FSDP one rank a node has read the weights, and the first collective comes next.
        with contextlib.suppress(NoStepsLeft):
            trainer.train()
    except Stopped:
        return
    finally:
        progress.close()
    for each in users:
        each.raise_failure()
    if not saver.stopped:
        keeping.finish(validation.conclude())


def _as_begun(run: Run, origin: Origin) -> Origin:
    return as_begun(run, origin) if run.record()["resumes_from"] else origin


def _announce(run: Run, built: Built) -> None:
    model = built.trainer.model
    tuned = sum(full_shape(parameter).numel() for parameter in trainable(model).values())
    total = count_weights(model)
    ranks.say(f"Parameters: {tuned:,} trainable of {total:,} ({tuned / total:.2%}).")
    if built.trainer.recipe.trains_subset:
        ranks.say(f"Training: {subset.describe(model)}.")
    if built.start.plain_because:
        ranks.say(f"Taking the plain padded path: {built.start.plain_because}.")
    if ranks.is_main():
        run.update(
            parameters={"trainable": tuned, "total": total},
            steps=built.trainer.schedule.steps,
            model_class=type(built.start.model).__name__,
        )


def main(folder: str) -> int:
    """The launcher's standard error goes to a log. A failure reaches the user through the run's failure file."""
    run = Run(Path(folder))
    os.dup2(sys.stdout.fileno(), sys.stderr.fileno())
    faulthandler.enable()
    signals.die_with_parent()
    quiet_libraries()
    signals.listen_as_rank(run.stop_file)
    try:
        with signals.stopping_through(run.stop_file):
            work(run)
    except Exception as error:
        _announce_failure(run, error)
        return 1
    run.done_file(int(os.environ.get("GROUP_RANK", 0))).touch()
    return 0


def _announce_failure(run: Run, error: Exception) -> None:
    """The first rank to fail knows the cause. The others only lose their connection to it."""
    message = str(error)
    if not isinstance(error, UserError | RunFailed):
        message = f"Rank {ranks.rank()} failed.\n{traceback.format_exc()}"
        time.sleep(2)  # If the cause is a rank that died without a message, the launcher ends this one meanwhile.
    try:
        if not run.failure():
            run.announce_failure(type(error).__name__, message)
    except OSError:
        print(message)


if __name__ == "__main__":
    status = main(sys.argv[1])
    # Tearing a process group down can wait for ever on a rank that has failed.
    sys.stdout.flush()
    if status:
        os._exit(status)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()

"""When to save: by steps, by minutes, and when asked to stop."""

import shutil
import time
from typing import Any

from safetensors import SafetensorError
from transformers import TrainerCallback

from alignment import checkpoints
from alignment.errors import RunFailed
from alignment.files import partial_folder
from alignment.runs import Run
from alignment.training import ranks
from alignment.training.state import save_state
from alignment.training.trainer import StepTrainer


class Checkpointing(TrainerCallback):
    """Comes after the guards, so that a step which they reject is never saved."""

    def __init__(self, trainer: StepTrainer, run: Run) -> None:
        self.trainer, self.run = trainer, run
        self.saved_at = time.monotonic()
        self.stopped = False

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **kwargs: Any) -> None:
        step, train = state.global_step, self.trainer.recipe.train
        if "loss" not in logs or step == state.max_steps:
            return
        overdue = train.save_minutes is not None and time.monotonic() - self.saved_at >= 60 * train.save_minutes
        # One rank decides, since clocks differ and a file does not appear everywhere at once.
        self.stopped, overdue = ranks.from_main((self.run.stop_file.exists(), overdue))
        if self.stopped or overdue or (train.save_steps and step % train.save_steps == 0):
            self.save(step)
        control.should_training_stop = self.stopped

    def save(self, step: int) -> None:
        plan = self.trainer.plan
        folder = checkpoints.folder_for(self.run.checkpoints, step)
        partial = partial_folder(folder)
        try:
            partial.mkdir(parents=True, exist_ok=True)
            save_state(self.trainer, partial)
            ranks.barrier()
            if ranks.is_main():
                checkpoint = checkpoints.Checkpoint(folder, step, plan.sharding, plan.world_size)
                checkpoints.seal(partial, checkpoint, keep=self.trainer.recipe.train.keep_checkpoints)
        # torch.save, which DeepSpeed uses, reports a full disk as a RuntimeError.
        except (OSError, SafetensorError, RuntimeError) as error:
            shutil.rmtree(partial, ignore_errors=True)
            raise RunFailed(
                f"Cannot write the checkpoint of step {step} ({str(error).splitlines()[0]}). Earlier ones are intact: "
                "free some disk space, and run the same command to resume."
            ) from None
        ranks.barrier()
        self.saved_at = time.monotonic()

"""A worker that trains several runs in one launch. In the last, a rank is killed between two updates of step 3."""

import os
import signal
import sys
from pathlib import Path

from transformers import TrainerCallback

from alignment.running.worker import work
from alignment.runs import Run
from alignment.training import ranks


class Killer(TrainerCallback):
    def on_optimizer_step(self, args, state, control, **kwargs):
        if state.global_step == 2 and ranks.rank() == ranks.world_size() - 1:
            os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    *whole, last = (Path(sys.argv[1]) / "runs.txt").read_text().splitlines()
    for folder in whole:
        work(Run(folder))
    work(Run(last), (Killer(),))

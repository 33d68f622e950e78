"""A worker that trains several runs in one launch, and keeps each step's gradient.

With Adam's first beta at 0, its first moment is the step's gradient. That can be read under every strategy.
"""

import os
import sys
from pathlib import Path

import torch
from transformers import TrainerCallback

from alignment.models.sharded import trainable, whole
from alignment.running.worker import work
from alignment.runs import Run
from alignment.training import ranks


class Recorder(TrainerCallback):
    def __init__(self, run):
        self.run, self.steps = run, []

    def on_step_end(self, args, state, control, model, optimizer, **kwargs):
        zero = getattr(optimizer, "optimizer", None)
        if hasattr(zero, "_hp_optimizer_states_linked"):
            # ZeRO-2 links parameters to their state after its first group's step, before the second has any.
            zero._hp_optimizer_states_linked = False
            zero._lazy_init_hp_params_optimizer_state()

        def moment(parameter):
            if args.deepspeed:
                from deepspeed.utils import safe_get_full_optimizer_state

                return safe_get_full_optimizer_state(parameter, "exp_avg")
            return whole(optimizer.state[parameter]["exp_avg"])

        self.steps.append({name: moment(parameter).cpu().clone() for name, parameter in trainable(model).items()})

    def on_train_end(self, *args, **kwargs):
        if ranks.is_main():
            torch.save(self.steps, self.run.folder / "gradients.pt")


def record(run):
    work(run, (Recorder(run),))


if __name__ == "__main__":
    for folder in (Path(sys.argv[1]) / "runs.txt").read_text().splitlines():
        record(Run(folder))
    os._exit(0)  # gloo sometimes aborts a rank as its interpreter shuts down.

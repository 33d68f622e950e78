"""`python -m scripts.memory_check.forward RUN inference|mezo`: the peak of an SFT run's first steps, on CPU.

Inference is our own leanest scoring of the same rows. The MeZO side also writes a checkpoint.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from alignment.console import quiet_libraries
from alignment.inputs import stored_inputs
from alignment.models.scoring import Answer
from alignment.planning.host import GIB
from alignment.planning.plan import Plan
from alignment.recipe.typed import to_yaml
from alignment.results.policy import Policy
from alignment.running import worker
from alignment.runs import Run
from alignment.training.batching import Schedule, deal
from scripts.memory_check.rank import PEAK_FILE, Meter

STEPS = 3


def _infer(run: Run, meter: Meter) -> None:
    meter.tune_process("cpu")
    policy, rows, plan = Policy.starting(run), stored_inputs(run).data.train, Plan.of(run)
    policy.model  # noqa: B018
    meter.on_train_begin()
    for step in range(STEPS):
        own = [rows[index] for index in Schedule(len(rows), run.recipe().train).rows_of(step)]
        answers = [Answer(np.array(row["input_ids"]), np.array(row["loss_mask"], dtype=np.float32)) for row in own]
        for indices in deal([len(each.ids) for each in answers], plan.micro_batch, 1, plan.accumulation)[0]:
            policy.score([answers[index] for index in indices])
    meter.on_train_end()


def main(folder: str, mode: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        run = Run(shutil.copytree(folder, Path(scratch, "run"), ignore=shutil.ignore_patterns("model", "checkpoints")))
        recipe, meter = run.recipe(), Meter(run)
        recipe.train.max_steps, recipe.train.save_steps = STEPS, STEPS - 1
        run.recipe_file.write_text(to_yaml(recipe))
        run.update(resumes_from=None)
        if mode == "inference":
            _infer(run, meter)
        else:
            with mock.patch.object(worker, "tune_process", meter.tune_process):
                worker.work(run, (meter,))
        own = int((run.folder / PEAK_FILE).read_text())
    return {"beyond the libraries": own / GIB, "whole process": (own + meter.before) / GIB}


if __name__ == "__main__":
    quiet_libraries()
    print(json.dumps(main(*sys.argv[1:])))

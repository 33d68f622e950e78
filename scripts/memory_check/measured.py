"""The memory model against real training runs on CPU, started by the command line and measured by the kernel."""

import dataclasses
import json
import os
import random
import string
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from alignment.errors import RunFailed
from alignment.models.tiny import tiny_tokenizer, write_tiny
from alignment.recipe.shape import Shape
from scripts.memory_check.cases import Case, transformers_config

_LAYERS = 12
_VOCABULARY = 8192
_ROWS = 64


class Bench:
    """A folder with random models and random rows, in which the runs take place."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._runs = 0
        self._process_gib: dict[tuple[object, ...], float] = {}
        write_tiny(folder / "tiny", "llama")

    def compare(self, case: Case) -> dict[str, Any]:
        """Observed is the largest rank's peak resident memory, less that of a run whose tensors are negligible."""
        plan = self._run(case, self._model(case))
        kind = (case.method == "qlora", case.precision, *case.extra)
        if kind not in self._process_gib:
            idle = self._run(dataclasses.replace(case, micro_batch=1, length=32), self.folder / "tiny")
            self._process_gib[kind] = idle["measured_peak_gib"] - idle["peak_gib"]
        process = self._process_gib[kind]
        return case.result(plan["peak_gib"], plan["measured_peak_gib"] - process) | {"process_gib": round(process, 3)}

    def _model(self, case: Case) -> Path:
        """The named model's width, with fewer layers and words so that a run takes seconds."""
        path = self.folder / case.model
        if not path.exists():
            shape = case.recipe().model.shape
            assert isinstance(shape, Shape)
            torch.manual_seed(0)
            config = transformers_config(dataclasses.replace(shape, layers=_LAYERS, vocab_size=_VOCABULARY))
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(path)
            tiny_tokenizer().save_pretrained(path)
        return path

    def _rows(self, length: int) -> Path:
        """Pairs whose answers are cut to the length limit and share nothing: the case that the planner assumes."""
        path, rng = self.folder / f"rows-{length}.jsonl", random.Random(0)

        def text(letters: int) -> str:
            return "".join(rng.choices(string.ascii_letters, k=letters))

        rows = [{"prompt": text(4), "chosen": text(2 * length), "rejected": text(2 * length)} for _ in range(_ROWS)]
        path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        return path

    def _run(self, case: Case, model: Path) -> dict[str, Any]:
        self._runs += 1
        output = self.folder / f"run-{self._runs}"
        # Two steps of two passes: the last pass meets both the optimizer's state and earlier gradients.
        ranks = case.recipe().hw.devices or 1
        settings = [
            *(each for each in case.overrides() if not each.startswith("model=")),
            f"model.path={model}",
            f"data.path={self._rows(case.length)}",
            "data.eval_fraction=0",
            f"train.global_batch={2 * case.micro_batch * ranks}",
            "train.max_steps=2",
            "train.packing=false",
            "eval.enabled=false",
            f"output_dir={output}",
        ]
        environment = os.environ | {"XDG_CACHE_HOME": str(output.with_suffix(".cache"))}
        environment.setdefault("TORCH_EXTENSIONS_DIR", str(Path.home() / ".cache" / "torch_extensions"))
        command = [sys.executable, "-m", "alignment", case.stage, *settings]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        if done.returncode:
            raise RunFailed(f"The run '{case.id}' failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
        return json.loads((output / "plan.json").read_text())

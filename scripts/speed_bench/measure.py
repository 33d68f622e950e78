"""One timed training, in a process of its own: `python -m scripts.speed_bench.measure RUN COLUMN MICRO_BATCH`.

The clock runs from before the model loads to the end of the last step, so it includes the reference pass.
"""

import json
import sys
import time
from typing import Any

import torch
from transformers import TrainerCallback

from alignment.models.tuning import tune_process
from alignment.runs import Run
from alignment.training.probe import peak_gib
from alignment.worker import work
from scripts.speed_bench.stock import stock_trainer


class Meter(TrainerCallback):
    def __init__(self, device: str) -> None:
        self.device, self.started = device, time.perf_counter()
        self.result: dict[str, Any] = {"tokens": 0, "losses": []}
        torch.nn.modules.module.register_module_forward_pre_hook(self.count)

    def count(self, module: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        """Every token that enters the model, in any pass. Tables of positions are far smaller than a vocabulary."""
        if isinstance(module, torch.nn.Embedding) and module.num_embeddings > 10_000:
            self.result["tokens"] += inputs[0].numel()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **kwargs: Any) -> None:
        if "loss" in logs:
            self.result["losses"].append(logs["loss"])

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()
        self.result |= {"seconds": time.perf_counter() - self.started, "peak_gib": peak_gib(self.device)}


def main(run: Run, column: str, micro_batch: int) -> None:
    plan = json.loads(run.plan_file.read_text())
    if column == "level":
        tune_process(plan["device"])
    meter = Meter(plan["device"])
    if column == "ours":
        work(run, (meter,))
    else:
        fields: dict[str, Any] = {}
        if column != "defaults" and plan["device"] == "cpu":
            fields["pad_to_multiple_of"] = None
        if column != "defaults" and run.record()["stage"] in ("dpo", "kto"):
            fields["precompute_ref_log_probs"] = True
        trainer = stock_trainer(run, plan, micro_batch, **fields)
        trainer.add_callback(meter)
        trainer.train()
    (run.folder / "measured.json").write_text(json.dumps(meter.result))


if __name__ == "__main__":
    main(Run(sys.argv[1]), sys.argv[2], int(sys.argv[3]))

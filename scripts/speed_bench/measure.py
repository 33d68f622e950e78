"""One timed training in its own process: `python -m scripts.speed_bench.measure RUN COLUMN MICRO_BATCH [EXPERTS]`.

The clock runs from before the model loads to the end of the last step, so it includes the reference pass, and
in our column the self-check. The tokens of both are counted too.
"""

import json
import sys
import time
from typing import Any

import torch

from alignment.models.tuning import tune_process
from alignment.running.worker import work
from alignment.runs import Run
from alignment.selftest import meter as metering
from alignment.training.probe import peak_gib
from scripts.speed_bench.images import stock_image_trainer
from scripts.speed_bench.stock import sorted_rows, stock_trainer


class Meter(metering.Meter):
    def __init__(self, device: str) -> None:
        super().__init__(device)
        self.result: dict[str, Any] = {"tokens": 0, "losses": self.losses}
        self.cpu_started = time.process_time()
        torch.nn.modules.module.register_module_forward_pre_hook(self.count)

    def count(self, module: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        """Every token that enters the model, in any pass. Tables of positions are far smaller than a vocabulary."""
        if isinstance(module, torch.nn.Embedding) and module.num_embeddings > 10_000:
            self.result["tokens"] += inputs[0].numel()

    def on_train_end(self, *args: Any, model: torch.nn.Module, **kwargs: Any) -> None:
        self.result["trained"] = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        self.result |= {"seconds": self.step_ends[-1] - self.started, "peak_gib": peak_gib(self.device)}
        self.result["cpu_seconds"] = time.process_time() - self.cpu_started  # Other programs change it less.


def main(run: Run, column: str, micro_batch: int, experts: str | None = None) -> None:
    plan = json.loads(run.plan_file.read_text())
    if column == "level":
        tune_process(plan["device"])
    meter = Meter(plan["device"])
    if column == "ours":
        work(run, (meter,))
        meter.result["self_check"] = run.record()["self_check"]
    elif "images" in run.record()["data"]:
        trainer = stock_image_trainer(run, plan, micro_batch)
        trainer.add_callback(meter)
        trainer.train()
    else:
        fields: dict[str, Any] = {}
        if column != "defaults" and plan["device"] == "cpu":
            fields["pad_to_multiple_of"] = None
        if column != "defaults" and run.record()["stage"] in ("dpo", "kto"):
            fields["precompute_ref_log_probs"] = True
        # KTO's rows have to stay beside their partners.
        if column != "defaults" and micro_batch > 1 and run.record()["stage"] != "kto":
            fields["rows"] = sorted_rows(run)
        trainer = stock_trainer(run, plan, micro_batch, experts=experts, **fields)
        trainer.add_callback(meter)
        trainer.train()
    (run.folder / "measured.json").write_text(json.dumps(meter.result))


if __name__ == "__main__":
    main(Run(sys.argv[1]), sys.argv[2], int(sys.argv[3]), *sys.argv[4:])

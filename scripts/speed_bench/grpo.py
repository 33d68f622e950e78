"""Timed GRPO steps in their own process: `python -m scripts.speed_bench.grpo RUN COLUMN MICRO_BATCH`.

Our column samples freely, and notes each prompt and the length of each reply. TRL's columns read that from the run's
folder, and sample until they reach the same lengths.
"""

import contextlib
import functools
import json
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch
import trl
from transformers import LogitsProcessor, LogitsProcessorList, TrainerCallback
from transformers.generation.continuous_batching import ContinuousBatchingManager

from alignment.models.speed import unwrap_adapter
from alignment.models.tuning import tune_process
from alignment.recipe.rewards import stand_in
from alignment.running.worker import work
from alignment.runs import Run
from alignment.selftest.meter import clock
from alignment.selftest.stock import stock_trainer
from alignment.training import drawing
from alignment.training.probe import peak_gib
from alignment.training.trl_private import replaced

GIVEN = "samples.json"  # For each step, the prompt and the reply's length of each sample.
PAGE = 32  # Tokens, in continuous batching.


class Meter(TrainerCallback):
    """The clock runs from the first step's sampling to the last step's update."""

    def __init__(self, device: str) -> None:
        self.device, self.started = device, (0.0, 0.0)
        self.result: dict[str, Any] = {"sampling": [0.0, 0.0], "samples": []}

    def since(self, start: tuple[float, float]) -> list[float]:
        """Seconds on the wall clock, and of processor time."""
        return [clock(self.device) - start[0], time.process_time() - start[1]]

    @contextlib.contextmanager
    def sampling(self) -> Iterator[None]:
        start = clock(self.device), time.process_time()
        self.started = self.started if self.result["samples"] else start
        yield
        self.result["sampling"] = [sum(each) for each in zip(self.result["sampling"], self.since(start), strict=True)]

    def on_step_end(self, *args: Any, model: torch.nn.Module, **kwargs: Any) -> None:
        trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        self.result |= {"steps": self.since(self.started), "peak_gib": peak_gib(self.device), "trained": trained}


def ours(run: Run, meter: Meter) -> None:
    own = drawing.sample_here

    def sample_here(*args: Any) -> Any:
        with meter.sampling():
            samples = own(*args)
        meter.result["samples"].append([(sample.prompt, len(sample.ids)) for sample in samples])
        return samples

    with replaced(drawing, "sample_here", sample_here):
        work(run, (meter,))


class _EndAt(LogitsProcessor):
    """Row n stops with its token number `lengths[n]`, and no sooner."""

    def __init__(self, lengths: list[int], stop_ids: list[int]) -> None:
        self.lengths, self.stop_ids, self.drawn = lengths, stop_ids, 0

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self.drawn += 1
        scores[:, self.stop_ids] = -torch.inf
        scores[[row for row, length in enumerate(self.lengths) if length == self.drawn], self.stop_ids[0]] = 1e4
        return scores


@contextlib.contextmanager
def _ending_at(lengths: list[int], trainer: Any) -> Iterator[None]:
    """Whichever way TRL generates."""
    model, add, left = unwrap_adapter(trainer.model), ContinuousBatchingManager.add_request, list(lengths)
    prompts = trainer.asked

    def add_request(manager: Any, input_ids: list[int], *args: Any, **kwargs: Any) -> Any:
        place = next(n for n, prompt in enumerate(prompts) if left[n] and prompt == input_ids)
        limit, left[place] = left[place], 0
        return add(manager, input_ids, *args, **kwargs | {"max_new_tokens": limit, "eos_token_id": -1})

    ending = LogitsProcessorList([_EndAt(lengths, trainer.eos_token_ids)])
    with (
        replaced(model, "generate", functools.partial(model.generate, logits_processor=ending)),
        replaced(ContinuousBatchingManager, "add_request", add_request),
    ):
        yield


def stock(run: Run, plan: dict[str, Any], column: str, micro_batch: int, meter: Meter) -> None:
    recipe, steps = run.recipe(), json.loads((run.folder / GIVEN).read_text())
    online = recipe.online
    prompts = [prompt for step in steps for prompt, _ in step[:: online.samples_per_prompt]]

    class Given:
        """Both sides get the same token ids."""

        def __init__(self, **arguments: Any) -> None:
            super().__init__(reward_funcs=stand_in_for_trl, **arguments)  # type: ignore[call-arg]

        def _tokenize_prompts(self, numbers: list[str]) -> Any:
            return [prompts[int(number)] for number in numbers], None, {}

        def _generate_single_turn(self, asked: list[list[int]], *args: Any) -> Any:
            self.asked, lengths = asked, [length for _, length in steps[len(meter.result["samples"])]]
            with _ending_at(lengths, self), meter.sampling():
                drawn = super()._generate_single_turn(asked, *args)  # type: ignore[misc]
            meter.result["samples"].append(list(zip(asked, map(len, drawn[0]), strict=True)))
            return drawn

    def config(*, max_length: int, gradient_accumulation_steps: int, max_steps: int, **fields: Any) -> Any:
        return trl.GRPOConfig(gradient_accumulation_steps=len(steps[0]) // micro_batch, max_steps=len(steps), **fields)

    fields = {name: getattr(online, name) for name in ("temperature", "top_p", "top_k")}
    fields |= {"num_generations": online.samples_per_prompt, "max_completion_length": online.max_new_tokens}
    fields |= {"beta": recipe.loss.beta, "loss_type": recipe.loss.type, "shuffle_dataset": False}
    if column != "defaults" and plan["device"] == "cpu":
        fields["pad_to_multiple_of"] = None
    if column == "continuous":
        fields["use_transformers_continuous_batching"] = True
        # Pages as small as this let the samples of a short prompt share them.
        pages = sum((len(prompt) + online.max_new_tokens) // PAGE + 2 for prompt, _ in max(steps, key=len))
        fields["transformers_continuous_batching_config"] = {"page_size": PAGE, "num_blocks": pages}
    rows = [{"prompt": str(number)} for number in range(len(prompts))]
    trainer = stock_trainer(
        run, plan, micro_batch, rows=rows, mixins=(Given,), classes=(trl.GRPOTrainer, config), **fields
    )
    trainer.add_callback(meter)
    trainer.train()


def stand_in_for_trl(completions: list[str], **_: Any) -> list[float]:
    return stand_in(completions)


def main(run: Run, column: str, micro_batch: int) -> None:
    plan = json.loads(run.plan_file.read_text())
    meter = Meter(plan["device"])
    if column == "level":
        tune_process(plan["device"])
    if column == "ours":
        ours(run, meter)
    else:
        stock(run, plan, column, micro_batch, meter)
    (run.folder / "measured.json").write_text(json.dumps(meter.result))


if __name__ == "__main__":
    main(Run(sys.argv[1]), sys.argv[2], int(sys.argv[3]))

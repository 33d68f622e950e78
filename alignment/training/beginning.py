"""What a run does between wrapping its model and taking its first step."""

import contextlib
import json
from collections.abc import Callable, Iterable
from typing import Any

from transformers import TrainerCallback

from alignment import checkpoints
from alignment.models.loading import DTYPES
from alignment.models.scoring import Answer
from alignment.models.self_check import Harness, choose_route, rounds_coarsely
from alignment.models.sharded import trainable
from alignment.recipe.quantization import base_quantization
from alignment.runs import Run, write_json
from alignment.training import fallback, probe, ranks, strategy, trl_private
from alignment.training.reference import reference_folder, reference_log_probs
from alignment.training.stages.sft import Sft
from alignment.training.state import load_state, stored_curve
from alignment.training.trainer import StepTrainer
from alignment.training.validation import Validation

_OVERFLOW_CURES = {
    True: "fp16 probably overflowed: use hw.precision=fp32, or a GPU with bf16.",
    False: "Check the starting weights.",
}


class NoStepsLeft(Exception):
    """The checkpoint is of the last step, and is loaded. Trainer has no other way out before its first step."""


class Beginning(TrainerCallback):
    """What has to wait until the model is wrapped for its strategy, and come before the first step."""

    def __init__(self, trainer: StepTrainer, run: Run, vocabulary: int, validation: Validation | None = None) -> None:
        self.trainer, self.run, self.vocabulary, self.validation = trainer, run, vocabulary, validation
        name = run.record()["resumes_from"]
        self.checkpoint = checkpoints.read(run.checkpoints / name) if name else None
        if self.checkpoint:
            trainer.first_step, trainer.curve = self.checkpoint.step, stored_curve(self.checkpoint.folder)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer = self.trainer
        strategy.check(trainer.plan, trainer)
        if self.checkpoint and self.checkpoint.step == trainer.last_step:
            load_state(trainer, self.checkpoint.folder)
            raise NoStepsLeft
        self._check_path()
        if trainer.plan.device == "cuda":
            probe.try_worst_case(trainer)
        if trainer.uses_reference and not self.checkpoint:
            trainer.reference = self._reference(trainer.reference_batches)
        if self.validation:
            # Its own cache, since batches of other rows round otherwise, and nothing else may depend on validation.
            self.validation.score_start(lambda batches: self._reference(batches, "Validation reference", "validation"))
        if self.checkpoint:
            load_state(trainer, self.checkpoint.folder)
            state.global_step = self.checkpoint.step

    def _reference(
        self, batches: Callable[[], Iterable[list[Answer]]], title: str = "Reference", cache: str = ""
    ) -> dict[str, float]:
        trainer, run = self.trainer, self.run
        quantization = base_quantization(trainer.recipe, run.origin(), trainer.plan.precision)
        weights = run.record()["weights"]
        folder = reference_folder(weights, quantization, self.vocabulary, trainer.plan, trainer.image_settings) / cache
        cure = _OVERFLOW_CURES[trainer.args.fp16]
        return reference_log_probs(batches, trainer.score, folder, run.stop_file, cure, title)

    def _check_path(self) -> None:
        trainer = self.trainer
        trainer.model_wrapped.train()
        trl_private.ends_no_step(trainer)
        # DDP would wait for gradients that a failed micro-batch never gives. The others cannot defer the exchange.
        is_ddp = trainer.plan.sharding == "ddp"
        with trainer.accelerator.no_sync(trainer.model_wrapped) if is_ddp else contextlib.nullcontext():
            outcome = choose_route(_harness(trainer))
        trainer.fast = not outcome.route.is_plain
        ranks.say(outcome.warning or f"Self-check passed in {outcome.seconds:.1f} s: {outcome.route}.")
        if ranks.is_main():
            self.run.update(fast_path=trainer.fast, self_check=outcome.to_dict())
        if outcome.route != outcome.planned:
            fallback.make_room(trainer, outcome.route)

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        measured = max(ranks.gather(probe.peak_gib(self.trainer.plan.device)))
        if ranks.is_main():
            plan = json.loads(self.run.plan_file.read_text())
            write_json(self.run.plan_file, plan | {"measured_peak_gib": round(measured, 3)})


def _harness(trainer: StepTrainer) -> Harness:
    return Harness(
        model=trainer.model,
        forward=trainer.model_wrapped,
        tokenizer=trainer.processing_class,
        device=trainer.args.device,
        dtype=DTYPES[trainer.plan.precision],
        coarse=rounds_coarsely(trainer.recipe, trainer.plan.precision),
        backward=trainer.accelerator.backward if trainer.takes_gradients and trainable(trainer.model) else None,
        gather=ranks.gather,
        sharding=trainer.plan.sharding if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled else "",
        longest=trainer.recipe.train.max_length,
        pack=trainer.packed_batch if trainer.recipe.train.packing and isinstance(trainer, Sft) else None,
        router_loss=not trainer.recipe.stage_spec.is_scorer and bool(trl_private.router_options(trainer)),
    )

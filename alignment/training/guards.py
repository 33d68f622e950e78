"""Stops a run that would otherwise end well with a wrong model."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback

from alignment.errors import RunFailed
from alignment.models.self_check import rounds_coarsely
from alignment.models.sharded import full_shape, trainable, whole
from alignment.models.value import policy_weights
from alignment.recipe.image_schema import LANGUAGE
from alignment.training.trainer import StepTrainer

# A loss scaler starts at 2**16 and halves at each overflow, so more skips than this in a row are not its doing.
MOST_SKIPS = 20
MOST_ZERO_LOSSES = 3
STEPS_TO_MOVE = 3
_SAMPLED_VALUES = 2**21
_LEAST_MOVE = 1e-14  # A weight that starts at 0 shows any update, also one that is lost on every other.


class Guards(TrainerCallback):
    """Every rank sees the same figures, so all of them stop together."""

    def __init__(self, trainer: StepTrainer) -> None:
        self.trainer = trainer
        self.skips = self.zero_losses = self.updates = self.idle_steps = 0
        self.before: list[Tensor] = []

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        if not trainable(self.trainer.model):
            raise RunFailed("No weight is trainable. Check method, lora.targets and freeze.modules.")
        # Late in a resumed run the learning rate may rightly be too small to move anything.
        self.before = self._sample() if self.trainer.first_step == 0 else []

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **kwargs: Any) -> None:
        if "loss" not in logs:
            return
        step = state.global_step
        # DeepSpeed reports a norm that is not finite as -1. A fused optimizer skips without telling accelerate.
        overflowed = not 0 <= logs.get("grad_norm", 0) < math.inf
        skipped = args.fp16 and (overflowed or self.trainer.accelerator.optimizer_step_was_skipped)
        self._check_finite(step, logs["loss"], overflowed, skipped)
        online = self.trainer.recipe.is_online
        if not online:  # There the loss is rightly 0, since advantages add up to 0.
            self._check_zero(step, logs["loss"])
        if step == 1 and self.trainer.uses_reference:
            self._check_reference(logs)
        if not skipped and logs["learning_rate"] > 0:
            # A step without images gives a connector or a tower no gradient.
            idle = (online or LANGUAGE not in self.trainer.recipe.images.parts) and logs.get("grad_norm") == 0
            self.idle_steps += idle
            self.updates += not idle
        # An online stage has a guard of its own for a reward that never varies.
        ended = step == self.trainer.last_step and (self.updates or not self.idle_steps or not online)
        if self.before and (self.updates >= STEPS_TO_MOVE or ended):
            self._check_moved(step)

    def _overflow_cure(self) -> str:
        if self.trainer.plan.precision == "fp16" and not self.trainer.takes_gradients:
            return "Lower train.lr or mezo.eps. If this is the first step, fp16 overflowed: use hw.precision=bf16."
        if self.trainer.plan.precision == "fp16":
            return "fp16 probably overflowed: use hw.precision=fp32, or a GPU with bf16, or lower train.lr."
        return "Lower train.lr. If this is the first step, check the starting weights."

    def _check_finite(self, step: int, loss: float, overflowed: bool, skipped: bool) -> None:
        self.skips = self.skips + 1 if skipped else 0
        if not math.isfinite(loss):
            raise RunFailed(f"The loss is {loss} at step {step}. {self._overflow_cure()}")
        if self.skips > MOST_SKIPS:
            raise RunFailed(f"The gradients overflowed in {self.skips} steps in a row. {self._overflow_cure()}")
        if overflowed and not skipped:
            raise RunFailed(f"The gradients are not finite at step {step}. {self._overflow_cure()}")

    def _check_zero(self, step: int, loss: float) -> None:
        recipe = self.trainer.recipe
        # A hinge loss is 0 once every margin is met, but it cannot start there.
        may_be_zero = step > 1 and set(recipe.loss_types) <= set(recipe.stage_spec.losses_reaching_zero)
        self.zero_losses = self.zero_losses + 1 if loss == 0 and not may_be_zero else 0
        if self.zero_losses >= min(step, MOST_ZERO_LOSSES):
            raise RunFailed(
                f"The loss is exactly 0 at step {step}, so nothing is learned: scores overflowed or ran away. "
                f"{self._overflow_cure()}"
            )

    def _check_reference(self, logs: dict[str, float]) -> None:
        recipe, plan = self.trainer.recipe, self.trainer.plan
        if recipe.train.dropout or recipe.trl.get("neftune_noise_alpha"):
            return
        # Rounding moves a log-probability in proportion to its size.
        share = 2e-2 if rounds_coarsely(recipe, plan.precision) else 1e-4
        for side in ("chosen", "rejected"):
            gap = abs(logs.get(f"log_ratios/{side}", logs.get(f"rewards/{side}", 0) / recipe.loss.beta))
            if gap > share * (abs(logs.get(f"logps/{side}", 0)) + 10):
                raise RunFailed(
                    f"Before any update, policy and reference differ by {gap:.3g} in log-probability; they should be "
                    "one model. Either its forward pass is random, or the cache is stale: delete alignment/reference "
                    "under $XDG_CACHE_HOME (default ~/.cache)."
                )

    def _check_moved(self, step: int) -> None:
        pairs = list(zip(self.before, self._sample(), strict=True))
        if all(torch.allclose(old, new, rtol=0, atol=_LEAST_MOVE) for old, new in pairs):
            idle = "Every step was skipped or had a learning rate of 0: train for longer."
            if self.idle_steps and not self.updates:
                idle = "No step had a gradient: train for longer, on rows with images, or add language to images.train."
            cure = "Raise train.lr." if self.updates else idle
            raise RunFailed(f"The weights have not moved in {step} step(s). {cure}")
        # A gradient takes about half of the weights away from 0, and decay none.
        if self.trainer.recipe.train.weight_decay and not any((new.abs() > old.abs()).any() for old, new in pairs):
            raise RunFailed(
                f"The weights have not moved in {step} step(s), except by weight decay: the gradients are 0, or too "
                "small beside it. Raise train.lr, or lower train.weight_decay."
            )
        self.before = []

    def _sample(self) -> list[Tensor]:
        """Values from all over every trainable matrix, since any one of them may be idle, as an unrouted expert is."""
        parameters = list(policy_weights(self.trainer.model).values())
        matrices = [parameter for parameter in parameters if len(full_shape(parameter)) > 1] or parameters
        each = max(1, _SAMPLED_VALUES // len(matrices))
        flat = (whole(matrix).flatten() for matrix in matrices)
        # An odd stride does not stay in one column.
        return [values[:: len(values) // each | 1].to("cpu", torch.float32, copy=True) for values in flat]

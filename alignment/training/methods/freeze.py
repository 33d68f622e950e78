"""Partial fine-tuning. models/subset.py picks the weights; this keeps the backward pass out of lower layers."""

from typing import Any

from alignment.training import trl_private
from alignment.training.trainer import StepTrainer


class FreezeSteps(StepTrainer):
    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        # Gradient checkpointing has just asked for the embeddings' gradient, which only its reentrant form needs.
        if not (self.args.activation_checkpointing_kwargs or {}).get("use_reentrant"):
            self.model.disable_input_require_grads()
        return super().create_optimizer(*args, **kwargs)

    def create_scheduler(self, *args: Any, **kwargs: Any) -> Any:
        # The model is wrapped by now. Its tables may have been hidden from FSDP, and TRL's head looks for them.
        trl_private.show_token_tables_again(self.model)
        return super().create_scheduler(*args, **kwargs)

"""GaLore: all weights train, with the optimizer's state kept for a low-rank projection of each gradient."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from alignment.errors import UserError, suggest
from alignment.planning.hardware import Machine
from alignment.planning.methods import SHARDED, distinct, picked_weights, trained_weights
from alignment.planning.step_sizes import Projection
from alignment.recipe.checks import above_zero, refuse_ignored
from alignment.recipe.schema import Recipe
from alignment.recipe.shape import anatomy_of
from alignment.specs import Method, Trains

SVDS = ("exact", "randomized")
# The values of train.optimizer that galore-torch has a form of, by the name of that form.
GALORE_OPTIMIZERS = {
    **dict.fromkeys(("adamw", "adamw_torch", "adamw_torch_fused"), "adamw"),
    **dict.fromkeys(("adamw_8bit", "adamw_bnb_8bit"), "adamw_8bit"),
    "adafactor": "adafactor",
}
UPDATE_BLOCK = 2**24  # Elements of a weight that GaLore does not project, which are updated at a time.
_FP32 = 4
EXPERTS_REFUSAL = (
    "method=galore projects matrices, and a mixture's experts are stacked in one tensor, so most of this model would "
    "keep a full-size optimizer state. Use method=freeze, lora or qlora."
)


class _Galore(Method):
    def check(self, recipe: Recipe) -> None:
        galore = recipe.galore
        above_zero("galore", galore, "rank", "update_gap", "scale")
        refuse_ignored(recipe, "builds its own optimizer", "optim_args")
        if galore.svd not in SVDS:
            raise UserError(f"There is no galore.svd={galore.svd}. {suggest(galore.svd, SVDS)}")
        if galore.targets == []:
            raise UserError("galore.targets is empty, so nothing would be projected. Remove it to project every layer.")
        if recipe.train.optimizer not in GALORE_OPTIMIZERS:
            raise UserError(
                f"method=galore has no form of train.optimizer={recipe.train.optimizer}. "
                "Use adamw, adamw_8bit or adafactor."
            )

    def check_machine(self, recipe: Recipe, machine: Machine, precision: str) -> None:
        if recipe.model.shape and anatomy_of(recipe.model.shape).has_experts:
            raise UserError(EXPERTS_REFUSAL)
        if precision == "fp16":
            raise UserError(
                "method=galore cannot run in fp16: it keeps half-precision weights, and the loss scaler that fp16 "
                "needs takes only fp32 gradients. Use a GPU with bf16, or hw.precision=fp32 at twice the memory, or "
                "method=freeze, lora or qlora."
            )
        if recipe.galore.layerwise and machine.world_size > 1:
            raise UserError(
                f"galore.layerwise=true updates a matrix before {machine.world_size} devices could average its "
                "gradient. Use hw.devices=1 on one node, or galore.layerwise=false."
            )
        if recipe.galore.layerwise and (recipe.hw.micro_batch or recipe.train.global_batch) < recipe.train.global_batch:
            raise UserError(
                "galore.layerwise=true keeps no gradients, so it cannot accumulate them over micro-batches. Leave out "
                f"hw.micro_batch, set train.global_batch={recipe.hw.micro_batch}, or use galore.layerwise=false."
            )

    def is_layerwise(self, recipe: Recipe) -> bool:
        return recipe.galore.layerwise

    def step_fields(self, recipe: Recipe, compute: int, gpus: int) -> dict[str, Any]:
        return {"projection": _projection(recipe, compute)}

    def deviations(self, recipe: Recipe) -> list[str]:
        if recipe.galore.layerwise and recipe.train.max_grad_norm:
            return [
                f"clipping: none in place of {recipe.train.max_grad_norm:g}, since galore.layerwise=true updates "
                "before the gradient's norm is known"
            ]
        return []

    def leaner_forms(self, recipe: Recipe, fit: Callable[[Recipe], str | None]) -> Iterator[str]:
        """The layer-wise form takes a step in one micro-batch, so it may need a smaller global batch."""
        if recipe.train.optimizer == "adamw":
            in_8_bits = dataclasses.replace(recipe, train=dataclasses.replace(recipe.train, optimizer="adamw_8bit"))
            if how := fit(in_8_bits):
                yield f"train.optimizer=adamw_8bit, which changes the experiment ({how})"
        whole = dataclasses.replace(recipe, galore=dataclasses.replace(recipe.galore, layerwise=False))
        if recipe.galore.layerwise and (how := fit(whole)):
            yield f"galore.layerwise=false, which allows gradient accumulation ({how})"
        layerwise = dataclasses.replace(recipe, galore=dataclasses.replace(recipe.galore, layerwise=True))
        batch = recipe.train.global_batch
        while batch:
            if how := fit(dataclasses.replace(layerwise, train=dataclasses.replace(recipe.train, global_batch=batch))):
                yield f"galore.layerwise=true train.global_batch={batch}, which changes the experiment ({how})"
                return
            batch //= 2


def _projection(recipe: Recipe, compute: int) -> Projection:
    galore, weights = recipe.galore, distinct(trained_weights(recipe))
    matrices = [each for each in weights if len(each.sizes) == 2]
    projected = picked_weights(recipe, matrices, galore.targets, "galore.targets") if galore.targets else None
    projected = projected or [each for each in matrices if each.layer is not None and not each.role]
    if not projected:
        raise UserError(
            "method=galore projects the language model's layers, which images.train leaves frozen. Name other "
            "matrices in galore.targets, or use method=full."
        )
    form = GALORE_OPTIMIZERS[recipe.train.optimizer]
    # Adafactor keeps a row and a column for each matrix, which is next to nothing.
    moments = {"adamw": 2 * _FP32, "adamw_8bit": 2, "adafactor": 0}[form]
    names = {each.name for each in projected}
    plain = [each.size for each in weights if each.name not in names]
    sides = [sorted(each.sizes) for each in projected]
    state = sum(min(galore.rank, short) * (moments * long + _FP32 * short) for short, long in sides)
    # Half-precision weights and gradients are widened for the update, one at a time.
    widened = 2 * (compute < _FP32)
    factors = galore.svd == "exact"
    matrix = max(short * (long * (widened + 2) + factors * short) for short, long in sides)
    block = max(plain, default=0) if form == "adafactor" else min(max(plain, default=0), UPDATE_BLOCK)
    return Projection(
        state=state + moments * sum(plain),
        scratch=_FP32 * max(matrix, block * (widened + (0 if form == "adamw_8bit" else 2))),
        layerwise=galore.layerwise,
    )


GALORE = _Galore(
    name="galore",
    trains=Trains.ALL,
    mixin="alignment.training.methods.galore:GaloreSteps",
    half_weights=True,
    section="galore",
    refused_strategies=dict.fromkeys(
        SHARDED, "method=galore needs each gradient whole for its SVD; hw.sharding=ddp uses several GPUs"
    ),
    leaner=("lora", "qlora"),
)

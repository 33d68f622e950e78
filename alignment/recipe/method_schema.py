"""The `freeze.*`, `galore.*` and `mezo.*` keys."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from alignment.errors import UserError, suggest

if TYPE_CHECKING:
    from alignment.recipe.schema import Recipe

DEFAULT_TRAINED_LAYERS = 2
SVDS = ("exact", "randomized")
# The values of train.optimizer that galore-torch has a form of, by the name of that form.
GALORE_OPTIMIZERS = {
    **dict.fromkeys(("adamw", "adamw_torch", "adamw_torch_fused"), "adamw"),
    **dict.fromkeys(("adamw_8bit", "adamw_bnb_8bit"), "adamw_8bit"),
    "adafactor": "adafactor",
}


@dataclass
class Freeze:
    layers: int | None = None  # Train the last this many layers. Default: 2, or none when `modules` is given.
    modules: list[str] | None = None  # Train what these match too: ends of names, such as `mlp` or `layers.1?.*_proj`.

    @property
    def last_layers(self) -> int:
        if self.layers is None:
            return 0 if self.modules else DEFAULT_TRAINED_LAYERS
        return self.layers


@dataclass
class Galore:
    rank: int = 128  # Of the projected gradients.
    update_gap: int = 200  # Steps between new projections.
    scale: float = 2.0  # Multiplies the update of a projected matrix.
    targets: list[str] | None = None  # Matrices to project, named as in `freeze.modules`. Default: all in the layers.
    svd: str = "exact"  # exact, or randomized, which is much faster on large matrices.
    layerwise: bool = False  # Update each matrix as its gradient arrives. One device, one pass a step, no clipping.


@dataclass
class Mezo:
    eps: float = 1e-3  # The size of the perturbation of each weight.
    lora: bool = False  # Perturb LoRA adapters instead of all weights.
    eval_steps: int | None = None  # Steps between measurements of the held-out loss, which change nothing.


def check_method(recipe: "Recipe") -> None:
    if check := {"freeze": _check_freeze, "galore": _check_galore, "mezo": _check_mezo}.get(recipe.method):
        check(recipe)


def _above_zero(section: str, values: object, *names: str) -> None:
    for name in names:
        if (value := getattr(values, name)) is not None and not 0 < value < math.inf:
            raise UserError(f"{section}.{name} is {value}. Set it above 0.")


def _refuse_ignored(recipe: "Recipe", why: str, *fields: str) -> None:
    for name in fields:
        if name in recipe.trl:
            raise UserError(f"method={recipe.method} {why}, so it would ignore trl.{name}. Remove it.")


def _check_freeze(recipe: "Recipe") -> None:
    freeze, shape = recipe.freeze, recipe.model.shape
    if freeze.last_layers < 0 or not (freeze.last_layers or freeze.modules):
        raise UserError(
            f"freeze.layers is {freeze.layers}, so nothing would train. Set it above 0, or name freeze.modules."
        )
    if shape and (freeze.layers or 0) > shape.layers:
        raise UserError(
            f"freeze.layers={freeze.layers} is more than this model's {shape.layers} layers. Lower it, or use "
            "method=full."
        )


def _check_galore(recipe: "Recipe") -> None:
    galore = recipe.galore
    _above_zero("galore", galore, "rank", "update_gap", "scale")
    _refuse_ignored(recipe, "builds its own optimizer", "optim_args")
    if galore.svd not in SVDS:
        raise UserError(f"There is no galore.svd={galore.svd}. {suggest(galore.svd, SVDS)}")
    if galore.targets == []:
        raise UserError("galore.targets is empty, so nothing would be projected. Remove it to project every layer.")
    if recipe.train.optimizer not in GALORE_OPTIMIZERS:
        raise UserError(
            f"method=galore has no form of train.optimizer={recipe.train.optimizer}. "
            "Use adamw, adamw_8bit or adafactor."
        )


def _check_mezo(recipe: "Recipe") -> None:
    _above_zero("mezo", recipe.mezo, "eps", "eval_steps")
    if recipe.is_online:
        raise UserError(
            f"method=mezo cannot run {recipe.stage}: the value of its loss says nothing about the policy, only its "
            "gradient does. Use method=lora or qlora."
        )
    if recipe.train.optimizer != "sgd":
        raise UserError(
            f"method=mezo keeps no optimizer state, so it would ignore train.optimizer={recipe.train.optimizer}. "
            "Set train.optimizer=sgd, which is the step that it takes."
        )
    _refuse_ignored(recipe, "keeps no optimizer state", "optim_args", "adam_beta1", "adam_beta2")
    _refuse_ignored(recipe, "keeps no activations", "activation_offloading", "activation_checkpointing_kwargs")
    if recipe.hw.checkpointing:
        raise UserError("method=mezo keeps no activations, so there is nothing to recompute. Remove hw.checkpointing.")
    if recipe.trl.get("torch_compile"):
        raise UserError(
            "method=mezo swaps weights in every pass, which a compiled model would miss. Remove trl.torch_compile."
        )
    # A backward pass treats these weights as constants. A difference of two losses cannot.
    for key, used in (
        ("loss.type=dft", "dft" in recipe.loss_types),
        ("trl.use_weighting", recipe.trl.get("use_weighting")),
    ):
        if used:
            raise UserError(
                f"{key} weights the loss by the policy's own probabilities, which method=mezo would optimize too. "
                "Remove it, or use method=lora."
            )

"""What a method adds to a plan: where it can run, what it holds, and what the user should know."""

from typing import Any

from alignment.planning import images
from alignment.planning.earlier_run import is_lora_after_dora
from alignment.planning.hardware import Machine
from alignment.planning.step_sizes import Subset
from alignment.planning.weights import Weight, listed_weights, matching, seeing_weights
from alignment.recipe.image_schema import LANGUAGE
from alignment.recipe.schema import Recipe
from alignment.recipe.shape import Shape, anatomy_of

SHARDED = ("zero2", "zero3", "fsdp")


def noise_span(weights: int) -> int:
    """Elements that take their noise from one slice of the step's table. It depends on the model alone."""
    return min(max(weights // 256, 2**16), 2**21)


def is_layerwise(recipe: Recipe) -> bool:
    return recipe.method_spec.is_layerwise(recipe)


def check(recipe: Recipe, machine: Machine, precision: str) -> None:
    recipe.method_spec.check_machine(recipe, machine, precision)


def obstacle(recipe: Recipe, machine: Machine, sharding: str) -> str | None:
    method = recipe.method_spec
    if sharding == "device_map":
        if method.gradients:
            return "only method=mezo splits a model by device map; zero3 and fsdp split it for the others"
        if machine.is_cpu or machine.devices == 1 or machine.nodes > 1:
            return "it needs several GPUs in one node"
    if sharding in method.refused_strategies:
        return method.refused_strategies[sharding]
    if is_layerwise(recipe) and sharding != "none":
        return f"{method.name}.layerwise=true drops each gradient before it could be exchanged"
    return None


def layers_per_card(shape: Shape, cards: int) -> list[int]:
    """The device map. The first GPU also holds all that is outside the layers, so it takes fewer of them."""
    anatomy = anatomy_of(shape)
    inner, outer = (sum(each.size for each in part if not each.tied) for part in (anatomy.inner, anatomy.outer))
    outside = outer / inner * shape.layers
    first = min(max(round((shape.layers + outside) / cards - outside), 0), shape.layers)
    each, extra = divmod(shape.layers - first, max(cards - 1, 1))
    return [first, *(each + (card < extra) for card in range(cards - 1))]


def step_fields(recipe: Recipe, compute: int, cards: int) -> dict[str, Any]:
    return recipe.method_spec.step_fields(recipe, compute, cards)


def deviations(recipe: Recipe) -> list[str]:
    return recipe.method_spec.deviations(recipe)


def notes(recipe: Recipe, precision: str, sharding: str) -> list[str]:
    notes = []
    if precision != "fp32" and recipe.method_spec.half_weights and not recipe.uses_adapter:
        notes.append(
            f"The weights stay in half precision ({precision}) with no fp32 copy, as published. Updates are rounded "
            "stochastically, so that small ones still count."
        )
    if sharding == "device_map":
        notes.append("One process splits the layers over the GPUs, which work in turn.")
    if is_lora_after_dora(recipe):
        notes.append("The starting adapter is DoRA, so model/ will be a DoRA adapter too, which holds both stages.")
    return notes + recipe.method_spec.notes(recipe, precision, sharding)


def weights_of(recipe: Recipe) -> tuple[Weight, ...]:
    assert recipe.model.shape is not None
    return listed_weights(recipe.model.shape, recipe.stage_spec.is_scorer)


def trained_weights(recipe: Recipe) -> list[Weight]:
    """Of all the parts that train."""
    assert recipe.model.shape is not None
    language = (each for each in weights_of(recipe) if LANGUAGE in recipe.images.parts or each.name == "score.weight")
    return [*language, *seeing_weights(anatomy_of(recipe.model.shape), images.parts_of(recipe))]


def frozen_language(recipe: Recipe) -> Subset:
    """Of the language model, only a reward model's head trains."""
    assert recipe.model.shape is not None
    score = sum(each.size for each in weights_of(recipe) if each.name == "score.weight")
    return Subset(score, (0,) * len(anatomy_of(recipe.model.shape).order), (), False, False, False)


def picked_weights(recipe: Recipe, among: list[Weight], patterns: list[str], key: str) -> list[Weight]:
    names = matching((each.name for each in among), patterns, key, recipe.smoke)
    return [each for each in among if each.name in names]


def distinct(weights: list[Weight]) -> list[Weight]:
    """A tied head counts only where the embedding is not among them."""
    embedding = any(each.role == "embedding" for each in weights)
    return [each for each in weights if not each.tied or (each.role == "head" and not embedding)]

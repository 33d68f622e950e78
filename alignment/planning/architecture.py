"""What a model's architecture adds to a plan's refusals, deviations and notes."""

from collections.abc import Callable

from alignment.planning import earlier_run, images
from alignment.recipe.anatomy import Anatomy, Weight
from alignment.recipe.quantization import quantization_notes
from alignment.recipe.schema import Recipe
from alignment.recipe.shape import anatomy_of, config_of
from alignment.recipe.targets import adapted_weights, is_stack

_HEAVY_ROUTER_LOSS = 0.1  # The loss is at least the number of experts for a token. Most configs have 0.001 to 0.02.


def check(recipe: Recipe) -> None:
    """Refuses what the loader would refuse."""
    assert recipe.model.shape is not None
    earlier_run.quantization(recipe)
    images.check(recipe)
    if recipe.uses_adapter:
        images.check_adapters(recipe, adapted_weights(recipe, earlier_run.adaptable(recipe)))


def deviations(recipe: Recipe) -> list[str]:
    assert recipe.model.shape is not None
    lines, fixed = [], anatomy_of(recipe.model.shape).fixed_rope
    if weight := _router_loss(recipe):
        lines.append(
            f"micro-batch: the router's load-balancing loss (weight {weight:g}) is taken over each micro-batch, so it "
            "varies with the hardware; trl.router_aux_loss_coef=0 leaves it out"
        )
    if fixed and recipe.train.max_length > fixed:
        lines.append(
            f"micro-batch: one row of over {fixed:,} tokens changes the rotary frequencies of all the rows beside it; "
            f"train.max_length={fixed} avoids that"
        )
    return lines


def _router_loss(recipe: Recipe) -> float:
    assert recipe.model.shape is not None
    own, stage = anatomy_of(recipe.model.shape).router_loss, recipe.stage_spec
    if own is None or stage.is_scorer:
        return 0
    if (given := recipe.trl.get("router_aux_loss_coef")) is not None:
        return given
    config = config_of(recipe.model.shape)
    return own if stage.balances_experts or (config.get("text_config") or config).get("output_router_logits") else 0


def notes(recipe: Recipe) -> list[str]:
    assert recipe.model.shape is not None
    anatomy, lines = anatomy_of(recipe.model.shape), quantization_notes(recipe, earlier_run.start(recipe).config)
    if recipe.uses_adapter and any(map(is_stack, among := earlier_run.adaptable(recipe))):
        lines.append(
            f"Each expert has its own adapter of rank {recipe.lora.r}."
            if any(map(is_stack, adapted_weights(recipe, among)))
            else "lora.targets leaves the routed experts without adapters. Add `experts` to it to adapt them."
        )
    if recipe.uses_adapter and (names := _most_of_layers(anatomy, lambda weight: not weight.lora)):
        lines.append(f"LoRA cannot adapt most of this model's weights, which stay as they are: {names}.")
    if (bits := recipe.method_spec.bits) and (names := _most_of_layers(anatomy, lambda each: bits not in each.bits)):
        lines.append(f"method={recipe.method} cannot quantize most of this model's weights: {names}.")
    if _router_loss(recipe) >= _HEAVY_ROUTER_LOSS and "router_aux_loss_coef" not in recipe.trl:
        lines.append(
            f"Its config gives the router's loss a weight of {_router_loss(recipe):g}, which can outweigh what the "
            "data teaches. Add trl.router_aux_loss_coef=0 unless you want that."
        )
    if recipe.hw.share_prefixes and anatomy.obstacle:
        lines.append(f"This model takes the plain padded path: {anatomy.obstacle}.")
    if images.per_row(recipe):
        lines += images.notes(recipe)
    elif idle := sum(each.size for each in anatomy.outer if each.role == "idle"):
        lines.append(f"It trains on text. The {idle:,} parameters of its towers are loaded, and stay as they are.")
    return lines


def _most_of_layers(anatomy: Anatomy, is_among: Callable[[Weight], bool]) -> str:
    """The names of the larger of these weights, if they are over half of all that the layers have."""
    found = [each for each in anatomy.inner if is_among(each)]
    if 2 * sum(each.size for each in found) <= sum(each.size for each in anatomy.inner):
        return ""
    floor = max(each.size for each in found) / 4
    names = (each.module.removeprefix(f"{anatomy.prefix}.{each.layer}.") for each in found if each.size >= floor)
    return ", ".join(list(dict.fromkeys(names))[:4])

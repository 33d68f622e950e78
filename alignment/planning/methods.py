"""What freeze, GaLore and MeZO add to a plan: where they can run, what they hold, and what the user should know."""

from typing import Any

from alignment.errors import UserError
from alignment.planning.hardware import Machine
from alignment.planning.step import ALIASES, Perturbation, Projection, Subset, layer_linears
from alignment.planning.weights import FAMILIES, Weight, listed_weights, matching
from alignment.recipe.method_schema import GALORE_OPTIMIZERS
from alignment.recipe.schema import Recipe
from alignment.recipe.shape import Shape

HALF_WEIGHT_METHODS = ("galore", "mezo")
UPDATE_BLOCK = 2**24  # Elements of a weight that GaLore does not project, which are updated at a time.
_FP32 = 4
# The share of a table that a perturbation cannot be subtracted from exactly, for each unit of mezo.eps. It is an
# allowance: weights with a spread of 0.01 lose a tenth at 1e-3, and wider ones less.
_LOST_PER_EPS = 100
_MIXTURES = ("moe", "mixtral", "gpt_oss", "deepseek_v", "dbrx", "jamba", "llama4")  # Parts of their `model_type`.
EXPERTS_REFUSAL = (
    "method=galore projects matrices, and a mixture's experts are stacked in one tensor, so most of this model would "
    "keep a full-size optimizer state. Use method=freeze, lora or qlora."
)
_SHARDED = ("zero2", "zero3", "fsdp")


def noise_span(weights: int) -> int:
    """Elements that take their noise from one slice of the step's table. It depends on the model alone."""
    return min(max(weights // 256, 2**16), 2**21)


def is_layerwise(recipe: Recipe) -> bool:
    return recipe.method == "galore" and recipe.galore.layerwise


def check(recipe: Recipe, machine: Machine, precision: str) -> None:
    """Refuse what no strategy would make possible."""
    if recipe.method != "galore":
        return
    if recipe.model.shape and any(part in recipe.model.shape.family for part in _MIXTURES):
        raise UserError(EXPERTS_REFUSAL)
    if precision == "fp16":
        raise UserError(
            "method=galore cannot run in fp16: it keeps half-precision weights, and the loss scaler that fp16 needs "
            "takes only fp32 gradients. Use a card with bf16, or hw.precision=fp32 at twice the memory, or "
            "method=freeze, lora or qlora."
        )
    if recipe.galore.layerwise and machine.world_size > 1:
        raise UserError(
            f"galore.layerwise=true updates a matrix before {machine.world_size} devices could average its gradient. "
            "Use hw.devices=1 on one node, or galore.layerwise=false."
        )
    if recipe.galore.layerwise and (recipe.hw.micro_batch or recipe.train.global_batch) < recipe.train.global_batch:
        raise UserError(
            "galore.layerwise=true keeps no gradients, so it cannot add up passes. Leave out hw.micro_batch, set "
            f"train.global_batch={recipe.hw.micro_batch}, or use galore.layerwise=false."
        )


def obstacle(recipe: Recipe, machine: Machine, sharding: str) -> str | None:
    if sharding == "device_map":
        if recipe.method != "mezo":
            return "only method=mezo splits a model by device map; zero3 and fsdp split it for the others"
        if machine.is_cpu or machine.devices == 1 or machine.nodes > 1:
            return "it needs several cards in one node"
    if recipe.method == "mezo" and sharding in _SHARDED:
        return (
            "method=mezo has no gradients or optimizer state to shard, and needs its weights whole; "
            "hw.sharding=device_map splits a model that is too large for one card, and ddp splits the batch"
        )
    if recipe.method == "galore" and sharding in _SHARDED:
        return "method=galore needs each gradient whole for its SVD; hw.sharding=ddp uses several devices"
    if is_layerwise(recipe) and sharding != "none":
        return "galore.layerwise=true drops each gradient before it could be exchanged"
    return None


def layers_per_card(shape: Shape, cards: int) -> list[int]:
    """The device map. The first card also holds all that is outside the layers, so it takes fewer of them."""
    layer = sum(each.size for each in listed_weights(shape, False) if each.layer == 0)
    outer = shape.parameters / layer - shape.layers
    first = min(max(round((shape.layers + outer) / cards - outer), 0), shape.layers)
    each, extra = divmod(shape.layers - first, max(cards - 1, 1))
    return [first, *(each + (card < extra) for card in range(cards - 1))]


def step_fields(recipe: Recipe, compute: int, cards: int) -> dict[str, Any]:
    """The fields of a Step that the method decides. `cards`: how many the model is split over."""
    assert recipe.model.shape is not None
    if recipe.method == "freeze":
        return {"subset": _subset(recipe)}
    if recipe.method == "galore":
        return {"projection": _projection(recipe, compute)}
    if recipe.method == "mezo":
        lost = min(1.0, _LOST_PER_EPS * recipe.mezo.eps)
        placed = tuple(layers_per_card(recipe.model.shape, cards))
        return {"perturbation": Perturbation(lost, placed), "optimizer_state": 0}
    return {}


def _weights(recipe: Recipe) -> tuple[Weight, ...]:
    assert recipe.model.shape is not None
    return listed_weights(recipe.model.shape, recipe.stage == "reward")


def _picked(recipe: Recipe, among: list[Weight], patterns: list[str], key: str) -> list[Weight] | None:
    """None where only the loaded model can tell."""
    assert recipe.model.shape is not None
    try:
        names = matching((each.name for each in among), patterns, key, recipe.smoke)
    except UserError:
        if recipe.model.shape.family in FAMILIES:
            raise
        return None
    return [each for each in among if each.name in names]


def _distinct(shape: Shape, weights: list[Weight]) -> list[Weight]:
    tied = shape.tied_embeddings and any(each.role == "embedding" for each in weights)
    return [each for each in weights if not (tied and each.role == "head")]


def _subset(recipe: Recipe) -> Subset:
    shape, weights = recipe.model.shape, list(_weights(recipe))
    assert shape is not None
    picked = _picked(recipe, weights, recipe.freeze.modules or [], "freeze.modules")
    first = shape.layers - recipe.freeze.last_layers
    last = [each for each in weights if each.name == "score.weight" or (each.layer is not None and each.layer >= first)]
    trained = list(dict.fromkeys([*(weights if picked is None else picked), *last]))
    roles = {each.role for each in trained}
    if shape.tied_embeddings and roles & {"embedding", "head"}:
        roles |= {"embedding", "head"}
    per_layer = [0] * shape.layers
    for each in trained:
        if each.layer is not None:
            per_layer[each.layer] += each.size
    modules = {each.name.split(".")[-2] for each in trained if each.layer is not None and len(each.sizes) == 2}
    linears = {name for module in modules for name in ALIASES.get(module, (module,))}
    return Subset(
        parameters=sum(each.size for each in _distinct(shape, trained)),
        per_layer=tuple(per_layer),
        linears=tuple(each.name for each in layer_linears(shape) if each.name in linears),
        embedding="embedding" in roles,
        inputs=bool(roles & {"embedding", "input"}),
        head="head" in roles,
    )


def _projection(recipe: Recipe, compute: int) -> Projection:
    galore, shape = recipe.galore, recipe.model.shape
    assert shape is not None
    weights = _distinct(shape, list(_weights(recipe)))
    matrices = [each for each in weights if len(each.sizes) == 2]
    projected = _picked(recipe, matrices, galore.targets, "galore.targets") if galore.targets else None
    projected = projected or [each for each in matrices if each.layer is not None]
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


def deviations(recipe: Recipe) -> list[str]:
    if is_layerwise(recipe) and recipe.train.max_grad_norm:
        return [
            f"clipping: none in place of {recipe.train.max_grad_norm:g}, since galore.layerwise=true updates before "
            "the gradient's norm is known"
        ]
    return []


def notes(recipe: Recipe, precision: str, sharding: str) -> list[str]:
    shape, notes = recipe.model.shape, []
    assert shape is not None
    if precision != "fp32" and recipe.method == "freeze":
        notes.append(f"Frozen weights are held in {precision}, and are saved as they were. What trains is in fp32.")
    elif precision != "fp32" and recipe.method in HALF_WEIGHT_METHODS and not recipe.uses_adapter:
        notes.append(
            f"The weights stay in half precision ({precision}) with no fp32 copy, as published. Updates are rounded "
            "stochastically, so that small ones still count."
        )
    if recipe.method == "mezo" and sharding == "ddp":
        notes.append("Each rank holds the whole model. Ranks exchange their losses, and no gradients.")
    if sharding == "device_map":
        notes.append("One process splits the layers over the cards, which work in turn.")
    key, patterns = {
        "freeze": ("freeze.modules", recipe.freeze.modules),
        "galore": ("galore.targets", recipe.galore.targets),
    }.get(recipe.method, ("", None))
    if patterns and shape.family not in FAMILIES:
        notes.append(f"For the {shape.family} architecture, {key} is checked only once the model is loaded.")
    return notes

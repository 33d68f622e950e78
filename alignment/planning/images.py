"""What images add to a plan: which ones it counts on, its refusals and cures, their arithmetic and their cache."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from alignment.errors import UserError
from alignment.planning.host import GIB
from alignment.planning.step_sizes import Seen, Step
from alignment.planning.weights import Parts, adaptable, seeing_weights
from alignment.recipe.image_schema import CONNECTOR, LANGUAGE, TOWER
from alignment.recipe.processors import SIDES, Look, Pixels, processor_of
from alignment.recipe.schema import Recipe
from alignment.recipe.shape import anatomy_of, sees_images
from alignment.recipe.sight import UNIT, WHOLE, sight_of

_SMALLEST_USEFUL_SIDE = 224
_SPLITTING = "do_image_splitting"


def per_row(recipe: Recipe) -> int:
    """Where the data is not known, a recipe that trains the connector or the tower is taken to have images."""
    return recipe.images.per_row or int(recipe.images.parts != (LANGUAGE,))


def parts_of(recipe: Recipe) -> Parts:
    if recipe.images.parts == (LANGUAGE,):
        return Parts()
    _require_sight(recipe)
    return Parts(recipe.images.parts, sight_of(processor_of(recipe)))


def size_of(recipe: Recipe) -> Pixels:
    """Of the largest image, as the processor gets it."""
    width, height = recipe.images.size or (SIDES[-1], SIDES[-1])
    scale = min(1.0, (recipe.images.max_side or max(width, height)) / max(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))


def largest(recipe: Recipe) -> Seen | None:
    """The largest image that trains. One with more tokens than a row has never does."""
    if not per_row(recipe):
        return None
    _require_sight(recipe)
    processor = processor_of(recipe)
    look = processor.look(size_of(recipe))
    share = min(1.0, _room(recipe)[1] / look.tokens)
    return Seen(sight_of(processor), Look(*(max(1, round(each * share)) for each in look)))


def _room(recipe: Recipe) -> tuple[str, int]:
    """The key that limits a prompt's tokens, and its value."""
    train = recipe.train
    if train.max_prompt_length and train.max_prompt_length < train.max_length:
        return "train.max_prompt_length", train.max_prompt_length
    return "train.max_length", train.max_length


def _require_sight(recipe: Recipe) -> None:
    assert recipe.model.shape is not None
    if not sees_images(recipe.model.shape):
        key = "images.per_row" if recipe.images.parts == (LANGUAGE,) else "images.train"
        raise UserError(
            f"{key} is for a model that sees images, and '{recipe.model.path}' has no vision tower or connector. Add "
            f"{key}=null, or take a model such as model=smolvlm_256m."
        )


def check(recipe: Recipe) -> None:
    assert recipe.model.shape is not None
    if not per_row(recipe):
        return
    _require_sight(recipe)
    anatomy, parts = anatomy_of(recipe.model.shape), parts_of(recipe)
    if lacking := {*parts.names} - {LANGUAGE, *(each.role for each in seeing_weights(anatomy, parts))}:
        raise UserError(f"images.train names the {min(lacking)}, and this model has none. Remove it.")
    if recipe.uses_adapter and not adaptable(anatomy, parts):
        raise UserError(
            "This model's connector has no linear layer for LoRA, and nothing else is to train. Use method=freeze, "
            "which trains it whole."
        )
    # Smaller images may fit where the largest does not, unless the processor makes all of one size.
    processor, (key, room) = processor_of(recipe), _room(recipe)
    if processor.look(size_of(recipe)).tokens >= room:
        fewest = min(each.tokens for each in processor.looks_around((SIDES[0], SIDES[0] // 8)))
        if fewest >= room:
            raise UserError(
                f"This model's processor makes at least {fewest:,} tokens of an image, which leaves no room for text "
                f"in {key}={room}. {_cure(recipe)}"
            )


def check_adapters(recipe: Recipe, chosen: list[str]) -> None:
    """Refuses a `lora.targets` under which a part in `images.train` would stay as it is."""
    assert recipe.model.shape is not None
    anatomy, parts = anatomy_of(recipe.model.shape), parts_of(recipe)
    seeing = seeing_weights(anatomy, parts)
    part_of = {each.name: each.role for each in seeing}
    trained = {part_of.get(name, LANGUAGE) for name in chosen} | {each.role for each in seeing if each.lora == WHOLE}
    for part in (part for part in parts.names if part not in trained):
        own = (name.split(".")[-2] for name in adaptable(anatomy, parts) if part_of.get(name, LANGUAGE) == part)
        cure = (
            f"Add some of {endings} to lora.targets"
            if (endings := ", ".join(dict.fromkeys(own)))
            else "Use method=full"
        )
        raise UserError(
            f"images.train has `{part}`, but no layer of that part gets an adapter, so it would not train. {cure}, "
            "or remove the part."
        )


def _cure(recipe: Recipe) -> str:
    key, room = _room(recipe)
    fitting = (words for words, other in _smaller(recipe) if processor_of(other).look(size_of(other)).tokens < room)
    return f"Raise {key}" + "".join(f", or add {words}" for words in [next(fitting, None)] if words) + "."


def notes(recipe: Recipe) -> list[str]:
    processor, (key, room), lines = processor_of(recipe), _room(recipe), []
    if processor.assumed:
        lines.append(
            f"The processor's settings of '{recipe.model.path}' could not be read, so images are counted by those of "
            f"the shipped {processor.config['model_type']} model."
        )
    if not recipe.images.size:
        lines.append(
            f"The data's images have not been read, so the plan assumes {per_row(recipe)} a row, as large as the "
            "processor takes them. images.per_row and images.size say otherwise, and a run counts them."
        )
    if (tokens := processor.look(size_of(recipe)).tokens) >= room:
        lines.append(
            f"The largest image takes up to {tokens:,} tokens, and {key} is {room}. A row whose images do not fit "
            f"does not train. {_cure(recipe)}"
        )
    return lines


def _with(recipe: Recipe, **changes: Any) -> Recipe:
    return dataclasses.replace(recipe, images=dataclasses.replace(recipe.images, **changes))


def _smaller(recipe: Recipe) -> Iterator[tuple[str, Recipe]]:
    """Overrides that give the tower less of an image, the mildest first."""
    processor, size = processor_of(recipe), size_of(recipe)
    if processor.image_settings.get(_SPLITTING):
        whole = (recipe.images.processor or {}) | {_SPLITTING: False}
        yield f"images.processor.{_SPLITTING}=false", _with(recipe, processor=whole)
    for side in (side for side in (1536, 1024, 768, 512, 384, _SMALLEST_USEFUL_SIDE) if side < max(size)):
        shrunk = _with(recipe, max_side=side)
        if processor.look(size_of(shrunk)).values < processor.look(size).values:
            yield f"images.max_side={side}", shrunk


def leaner_forms(recipe: Recipe, fit: Callable[[Recipe], str | None]) -> Iterator[str]:
    """For a refusal: the first way to smaller images that fits, and a frozen tower."""
    if not per_row(recipe):
        return
    for words, other in _smaller(recipe):
        if how := fit(other):
            yield f"{words}, which changes the experiment ({how})"
            break
    parts = recipe.images.parts
    for fewer in ([part for part in parts if part != TOWER], [CONNECTOR] * (CONNECTOR in parts)):
        picks_language = recipe.method_spec.trains_chosen and LANGUAGE in parts and LANGUAGE not in fewer
        if fewer and tuple(fewer) != parts and not picks_language and (how := fit(_with(recipe, train=fewer))):
            yield f"images.train=[{','.join(fewer)}], which changes the experiment ({how})"
            return


def _caches(recipe: Recipe) -> bool:
    return TOWER not in recipe.images.parts and recipe.images.cache_gib != 0


def operations(recipe: Recipe, step: Step) -> float:
    """The arithmetic of the largest image, each time that a step meets it."""
    if not step.seen:
        return 0
    look, epochs, total = step.seen.look, max(1.0, recipe.train.epochs), 0.0
    units, reference = look.values / UNIT, recipe.stage_spec.reference / epochs
    for block in step.seen.sight.blocks:
        patches = units * max((each.rows for each in block.layer.inputs), default=0) / look.tiles
        attention = 2 * len(block.names) * block.width * patches * (block.part == TOWER)
        if block.part not in step.parts and TOWER not in step.parts:
            passes = 1 / epochs if _caches(recipe) else 1 + reference
        elif step.perturbation:
            passes = 2 + reference
        else:
            passes = 2 + reference + step.checkpointing * block.recomputed + (not step.rank)
        total += 2 * units * (block.active_parameters + attention) * passes
    return total


def planned(recipe: Recipe, step: Step, distinct: int) -> dict[str, Any] | None:
    """A plan's `images`. `distinct`: how many the data has, or 0 if that is not known."""
    if not step.seen:
        return None
    sight, look, limit = step.seen.sight, step.seen.look, recipe.images.cache_gib
    elements = (
        look.values / UNIT * sight.tower_output if CONNECTOR in step.parts else look.image_tokens * sight.features
    )
    each = elements * step.compute * _caches(recipe)
    total, processor = distinct * each / GIB, processor_of(recipe)
    return {
        "per_row": per_row(recipe),
        "size": list(size_of(recipe)) if recipe.images.size or recipe.images.max_side else None,
        "tokens": processor.look(size_of(recipe)).tokens,
        "exact": len({each.tokens for each in processor.looks_around(size_of(recipe))}) == 1,
        "trains": list(recipe.images.parts),
        "whole_language": not recipe.method_spec.trains_chosen,
        "cache_mib_an_image": round(each / 2**20, 4),
        "cache_gib": round(min(total, limit or total), 4) if distinct else None,
    }

"""A model's weights by name, and the patterns by which a recipe picks among them."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from alignment.errors import UserError
from alignment.recipe.anatomy import Anatomy
from alignment.recipe.anatomy import Weight as Weight
from alignment.recipe.image_schema import LANGUAGE
from alignment.recipe.shape import Shape, anatomy_of
from alignment.recipe.sight import WHOLE, Sight
from alignment.recipe.targets import chosen_targets


def matching(names: Iterable[str], patterns: Iterable[str], key: str, rehearsal: bool = False) -> set[str]:
    """The weights that the patterns name, or that lie in a module which they name. Every pattern must match.

    A rehearsal's model has fewer layers than the real one, so there a layer's number may stand for any.
    """
    names, found = list(names), set[str]()
    for pattern in patterns:
        forms = [pattern, re.sub(r"(?<![^.])(\d|\[.*?\]|[?*])+(?![^.])", "*", pattern)][: 1 + rehearsal]
        matched = next(
            filter(None, ({n for n in names if fnmatchcase(f".{n}.", f"*.{form}.*")} for form in forms)), None
        )
        if not matched:
            modules = dict.fromkeys(re.sub(r"^.*\.\d+\.", "", name.rpartition(".")[0]) for name in names)
            example = next((name for name in names if re.search(r"\.\d+\.", name)), names[0])
            raise UserError(
                f"{key} has '{pattern}', which matches nothing. This model has: {', '.join(modules)}. A pattern is "
                f"one or more whole parts of a name such as {example}, and may hold *, ? and [0-9]."
            )
        found |= matched
    return found


def listed_weights(shape: Shape, reward: bool) -> tuple[Weight, ...]:
    """Those that text reaches, as transformers names them. A tied head is listed too, though it is the embedding."""
    anatomy = anatomy_of(shape)
    outer = anatomy.scorer_outer if reward else anatomy.outer
    first = [each for each in outer if each.role in ("embedding", "input")]
    return (*first, *anatomy.inner, *(each for each in outer if each.role in ("output", "head")))


@dataclass(frozen=True)
class Adapted:
    """The weights that get an adapter. Counts are by layer, with those outside the layers last."""

    names: frozenset[str]  # From the layer down, of those that are adapted in any layer.
    sides: tuple[int, ...]
    outputs: tuple[int, ...]
    stacked: tuple[int, ...]  # The part of `sides` that is on stacks of experts.


@dataclass(frozen=True)
class Parts:
    """Those that train, by `images.train`."""

    names: tuple[str, ...] = (LANGUAGE,)
    sight: Sight | None = None  # Where another than the language model is among them.

    def __contains__(self, part: str) -> bool:
        return part in self.names


LANGUAGE_ALONE = Parts()


@functools.lru_cache(maxsize=32)
def seeing_weights(anatomy: Anatomy, parts: Parts) -> tuple[Weight, ...]:
    """Those of the connector and of the tower, where they train."""
    found = (*(parts.sight.weights if parts.sight else ()), *(anatomy.crossing.weights if anatomy.crossing else ()))
    return tuple(each for each in found if each.role in parts)


def _candidates(anatomy: Anatomy, parts: Parts) -> list[Weight]:
    language = (*anatomy.inner, *anatomy.outer) if LANGUAGE in parts else ()
    return [each for each in (*language, *seeing_weights(anatomy, parts)) if each.lora not in ("", WHOLE)]


@functools.lru_cache(maxsize=32)
def adaptable(anatomy: Anatomy, parts: Parts = LANGUAGE_ALONE) -> dict[str, bool]:
    """As `models.lora.adaptable_weights` gave them."""
    return {each.name: each.lora == "default" for each in _candidates(anatomy, parts)}


@functools.lru_cache(maxsize=32)
def adapted_weights(anatomy: Anatomy, targets: tuple[str, ...] | None, parts: Parts = LANGUAGE_ALONE) -> Adapted:
    chosen = set(chosen_targets(adaptable(anatomy, parts), None if targets is None else list(targets)))
    names: set[str] = set()
    sides, outputs, stacked = ([0] * (len(anatomy.order) + 1) for _ in range(3))
    for each in _candidates(anatomy, parts):
        if each.name in chosen:
            layer = -1 if each.layer is None else each.layer
            sides[layer] += each.sides
            outputs[layer] += each.outputs
            stacked[layer] += each.sides * each.is_stack
            names.add(each.name.removeprefix(f"{anatomy.prefix}.{layer}."))
    return Adapted(frozenset(names), tuple(sides), tuple(outputs), tuple(stacked))


@functools.lru_cache(maxsize=32)
def seeing_by_layer(anatomy: Anatomy, parts: Parts, beside_adapter: bool) -> tuple[int, ...]:
    """The parameters of the connector and the tower that train whole, with those outside the layers last."""
    counts = [0] * (len(anatomy.order) + 1)
    for each in seeing_weights(anatomy, parts):
        if each.lora == WHOLE or not beside_adapter:
            counts[-1 if each.layer is None else each.layer] += each.size
    return tuple(counts)

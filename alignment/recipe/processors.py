"""What a model's processor makes of an image, as the real one once answered. Reading an answer needs no torch."""

import bisect
import contextlib
import functools
import hashlib
import json
import pkgutil
from collections.abc import Iterable
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

from alignment.errors import UserError
from alignment.hub import fetch
from alignment.paths import cache_dir, shipped
from alignment.recipe.anatomy import remembered
from alignment.recipe.origin import described_origin
from alignment.recipe.schema import Recipe
from alignment.recipe.shape import config_of, is_shipped

Pixels = tuple[int, int]  # A width and a height.
# The shipped answers are for these longer sides, and these shares of them as the shorter side.
SIDES = (32, 64, 128, 224, 256, 320, 384, 448, 512, 640, 768, 896, 1024, 1280, 1536, 1920, 2560, 3072, 4096)
SHARES = tuple(map(Fraction, ("1/8", "1/4", "3/8", "1/2", "9/16", "2/3", "3/4", "7/8", "1")))
_TINY = "tiny_form"  # In the config of a rehearsal's model, its folder.


class Look(NamedTuple):
    """One image, after the processor."""

    tokens: int  # With the markers around and between them.
    image_tokens: int  # Those that take the image's features.
    values: int  # The numbers that the tower reads.
    tiles: int  # The pieces within which the tower attends.


@dataclass(frozen=True)
class Processor:
    config: dict[str, Any]  # The model's config.json.
    settings: dict[str, Any]  # As in processor_config.json.
    source: tuple[str, str | None] | None = None  # The folder or repository, with its revision. None: shipped settings.
    changes: dict[str, Any] | None = None  # `images.processor`.
    assumed: bool = False  # Whether another model's settings stand in.

    @property
    def image_settings(self) -> dict[str, Any]:
        return self.settings["image_processor"] | (self.changes or {})

    @property
    def key(self) -> str:
        values = self.settings | {"image_processor": self.image_settings}
        return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:12]

    @property
    def unchanged(self) -> "Processor":
        return replace(self, changes=None)

    def look(self, size: Pixels) -> Look:
        """Exact, or for shipped settings the most of the answers for the sizes around this one."""
        return Look(*map(max, zip(*self.looks_around(size), strict=True)))

    def looks_around(self, size: Pixels) -> list[Look]:
        if table := _table(self.key):
            return [Look(*table["{}x{}".format(*each)]) for each in grid_around(size)]

        def ask() -> str:
            return json.dumps(pkgutil.resolve_name("alignment.models.survey_sight:looks_at")(self, [size])[0])

        name = "{}-{}x{}.json".format(self.key, *size)
        return [remembered("looks", name, lambda text: Look(*json.loads(text)), ask)]


def table_file(key: str) -> Path:
    return shipped("recipes") / "sight" / f"looks-{key}.json"


@functools.cache
def _table(key: str) -> dict[str, list[int]] | None:
    return json.loads(table_file(key).read_text()) if table_file(key).is_file() else None


def grid_around(size: Pixels) -> list[Pixels]:
    """The nearest sizes with a shipped answer, lying on their longer side. The largest is last."""

    def around(values: tuple[Any, ...], value: Any) -> list[Any]:
        above = min(bisect.bisect_left(values, value), len(values) - 1)
        return list(values[max(0, above - (values[above] > value)) : above + 1])

    shares = around(SHARES, Fraction(min(size), max(size)))
    return [(side, int(side * share)) for side in around(SIDES, max(size)) for share in shares]


def stand_ins(sizes: Iterable[Pixels]) -> dict[Pixels, Pixels]:
    """For each size, the largest of those that are much like it, so that the processor is asked about few."""
    cells = {size: grid_around(size)[-1] for size in sorted(set(sizes), key=lambda size: (size[0] * size[1], size))}
    largest = {cell: size for size, cell in cells.items()}
    return {size: largest[cell] for size, cell in cells.items()}


def coming_file(stand_in: str | Path) -> Path:
    """Where a pipeline describes the processor of a run that is yet to train."""
    return Path(f"{stand_in}.coming-processor.json")


def processor_of(recipe: Recipe) -> Processor:
    """A shipped model's settings are shipped. Another's are read from its files, or else taken to be its family's."""
    assert recipe.model.shape is not None
    config, changes = config_of(recipe.model.shape), recipe.images.processor
    if (file := coming_file(str(recipe.model.path))).is_file():
        earlier = json.loads(file.read_bytes())
        source = earlier["source"] and tuple(earlier["source"])
        return Processor(config, earlier["settings"], source, (earlier["changes"] or {}) | (changes or {}))
    family = shipped_settings(config["model_type"])
    if family and is_shipped(recipe.model.shape):
        return Processor(config, family, changes=changes)
    if recipe.smoke and _TINY in config:  # A rehearsal's tower takes the switches, and keeps its own sizes.
        changes = {name: value for name, value in (changes or {}).items() if isinstance(value, bool)}
    for source in _sources(recipe, config):
        if settings := (_read if Path(source[0]).is_dir() else _read_once)(*source):
            return Processor(config, settings, source, changes)
    if not family:
        raise UserError(
            f"'{recipe.model.path}' has no preprocessor_config.json or processor_config.json that can be read, so its "
            "images cannot be counted. Check the path and the network, or copy those files from its base model."
        )
    return Processor(config, family, changes=changes, assumed=True)


def shipped_settings(model_type: str) -> dict[str, Any] | None:
    return _shipped().get(model_type)


@functools.cache
def _shipped() -> dict[str, dict[str, Any]]:
    files = (json.loads(file.read_text()) for file in (shipped("recipes") / "processors").glob("*.json"))
    return {
        family: {name: value for name, value in values.items() if not name.startswith("_")}
        for values in files
        for family in values["_model_types"]
    }


def _sources(recipe: Recipe, config: dict[str, Any]) -> list[tuple[str, str | None]]:
    if recipe.smoke and (tiny := config.get(_TINY)) and (folder := cache_dir("tiny") / Path(tiny).name).is_dir():
        return [(str(folder), None)]
    try:
        origin = described_origin(str(recipe.model.path), recipe.model.revision)
    except UserError:  # A recipe with its own shape can be planned without its weights.
        return []
    return [*([(origin.adapter, origin.adapter_revision)] if origin.adapter else []), (origin.base, origin.revision)]


def _read(source: str, revision: str | None) -> dict[str, Any] | None:
    def values(name: str) -> dict[str, Any]:
        with contextlib.suppress(UserError, ValueError):  # The run's own load says what is wrong with them.
            if file := fetch(source, name, revision, known=True):
                return dict(json.loads(file.read_bytes()))
        return {}

    settings = {"image_processor": values("preprocessor_config.json")} | values("processor_config.json")
    return settings if settings["image_processor"] else None


_read_once = functools.cache(_read)

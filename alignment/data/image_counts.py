"""The images that a plan must count on, as the overrides of `images.per_row` and `images.size` that say so."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from alignment.data.image_marks import Mark, is_code
from alignment.data.lengths import is_here, measurer, training_records
from alignment.errors import UserError
from alignment.planning import images
from alignment.recipe.processors import Pixels, processor_of, stand_ins
from alignment.recipe.schema import Recipe
from alignment.recipe.shape import sees_images

_ROWS_READ = 2000  # Of each file. Once the data is prepared, all are counted.


def sampled_keys(recipe: Recipe) -> list[str]:
    """By the first rows of data that is on this machine. None are read if the recipe says what to count on."""
    given = recipe.images.per_row == 0 or (recipe.images.per_row and recipe.images.size)
    if given or recipe.is_online or not (recipe.model.shape and sees_images(recipe.model.shape) and is_here(recipe)):
        return []
    try:
        sources = recipe.data.mix or [recipe.data]
        shown = [each for source in sources for each in training_records(recipe, source, _ROWS_READ)[1] if each.marks]
    except UserError:  # Preparing the data reports this.
        return []
    if not shown:
        return []
    marks, most = [mark for each in shown for mark in each.marks], max(len(each.marks) for each in shown)
    if recipe.train.packing:  # A row may be made of the documents with the most images for their length.
        measure = measurer(recipe, marks)
        shares = (len(each.marks) / sum(sizes) for each in shown if (sizes := measure(each)))
        most = max(most, math.floor(max(shares, default=0) * recipe.train.max_length))
    return _keys(recipe, most, marks)


def uncounted_keys(recipe: Recipe, data: Any) -> list[str]:
    """Empty where the plan of this recipe holds for this `Prepared` data."""
    if data.images is None:
        return []
    most = data.summary["images"]["most_in_a_row"]
    if recipe.train.packing:
        rows = (np.array(row) for batch in data.train.iter(256) for row in batch["input_ids"])
        most = max(most, max((len(np.unique(row[is_code(row)])) for row in rows), default=0))
    marks = data.images.marks()
    planned = images.largest(recipe)
    if planned and most <= images.per_row(recipe):
        size = list(_costliest(recipe, _sizes(marks)))
        found = images.largest(dataclasses.replace(recipe, images=dataclasses.replace(recipe.images, size=size)))
        if found and found.look.values <= planned.look.values and found.look.tokens <= planned.look.tokens:
            return []
    return _keys(recipe, most, marks)


def as_keys(per_row: int, size: Iterable[int]) -> list[str]:
    return [f"images.per_row={per_row}", "images.size=[{},{}]".format(*size)]


def _keys(recipe: Recipe, most: int, marks: list[Mark]) -> list[str]:
    """What the recipe counts on already still counts."""
    given = [images.size_of(recipe)] if recipe.images.size else []
    return as_keys(max(most, recipe.images.per_row or 0), _costliest(recipe, [*_sizes(marks), *given]))


def _sizes(marks: list[Mark]) -> list[Pixels]:
    return [(mark.width, mark.height) for mark in marks]


def _costliest(recipe: Recipe, sizes: list[Pixels]) -> Pixels:
    """Not always the largest: a processor may cut a small square image into more tiles than a large flat one."""
    processor = processor_of(recipe)

    def cost(size: Pixels) -> tuple[int, int, int]:
        look = processor.look(size)
        return look.values, look.tokens, size[0] * size[1]

    return max(sorted({*stand_ins(sizes).values()}), key=cost)

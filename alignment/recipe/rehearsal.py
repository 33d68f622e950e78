"""What `smoke=true` makes of a recipe."""

import dataclasses

from alignment.files import is_local
from alignment.recipe.data_schema import Data
from alignment.recipe.image_schema import Images
from alignment.recipe.rewards import with_rehearsed_reward
from alignment.recipe.schema import Recipe
from alignment.recipe.shape import Shape

SMOKE_STEPS = 2
_DRAWN_SIZE = [48, 48]  # Of the images in bundled:demo_images.


def shrunk(recipe: Recipe, shape: Shape) -> Recipe:
    """Two steps of a model of this shape, on the bundled data unless the recipe's own is local."""
    train = dataclasses.replace(
        recipe.train,
        max_steps=SMOKE_STEPS,
        warmup_steps=recipe.train.warmup_steps and 1,
        max_length=min(recipe.train.max_length, shape.max_positions or recipe.train.max_length),
    )
    model = dataclasses.replace(recipe.model, tokenizer=None, shape=shape)
    local = has_local_data(recipe)
    tiny = dataclasses.replace(recipe, model=model, train=train, data=recipe.data if local else Data("bundled:demo"))
    if has_images(recipe) and not local:
        tiny.data = Data("bundled:demo_images")
        tiny.images = dataclasses.replace(recipe.images, per_row=1, size=_DRAWN_SIZE)
    return with_rehearsed_reward(tiny, local)


def has_images(recipe: Recipe) -> bool:
    """`images.per_row` says so, and planning sets it from local data. Until then any of those keys is a sign."""
    return recipe.images != Images() if recipe.images.per_row is None else recipe.images.per_row > 0


def has_local_data(recipe: Recipe) -> bool:
    return all(is_local(str(source.path)) for source in recipe.data.mix or [recipe.data])

"""Published runs."""

from alignment.recipe.schema import Recipe


def deviations(recipe: Recipe) -> list[str]:
    return []

"""Where an evaluation keeps what its models make of each image, since it scores and answers a prompt several times."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from alignment.recipe.image_schema import TOWER
from alignment.recipe.schema import Recipe
from alignment.results.standalone import StandIn
from alignment.runs import Run


@dataclass(frozen=True)
class TowerCache:
    folder: Path | None = None
    is_shared: bool = False  # Both models have the same tower.

    def of(self, who: str) -> "TowerCache":
        return self if self.folder is None or self.is_shared else TowerCache(self.folder / who)

    def seen_by(self, recipe: Recipe) -> Recipe:
        """Nothing trains any more, so what is kept for one model alone can be its connector's output too."""
        return recipe if self.is_shared else replace(recipe, images=replace(recipe.images, train=None))


@contextlib.contextmanager
def tower_cache(run: Run, recipe: Recipe, closing: bool) -> Iterator[TowerCache]:
    """Only the `closing` evaluation takes over training's. A later one may be on other hardware, or beside training."""
    is_shared = not isinstance(run, StandIn) and TOWER not in recipe.images.parts
    with contextlib.ExitStack() as stack:
        folder = run.image_cache if closing and is_shared else None
        if folder is None:
            with contextlib.suppress(OSError):  # It only saves time.
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory(".partial", ".images-", run.folder)))
        yield TowerCache(folder, is_shared)

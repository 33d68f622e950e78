"""What a model's vision tower and connector are made of, as `models.survey_sight` found it by encoding an image.

The tower has no tokens, so its figures are for each `UNIT` of the numbers that it reads.
"""

import functools
import json
import pkgutil
from dataclasses import dataclass

from alignment.recipe import anatomy
from alignment.recipe.anatomy import Block, Size, Weight
from alignment.recipe.processors import Processor

UNIT = 3 * 32 * 32
WHOLE = "whole"  # The `lora` of a connector's weight that trains whole beside an adapter.


@dataclass(frozen=True, eq=False)
class Sight:
    blocks: tuple[Block, ...]
    loose: tuple[Weight, ...]  # Those in no block, such as the tower's embeddings.
    kept: Size  # Outside the blocks, for the backward pass of a tower that trains.
    passing: Size  # The most that an image holds when no backward pass will follow.
    tower_output: float  # Elements that the connector takes.
    features: float  # Elements that the language model takes, for each image token.

    @functools.cached_property
    def weights(self) -> tuple[Weight, ...]:
        return (*self.loose, *(each for block in self.blocks for each in block.weights))

    def to_json(self) -> str:
        return anatomy.as_json(self)

    @classmethod
    def from_json(cls, text: str) -> "Sight":
        values = anatomy.read_fields(json.loads(text), loose=Weight)
        values["blocks"] = tuple(map(anatomy.read_block, values["blocks"]))
        return cls(**values)


def file_name(processor: Processor) -> str:
    return anatomy.file_name(processor.config).replace(".json", f"-{processor.unchanged.key}.json")


def sight_of(processor: Processor) -> Sight:
    """Of the model that has this processor. It is built only if it is neither shipped nor in the cache."""

    def build() -> str:
        return pkgutil.resolve_name("alignment.models.survey_sight:survey_sight")(processor.unchanged).to_json()

    return anatomy.remembered("sight", file_name(processor), Sight.from_json, build)

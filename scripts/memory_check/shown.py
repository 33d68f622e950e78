"""Puts images into a traced step. The processor is the real one, and the cache is always cold."""

from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from PIL import Image
from torch._subclasses.fake_tensor import is_fake

from alignment.data.image_marks import code_of
from alignment.models.feature_cache import FeatureCache
from alignment.models.speed import unwrap_adapter
from alignment.models.survey_sight import vision_of
from alignment.models.vision import see_images
from alignment.planning import images
from alignment.planning.step_sizes import Step
from alignment.recipe.processors import processor_of
from alignment.recipe.schema import Recipe


class _Forgetful(FeatureCache):
    def put(self, name: str, entry: Any) -> None:
        """A real one holds its entries on the host."""


def show_images(recipe: Recipe, step: Step, model: Any, ids: torch.Tensor) -> None:
    """Writes codes into `ids`: `images.per_row` for each row, or under a token budget as many as there is room for."""
    real, size, config = vision_of(processor_of(recipe)), images.size_of(recipe), unwrap_adapter(model).config
    inputs, own = real.inputs(Image.new("RGB", size, "white")), torch.tensor(real.ids(*size))
    fills = step.seen is not None and step.seen.within_budget and not recipe.hw.micro_batch
    rows = recipe.hw.micro_batch or step.sequences
    for number, sequence in enumerate(ids):
        for place in range((step.length - 2) // len(own) if fills else images.per_row(recipe)):
            span = sequence[1 + place * len(own) :][: len(own)]
            span[own == real.token_id] = code_of(f"{number % rows} {place}".encode())
    vision = SimpleNamespace(
        # Its tokenizer is a tiny one. Idefics 1 has no id for an image in its config, and takes its last.
        token_id=getattr(config, "image_token_id", None) or step.shape.vocab_size - 1,
        inputs=lambda picture: {name: value.clone() for name, value in inputs.items()},
        **{name: getattr(real, name) for name in ("type_key", "fingerprint", "processor")},
    )
    see_images(model, vision, lambda code: Image.Image(), recipe, _Forgetful(None))


def fakes_are_equal() -> Any:
    """The encoder finds a connector's call by its result, and fake results can only be told apart by size."""
    own = torch.equal
    return mock.patch.object(torch, "equal", lambda one, other: is_fake(one) or own(one, other))

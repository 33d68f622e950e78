"""Lets a model take token ids in which an image's tokens are its code, as `data/image_marks` describes.

The backbone's forward pass looks each code's image up, and hands its own pass the real ids and the encoded images. It
does so in whatever layout it is called with, so the fast path, packing and TRL's losses know nothing of images.
"""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

from alignment.data.image_marks import codes_in, is_code
from alignment.errors import RunFailed, UserError
from alignment.models import cross_attention
from alignment.models.feature_cache import FeatureCache
from alignment.models.image_features import GRID, Features, ImageEncoder
from alignment.models.shared_prefix import backbone_of
from alignment.models.speed import unwrap_adapter
from alignment.recipe.schema import Recipe


def see_images(
    model: Any,
    vision: Any,
    pictures: Callable[[int], Image.Image],
    recipe: Recipe,
    cache: Path | FeatureCache | None = None,
    most: Callable[[int], int] = int,
) -> None:
    """Before `accelerate_model`. `most` gives the largest count among the ranks that meet inside a forward pass."""
    model = unwrap_adapter(model)
    backbone = backbone_of(model)
    if not (hasattr(backbone, "get_image_features") or cross_attention.cross_attends(model)):
        raise UserError(
            f"This model (type '{model.config.model_type}') cannot be given images here. docs/images.md lists the "
            "families that can."
        )
    if not isinstance(cache, FeatureCache):
        cache = FeatureCache(cache, recipe.images.cache_gib)
    eyes = Eyes(model, vision, ImageEncoder(model, vision, pictures, recipe.images.parts, cache, most))
    vars(model)["eyes"], own_forward = eyes, backbone.forward

    @functools.wraps(own_forward)
    def forward(input_ids: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
        # Sampling is given real ids, and a look at them would make a GPU wait at every token.
        if input_ids is None or kwargs.get("cache") is not None or kwargs.get("pixel_values") is not None:
            return own_forward(input_ids, *args, **kwargs)
        given, trained = eyes.arguments(input_ids, kwargs)
        with contextlib.ExitStack() as stack:
            if trained:
                # Adding nothing takes the backward pass through the same layers on every rank, with or without images.
                nothing = torch.stack([level[:0].float().sum().to(input_ids.device) for level in trained]).sum()
                add = backbone.get_input_embeddings().register_forward_hook
                stack.enter_context(add(lambda table, ids, output: output + nothing.to(output)))
            return own_forward(given.pop("input_ids"), *args, **kwargs | given)

    backbone.forward = forward


def eyes_of(model: Any) -> "Eyes | None":
    return vars(unwrap_adapter(model)).get("eyes")


class Eyes:
    def __init__(self, model: Any, vision: Any, encoder: ImageEncoder) -> None:
        self.vision, self.encoder = vision, encoder
        self._backbone, self._crosses = backbone_of(model), cross_attention.cross_attends(model)

    def arguments(self, coded: Tensor, kwargs: dict[str, Any]) -> tuple[dict[str, Any], list[Tensor]]:
        """What the backbone takes for these ids, and the features that lead to a trained weight, blank ones too."""
        codes, features, blanks = self._encoded(coded)
        trained = [level for each in (*features.values(), *blanks) for level in each.levels if level.requires_grad]
        if not features:
            unseen = cross_attention.unseen_image(coded, blanks[0].levels[0]) if self._crosses and blanks else {}
            return {"input_ids": coded, **unseen}, trained
        given = self._with_images(coded, codes, features)
        attention = kwargs.get("segment_attention")
        if attention is not None and self.vision.type_key:
            attention.mark_images(is_code(codes[0]))
        if GRID in given:
            paths = attention.layout.paths if attention else _rows(coded, kwargs.get("attention_mask"))
            given["position_ids"] = self._positions(codes, features, paths).to(coded.device)
        return given, trained

    @torch.no_grad()
    def generation_inputs(self, coded: Tensor, attention_mask: Tensor) -> dict[str, Any]:
        """The arguments of `generate` for prompts that are padded on the left."""
        codes, features, _ = self._encoded(coded)
        given = self._with_images(coded, codes, features) if features else {"input_ids": coded}
        return given | {"attention_mask": attention_mask}

    def own_inputs(self, coded: Tensor, code: int) -> dict[str, Any]:
        """As the processor would give one row with one image, so that the model encodes it itself."""
        given = {name: value.to(coded.device) for name, value in self.encoder.inputs(code).items()}
        if self._crosses:
            given["pixel_values"] = given["pixel_values"].reshape(1, 1, *given["pixel_values"].shape[-3:])
            given["image_attention_mask"] = is_code(coded).cumsum(1).bool()[..., None]
        return given | self._tokens(coded)

    def _encoded(self, coded: Tensor) -> tuple[np.ndarray, dict[int, Features], list[Features]]:
        """The ids on the host, and what the encoder makes of their images."""
        codes = coded.cpu().numpy()
        return codes, *self.encoder(codes_in(codes[is_code(codes)].tolist()), coded.device)

    def _tokens(self, coded: Tensor) -> dict[str, Any]:
        types = {self.vision.type_key: is_code(coded).long()} if self.vision.type_key else {}
        return {"input_ids": coded.masked_fill(is_code(coded), self.vision.token_id), **types}

    def _with_images(self, coded: Tensor, codes: np.ndarray, features: dict[int, Features]) -> dict[str, Any]:
        given = self._tokens(coded)
        if self._crosses:
            shown = [[features[code].levels[0] for code in row[is_code(row)].tolist()] for row in codes]
            ends = coded == self.vision.processor.tokenizer.eos_token_id
            return given | cross_attention.attended_images(shown, is_code(coded), ends)
        images = _in_order(codes.ravel(), features)
        first, *deeper = (torch.cat(level) for level in zip(*(image.levels for image in images), strict=True))
        encoded = BaseModelOutputWithPooling(pooler_output=first[None] if images[0].is_stacked else [first])
        encoded.deepstack_features = [[level] for level in deeper]
        grids = {} if images[0].grid is None else {GRID: torch.cat([image.grid for image in images])}
        return given | grids | {"mm_encoder_outputs": {"image": encoded}}

    def _positions(self, codes: np.ndarray, features: dict[int, Features], paths: list[np.ndarray]) -> Tensor:
        """[4, rows, length]: each token's place in its document, then the model's own in time, height and width."""
        positions = torch.zeros(4, codes.size, dtype=torch.long)
        for path in paths:
            own = codes.ravel()[path]
            positions[:, path] = torch.arange(len(path))
            if images := _in_order(own, features):
                ids, grids = torch.from_numpy(own)[None], torch.cat([image.grid for image in images]).cpu()
                positions[1:, path] = self._backbone.get_rope_index(**self._tokens(ids), **{GRID: grids})[0][:, 0]
        return positions.view(4, *codes.shape)


def _rows(ids: Tensor, mask: Tensor | None) -> list[np.ndarray]:
    """The places of each padded row's tokens, counted through all rows."""
    attended = np.ones(ids.shape) if mask is None else mask.cpu().numpy()
    return [number * len(row) + np.flatnonzero(row) for number, row in enumerate(attended)]


def _in_order(ids: np.ndarray, features: dict[int, Features]) -> list[Features]:
    """One for each time that an image stands among these ids."""
    codes, place, found = ids[is_code(ids)], 0, []
    while place < len(codes):
        found.append(image := features[int(codes[place])])
        count = len(image.levels[0])
        if not count or np.count_nonzero(codes[place : place + count] == codes[place]) != count:
            raise RunFailed(
                f"The model makes {count} tokens of an image, and its processor has left room for another number. "
                "Check images.processor, and that the processor's files are this model's."
            )
        place += count
    return found

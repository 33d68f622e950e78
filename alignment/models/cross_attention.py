"""Models of Flamingo's kind, such as Idefics 1, whose text attends to images that are not among its tokens."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from alignment.models.sharded import full_shape

_FEATURES, _MASK = "perceiver_embeddings", "image_attention_mask"


def cross_attends(model: Any) -> bool:
    return {_FEATURES, _MASK} <= inspect.signature(type(model.base_model).forward).parameters.keys()


def serve_text(model: Any) -> Any:
    """Lets such a model take text alone, as any other does. Its own forward pass insists on an image."""
    backbone = model.base_model
    if cross_attends(model) and not vars(backbone).get("serves_text"):
        vars(backbone)["serves_text"] = True
        backbone.register_forward_pre_hook(_with_unseen_image, with_kwargs=True)
        for weight in model.parameters():  # Its config freezes what its authors froze. Here a recipe says that.
            weight.requires_grad_(weight.requires_grad or (type(weight) is nn.Parameter and weight.is_floating_point()))
    return model


def _with_unseen_image(backbone: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    ids = args[0] if args else kwargs.get("input_ids")
    if kwargs.get(_FEATURES) is not None:  # `generate` hands them back under this name as well.
        return args, kwargs | {"image_encoder_embeddings": None}
    if ids is None or kwargs.get(_MASK) is not None:
        return None
    nothing = torch.zeros(1, backbone.config.vision_config.embed_dim, dtype=backbone.dtype, device=ids.device)
    return args, kwargs | {"pixel_values": None, "image_encoder_embeddings": None} | unseen_image(ids, nothing)


def unseen_image(ids: Tensor, image: Tensor) -> dict[str, Tensor]:
    """The arguments for rows that have this image, and whose tokens do not attend to it."""
    mask = torch.zeros(*ids.shape, 1, dtype=torch.bool, device=ids.device)
    return {_FEATURES: image.repeat(len(ids), 1, 1), _MASK: mask}


def resampled(backbone: Any, pixels: Tensor) -> Tensor:
    """One image's [latents, width]."""
    pixels = pixels.reshape(1, *pixels.shape[-3:]).to(backbone.dtype)
    return backbone.perceiver_resampler(backbone.vision_model(pixel_values=pixels).last_hidden_state)[0]


def attended_images(images: list[list[Tensor]], is_image: Tensor, is_end: Tensor) -> dict[str, Tensor]:
    """The arguments for rows with these images. A token sees the latest one, unless a text has ended since."""
    most, like = max(map(len, images)), next(image for row in images for image in row)
    features = torch.stack([image for row in images for image in row + [torch.zeros_like(like)] * (most - len(row))])
    places = torch.arange(is_image.shape[1], device=is_image.device)
    latest = (places * is_image).cummax(1).values
    ends = is_end.cumsum(1) - is_end.long()
    seen = is_image.cumsum(1) * (ends == ends.gather(1, latest))
    return {_FEATURES: features, _MASK: seen[..., None] == torch.arange(1, most + 1, device=seen.device)}


def table_size(table: nn.Module) -> int:
    """The tokens that an embedding knows, with those whose rows it keeps in a second table."""
    return sum(full_shape(each.weight)[0] for each in table.modules() if isinstance(each, nn.Embedding))

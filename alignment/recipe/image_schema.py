"""The `images.*` keys."""

from dataclasses import dataclass
from typing import Any

from alignment.errors import UserError, suggest

LANGUAGE, CONNECTOR, TOWER = PARTS = ("language", "connector", "tower")


@dataclass
class Images:
    train: list[str] | None = None  # The parts that train: any of language, connector and tower. Default: language.
    processor: dict[str, Any] | None = None  # Settings of the image processor, such as `{do_image_splitting: false}`.
    max_side: int | None = None  # Shrink each image to at most this many pixels a side, before the processor sees it.
    max_pixels: int | None = None  # Refuse an image with more pixels than this. Default: 64 million.
    download: bool | None = None  # Fetch images that rows give as http or https addresses. Default: false.
    cache_gib: float | None = None  # Disk for a frozen tower's outputs; 0 keeps none. Default: half of what is free.
    per_row: int | None = None  # For planning data that is not on this machine yet: the most images in a row.
    size: list[int] | None = None  # Likewise, the width and height of the largest. Default: the processor's limit.

    @property
    def parts(self) -> tuple[str, ...]:
        return tuple(part for part in PARTS if part in (self.train or [LANGUAGE]))


def check_images(images: Images) -> None:
    """Refuse values that have the right type and still make no sense."""
    if images.train == []:
        raise UserError(f"images.train is empty, so nothing would train. Name any of {', '.join(PARTS)}.")
    for part in images.train or []:
        if part not in PARTS:
            raise UserError(f"images.train cannot have '{part}'. {suggest(part, PARTS)}")
    for name, least in (("max_side", 1), ("max_pixels", 1), ("cache_gib", 0), ("per_row", 0)):
        if (value := getattr(images, name)) is not None and not value >= least:
            raise UserError(f"images.{name}={value} must be at least {least}, or null.")
    if images.size is not None and (len(images.size) != 2 or min(images.size) < 1):
        raise UserError(f"images.size={images.size} must be a width and a height in pixels, such as [640,480].")

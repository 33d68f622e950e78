"""An image file's bytes, as the RGB picture that a person sees."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from alignment.data.image_marks import Mark, code_of
from alignment.data.records import Malformed
from alignment.recipe.image_schema import Images

MAX_PIXELS = 64_000_000
# Pillow reads more, and for some of those it starts other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_SIDEWAYS = (5, 6, 7, 8)  # Orientation tags.


def read_image(content: bytes, images: Images) -> Mark:
    """Decodes it once, so that `picture` cannot fail later. Raises `Malformed`."""
    with _checked(io.BytesIO(content), images) as image:
        size = _turned_size(image)
        reduced = image.draft(None, (1, 1))  # A JPEG shows its damage at an eighth of its size too.
        seen = _as_seen(image)
        return Mark(code_of(content), *_shrunk(size if reduced else seen.size, images))


def read_size(file: IO[bytes], images: Images) -> tuple[int, int]:
    """From the header alone."""
    with _checked(file, images) as image:
        return _shrunk(_turned_size(image), images)


def picture(content: bytes, images: Images) -> Image.Image:
    """Upright, on white, and within `images.max_side`. Of an animation, the first frame."""
    seen = _as_seen(_open(io.BytesIO(content), images))
    size = _shrunk(seen.size, images)
    return seen if size == seen.size else seen.resize(size, Image.Resampling.LANCZOS)


def file_of(image: Image.Image) -> bytes:
    """A picture in memory, as a lossless file of what a person sees. Raises `Malformed`."""
    file = io.BytesIO()
    try:
        _as_seen(image.copy()).save(file, "PNG", compress_level=1)
    except (OSError, ValueError) as error:
        raise Malformed(f"its image cannot be read ({error})") from None
    return file.getvalue()


def _open(file: IO[bytes], images: Images) -> Image.Image:
    if Image.MAX_IMAGE_PIXELS and images.max_pixels:  # Pillow has a limit of its own.
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, images.max_pixels)
    return Image.open(file, formats=FORMATS)


@contextmanager
def _checked(file: IO[bytes], images: Images) -> Iterator[Image.Image]:
    limit = images.max_pixels or MAX_PIXELS
    too_many = f"more pixels than the limit of {limit:,}, which images.max_pixels raises"
    try:
        with warnings.catch_warnings(action="ignore"):
            image = _open(file, images)
            if image.width * image.height > limit:
                raise Malformed(f"is {image.width:,} x {image.height:,}, {too_many}")
            yield image
    except Malformed:
        raise
    except Image.DecompressionBombError:
        raise Malformed(f"has {too_many}") from None
    except UnidentifiedImageError:
        raise Malformed(f"is damaged, or in none of the formats {', '.join(FORMATS)}") from None
    except Exception as error:  # The decoders' errors share no base class.
        raise Malformed(f"is damaged ({str(error) or type(error).__name__})") from None


def _turned_size(image: Image.Image) -> tuple[int, int]:
    # A PNG's own `getexif` decodes it, and a TIFF's size is turned already.
    turned = image.format != "TIFF" and Image.Image.getexif(image).get(ExifTags.Base.Orientation) in _SIDEWAYS
    return (image.height, image.width) if turned else image.size


def _shrunk(size: tuple[int, int], images: Images) -> tuple[int, int]:
    scale = min(1.0, (images.max_side or max(size)) / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def _as_seen(image: Image.Image) -> Image.Image:
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "F" or image.mode.startswith("I"):
        image = _in_eight_bits(image)
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        from PIL import ImageCms

        inks, screen = io.BytesIO(profile), ImageCms.createProfile("sRGB")
        if profile[16:20] == b"CMYK":  # Editors leave the profile of the RGB original in place.
            image = ImageCms.profileToProfile(image, inks, screen, outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    seen = image.convert("RGB")
    seen.info.clear()  # Or a processor could apply a tag a second time.
    return seen


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips, which turns nearly all of such an image white."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    # Only 16-bit files say which value is white. For the others it is the usual one that the values fit under.
    whites = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
    white = next((each for each in whites if values.max() <= each), values.max())
    grey = np.rint(values.clip(0) * (255 / white)).astype(np.uint8)
    if (clear := image.info.get("transparency")) is not None:
        grey[values == clear] = 255
    return Image.fromarray(grey)

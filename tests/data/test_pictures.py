"""An image comes out as a person sees it, or is refused."""

import io
import pickle
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from alignment.data import encoded_images
from alignment.data.image_store import ImageWriter, copy_prepared, open_store
from alignment.data.pictures import FORMATS, file_of, picture, read_image, read_size
from alignment.data.records import Malformed
from alignment.recipe.image_schema import Images
from tests.data.album import FILES, saved
from tests.vision import draw

PLAIN = Images()
# How a camera stores an upright scene under each orientation tag.
STORED = {
    1: lambda scene: scene,
    2: np.fliplr,
    3: lambda scene: np.rot90(scene, 2),
    4: np.flipud,
    5: lambda scene: scene.swapaxes(0, 1),
    6: np.rot90,
    7: lambda scene: np.rot90(scene, 2).swapaxes(0, 1),
    8: lambda scene: np.rot90(scene, -1),
}


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_every_orientation_comes_out_upright(kind):
    scene = np.asarray(draw(3, (8, 6)).resize((128, 96), Image.Resampling.NEAREST))
    for tag, stored in STORED.items():
        exif = Image.Exif()
        exif[0x0112] = tag
        content = saved(Image.fromarray(stored(scene)), kind, exif=exif, **({"quality": 95} if kind != "TIFF" else {}))
        assert read_image(content, PLAIN)[1:] == read_size(io.BytesIO(content), PLAIN) == (128, 96)
        for seen in (picture(content, PLAIN), picture(file_of(Image.open(io.BytesIO(content))), PLAIN)):
            assert np.abs(np.asarray(seen, dtype=int) - scene).mean() < 3
            assert not seen.getexif()


def palette():
    image = Image.new("P", (1, 1), 1)
    image.putpalette([255, 0, 0, 0, 0, 255])
    return image


def dot(mode, value):
    return Image.new(mode, (1, 1), value)


@pytest.mark.parametrize(
    ("image", "kind", "options", "colour"),
    [
        (dot("RGBA", (0, 0, 0, 0)), "PNG", {}, (255, 255, 255)),
        (dot("RGBA", (255, 0, 0, 128)), "PNG", {}, (255, 127, 127)),
        (dot("LA", (0, 51)), "PNG", {}, (204, 204, 204)),
        (dot("RGB", (1, 2, 3)), "PNG", {"transparency": (1, 2, 3)}, (255, 255, 255)),
        (palette(), "PNG", {}, (0, 0, 255)),
        (palette(), "PNG", {"transparency": 1}, (255, 255, 255)),
        (palette(), "PNG", {"transparency": b"\xff\x80"}, (127, 127, 255)),
        (palette(), "GIF", {"transparency": 1}, (255, 255, 255)),
        (dot("L", 90), "PNG", {}, (90, 90, 90)),
        (dot("1", 1), "PNG", {}, (255, 255, 255)),
        (dot("I;16", 100 * 257), "PNG", {}, (100, 100, 100)),
        (dot("I;16", 200), "PNG", {}, (1, 1, 1)),
        (dot("I;16", 200), "PNG", {"transparency": 200}, (255, 255, 255)),
        (dot("I;16B", 100 * 257), "TIFF", {}, (100, 100, 100)),
        (dot("F", 0.2), "TIFF", {}, (51, 51, 51)),
        (dot("CMYK", (255, 0, 0, 0)), "JPEG", {}, (0, 255, 255)),
        (dot("CMYK", (0, 0, 0, 255)), "TIFF", {}, (0, 0, 0)),
    ],
)
def test_colours(image, kind, options, colour):
    content = saved(image, kind, **options)
    assert read_image(content, PLAIN)[1:] == (1, 1)
    assert picture(content, PLAIN).getpixel((0, 0)) == colour


@pytest.mark.parametrize("kind", FORMATS)
def test_each_format_is_known_in_base64_and_refused_when_cut_short(kind):
    content = saved(Image.effect_noise((64, 64), 50).convert("RGB"), kind)
    assert encoded_images.is_encoded(content)
    assert encoded_images.is_encoded(encoded_images.as_data_url(content).partition(",")[2])
    with pytest.raises(Malformed, match="is damaged"):
        read_image(content[: len(content) * 2 // 3], PLAIN)


@pytest.mark.parametrize("side", [8001, 12_000, 100_000])
def test_the_pixel_limit_is_found_in_the_header(side):
    """No pixels follow the header, so decoding would call it damaged."""
    header = b"IHDR" + struct.pack(">II", side, side) + FILES["a"][24:29]
    content = FILES["a"][:12] + header + struct.pack(">I", zlib.crc32(header)) + FILES["a"][33:45]
    with pytest.raises(Malformed, match=r"more pixels than the limit of 64,000,000, which images\.max_pixels raises"):
        read_image(content, PLAIN)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(1, 90), st.integers(1, 90), st.integers(1, 100), st.sampled_from(["PNG", "JPEG"]))
def test_a_mark_has_the_size_of_its_picture(width, height, max_side, kind):
    content, images = saved(Image.new("RGB", (width, height)), kind), Images(max_side=max_side)
    size = picture(content, images).size
    assert read_image(content, images)[1:] == read_size(io.BytesIO(content), images) == size
    assert max(size) == min(max_side, max(width, height))


def test_the_store_holds_each_kept_image_once_and_shares_its_file_with_a_copy(tmp_path):
    (folder := tmp_path / "cache").mkdir()
    writer = ImageWriter(folder, Images(max_side=20))
    a, b, c, again = (writer.add(FILES[name]) for name in "abcb")
    writer.finish({b.code, c.code})
    copy_prepared(folder, tmp_path / "run")
    store = pickle.loads(pickle.dumps(open_store(tmp_path / "run")))
    assert (again, len(store), a.code in store, store.marks()) == (b, 2, False, sorted([b, c]))
    assert [store.content(mark.code) for mark in (b, c)] == [FILES["b"], FILES["c"]]
    assert store.picture(b.code).size == b[1:] == (11, 20)
    assert (folder / "images.bin").stat().st_size == len(FILES["b"] + FILES["c"])
    assert (folder / "images.bin").samefile(tmp_path / "run/images.bin")

"""Drawn images, and the tiny models that see them. The fixture `seeing(name)` gives such a model's folder."""

import json
import random

from PIL import Image, ImageDraw

SEEING = (
    "smolvlm_256m",
    "smolvlm2",
    "idefics2_8b",
    "idefics_9b",
    "qwen3_vl_4b",
    "qwen3_5_9b",
    "gemma3_4b",
    "gemma4_e2b",
    "gemma4_26b_a4b",
)
SIZES = ((64, 48), (40, 72), (96, 32), (32, 32))


def draw(seed, size=(64, 48)):
    """Coloured shapes on a coloured ground. No two seeds look alike."""
    draws = random.Random(seed)

    def colour():
        return tuple(draws.randrange(256) for _ in range(3))

    picture = Image.new("RGB", size, colour())
    pen = ImageDraw.Draw(picture)
    for shape in (pen.rectangle, pen.ellipse) * 2:
        (left, right), (top, bottom) = (sorted(draws.randrange(side) for _ in range(2)) for side in size)
        shape((left, top, right, bottom), fill=colour())
    return picture


def write_image_pairs(path, rows):
    """Preference pairs with PNG files beside them. Rows have one image, one, none and two, in turn.

    `rows` is how many, or for each row its number of images.
    """
    counts = [(1, 1, 0, 2)[row % 4] for row in range(rows)] if isinstance(rows, int) else rows
    lines = []
    for row, count in enumerate(counts):
        names = [f"{path.stem}-{row}-{place}.png" for place in range(count)]
        for place, name in enumerate(names):
            draw(10 * row + place, SIZES[(row + place) % len(SIZES)]).save(path.parent / name)
        pair = {"prompt": f"What is number {row}?", "chosen": f"It is a fine {row}.", "rejected": "No" + "!" * row}
        lines.append(json.dumps(pair | {"images": names}))
    path.write_text("\n".join(lines) + "\n")
    return path


def chat_of(folder, **images):
    """The `Chat` of a model folder under these `images.*` keys, without composing a recipe."""
    from alignment.data.tokenizer import load_chat

    return load_chat(recipe_of(folder, **images), str(folder))


def recipe_of(folder, stage="dpo", **images):
    from alignment.recipe.image_schema import Images
    from alignment.recipe.schema import Recipe

    recipe = Recipe(stage=stage, images=Images(**images))
    recipe.model.path = str(folder)
    return recipe

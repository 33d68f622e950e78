"""What a saved model says of the images that it was trained on, beyond what its processor's files can hold."""

import contextlib
import json

from alignment.errors import UserError
from alignment.hub import fetch
from alignment.recipe.image_schema import Images
from alignment.recipe.origin import CHAIN_FILE, Origin


def trained_images(origin: Origin) -> Images | None:
    """None unless one of its stages had images."""
    source, revision = (origin.adapter, origin.adapter_revision) if origin.adapter else (origin.base, origin.revision)
    file = None
    with contextlib.suppress(UserError):  # As in `resolve_origin`, which has found the file to be an object.
        file = fetch(source, CHAIN_FILE, revision, known=True) if origin.chain else None
    if not file or (entry := json.loads(file.read_bytes()).get("images")) is None:
        return None
    side = entry.get("max_side") if isinstance(entry, dict) else 0
    if side is not None and not (type(side) is int and side > 0):
        raise UserError(f"The entry `images` in {file} is damaged. Restore it, or export the run again.")
    return Images(max_side=side)


def images_entry(images: Images | None) -> dict[str, dict[str, int | None]]:
    """For chain.json."""
    return {} if images is None else {"images": {"max_side": images.max_side}}

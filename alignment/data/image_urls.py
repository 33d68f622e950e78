"""A picture as a data URL, for a page or for a server."""

import base64
import io
from typing import Any


def data_url(picture: Any, longest_side: int, quality: int) -> str:
    """It is encoded anew, so nothing else that its file held goes with it, such as where it was taken."""
    small, file = picture.copy(), io.BytesIO()
    small.thumbnail((longest_side, longest_side))
    small.info.clear()
    small.save(file, "JPEG", quality=quality, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"

"""Images that come with no data: those of a chat, and an export's probe. They are read as a row's are."""

from pathlib import Path

from PIL import Image

from alignment.data.encoded_images import PLACEHOLDER
from alignment.data.image_marks import Mark, readable
from alignment.data.pictures import picture, read_image
from alignment.data.records import MAX_IMAGE_BYTES, Malformed
from alignment.errors import UserError
from alignment.recipe.image_schema import Images
from alignment.results.display import counted


class Attachments:
    def __init__(self, images: Images) -> None:
        self._images = images
        self._contents: dict[int, bytes] = {}
        self.waiting: list[Mark] = []  # For the next message.

    def add(self, content: bytes) -> Mark:
        mark = read_image(content, self._images)
        self._contents[mark.code] = content
        return mark

    def attach(self, name: str) -> Mark:
        try:
            with Path(name).expanduser().open("rb") as file:
                content = file.read(MAX_IMAGE_BYTES + 1)
            if len(content) > MAX_IMAGE_BYTES:
                raise Malformed(f"is larger than the limit of {MAX_IMAGE_BYTES:,} bytes")
            self.waiting.append(self.add(content))
        except (OSError, ValueError, RuntimeError) as error:
            cause = getattr(error, "strerror", None) or str(error).rstrip(".")
            raise UserError(f"Cannot read the image '{name}': {cause}. Give a file on this machine.") from None
        except Malformed as cause:
            raise UserError(f"The image '{name}' {cause}.") from None
        return self.waiting[-1]

    def placed(self, text: str) -> str:
        """A message with the images that wait: at its placeholders, or else at its start."""
        first, *rest = readable(text).split(PLACEHOLDER)
        if not (self.waiting and rest):
            return "".join(map(str, self.waiting)) + readable(text)
        if len(rest) != len(self.waiting):
            raise UserError(
                f"That message has {counted(len(self.waiting), 'image')} for {counted(len(rest), 'placeholder')}. "
                f"Write {PLACEHOLDER} once for each image, or not at all."
            )
        return first + "".join(f"{mark}{passage}" for mark, passage in zip(self.waiting, rest, strict=True))

    def content(self, code: int) -> bytes:
        return self._contents[code]

    def picture(self, code: int) -> Image.Image:
        return picture(self._contents[code], self._images)

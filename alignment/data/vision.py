"""What a model's processor makes of an image: its token ids, and the tensors for its tower."""

import functools
import itertools
import json
from collections.abc import Hashable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from alignment.data.records import Malformed, fingerprint
from alignment.data.vision_processor import Files, Place, build_processor, explained, read_files, with_settings
from alignment.errors import UserError
from alignment.recipe.origin import Origin
from alignment.recipe.schema import Recipe

_TYPE_KEYS = ("token_type_ids", "mm_token_type_ids")
_PER_TOKEN = {"input_ids", "attention_mask", "image_attention_mask", *_TYPE_KEYS}
_PROBE_SIZE = (96, 64)


class Vision:
    def __init__(self, files: Files, tokenizer: Any, max_side: int | None = None) -> None:
        self._files, self._tokenizer = files, tokenizer
        self.processor = processor = build_processor(files, tokenizer)
        self.token_id: int = processor.image_token_ids[0]
        # What a template writes for an image, and the processor replaces. Idefics 1 takes images between its texts.
        self.placeholder: str = getattr(processor, "image_token", "")
        # The markers that the processor leaves to the template.
        self.around: tuple[str, str] = tuple(getattr(processor, f"vision_{e}_token", "") for e in ("start", "end"))
        self.fingerprint: str = fingerprint([files, max_side, version("transformers"), version("pillow")]).hex()
        self._by_size: dict[tuple[int, int], str] = {}
        self._by_layout: dict[Hashable, str] = {}
        self._encode = functools.lru_cache(1024)(lambda text: tokenizer.encode(text, add_special_tokens=False))
        with explained("This model's processor fails on a plain image. Check images.processor and model.tokenizer"):
            output = self._process(_blank(*_PROBE_SIZE))
        self._spelt(output)
        typed = (name for name in _TYPE_KEYS if name in output and output[name].any())
        self.type_key: str | None = next(typed, None)

    def inputs(self, picture: Any) -> dict[str, Any]:
        """The tensors for one image, as a batch of one."""
        return {name: value for name, value in self._process(picture).items() if name not in _PER_TOKEN}

    def ids(self, width: int, height: int) -> list[int]:
        """The real ids of an image of this size, with its markers."""
        return list(self._encode(self.text(width, height).join(self.around)))

    def text(self, width: int, height: int) -> str:
        """What the processor writes in place of the placeholder. Pixels are processed once for each layout."""
        if (size := (width, height)) not in self._by_size:
            try:
                self._by_size[size] = self._text(width, height)
            except (ValueError, ZeroDivisionError) as error:
                raise Malformed(f"the model's processor refuses an image of {width} x {height} ({error})") from error
        return self._by_size[size]

    def save(self, folder: Path) -> None:
        """Beside a saved tokenizer. Each file is where both transformers 4 and 5 look for it."""
        for name, values in self._files.items():
            Path(folder, name).write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")

    def _process(self, picture: Any) -> Any:
        return self.processor(images=[picture], text=[self.placeholder], add_special_tokens=False, return_tensors="pt")

    def _text(self, width: int, height: int) -> str:
        layout = self._layout(width, height)
        if layout in self._by_layout:
            return self._by_layout[layout]
        text = self._spelt(self._process(_blank(width, height)))
        runs = sum(each == self.token_id for each, _ in itertools.groupby(self._encode(text)))
        if isinstance(layout, tuple) or (layout and runs == 1):  # A bare count does not say where rows break.
            self._by_layout[layout] = text
        return text

    def _layout(self, width: int, height: int) -> Hashable:
        """The processor's own reckoning without pixels: a grid of tiles, or a count. None if it has none."""
        if patches := getattr(self.processor.image_processor, "get_number_of_image_patches", None):
            return patches(height, width, {})
        if tokens := getattr(self.processor, "_get_num_multimodal_tokens", None):
            return tokens(image_sizes=[(height, width)]).num_image_tokens[0]
        return None

    def _spelt(self, output: Any) -> str:
        """The processor's ids as text, which the model's tokenizer must read back as they were."""
        ids = output["input_ids"][0].tolist()
        ids = ids[ids[0] == self._tokenizer.bos_token_id :]
        text = self.processor.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        if self._encode(text) != ids or self.token_id not in ids or self.token_id == self._tokenizer.unk_token_id:
            raise UserError(
                "The tokenizer lacks the tokens with which this model's processor writes an image. Use the model's "
                "own tokenizer: leave model.tokenizer out."
            )
        return str(text)


def places_of(origin: Origin) -> list[Place]:
    """Where a model's processor may be. An adapter's comes first, since it has the settings of its training."""
    adapter = [(origin.adapter, origin.adapter_revision)] if origin.adapter else []
    return [*adapter, (origin.base, origin.revision)]


def load_vision(recipe: Recipe, tokenizer: Any, places: Sequence[Place]) -> Vision:
    """The processor of the first place that has one, with the recipe's settings."""
    if not (files := read_files(places)):
        raise UserError(
            f"There is an image to show, and {recipe.model.path} has no image processor, so it reads text only. "
            "Choose a model that sees images, such as HuggingFaceTB/SmolVLM-256M-Instruct, or leave the images out."
        )
    files = with_settings(files, recipe.images.processor or {}, switches_only=recipe.smoke)
    return Vision(files, tokenizer, recipe.images.max_side)


def _blank(width: int, height: int) -> Any:
    from PIL import Image

    return Image.new("RGB", (width, height), "white")

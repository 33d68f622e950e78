"""What a model's processor makes of an image: its token ids, and the tensors for its tower."""

import functools
import itertools
import json
import re
from collections.abc import Hashable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from alignment.data.image_marks import Mark
from alignment.data.records import Malformed, fingerprint
from alignment.data.template import Spelling, Template
from alignment.data.vision_processor import Files, Place, build_processor, explained, read_files, with_settings
from alignment.errors import UserError
from alignment.recipe.origin import Origin
from alignment.recipe.schema import Recipe

_TYPE_KEYS = ("token_type_ids", "mm_token_type_ids")
_PER_TOKEN = {"input_ids", "attention_mask", "image_attention_mask", *_TYPE_KEYS}
_PROBE_SIZE = (96, 64)
# What these two write for an image depends on what is beside it. No other processor may do so: `_check_joints`.
_IDEFICS, _IDEFICS2, _SHARED = "IdeficsProcessor", "Idefics2Processor", "<fake_token_around_image>"


class Vision:
    def __init__(self, files: Files, tokenizer: Any, max_side: int | None = None) -> None:
        self._files, self._tokenizer = files, tokenizer
        self.processor = processor = build_processor(files, tokenizer)
        self.token_id: int = processor.image_token_ids[0]
        # What a template writes for an image, and the processor replaces. Idefics 1 takes images between its texts.
        self.placeholder: str = getattr(processor, "image_token", "")
        # The markers that the processor leaves to the template.
        self.around = (getattr(processor, "vision_start_token", ""), getattr(processor, "vision_end_token", ""))
        self.fingerprint: str = fingerprint([files, max_side, version("transformers"), version("pillow")]).hex()
        self._by_size: dict[tuple[int, int], str] = {}
        self._by_layout: dict[Hashable, str] = {}
        self._encode = functools.lru_cache(1024)(lambda text: tokenizer.encode(text, add_special_tokens=False))
        with explained("This model's processor fails on a plain image. Check images.processor and model.tokenizer"):
            output = self._process(_blank(*_PROBE_SIZE))
        self._decoded(output)
        self._joints_checked = not self.placeholder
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

    @property
    def spelling(self) -> Spelling:
        return Spelling(self.placeholder, self.around)

    def spelt(self, parts: Sequence[str | Mark]) -> list[tuple[str, str]]:
        """For each passage and image, what the processor puts before it and what it makes of it."""
        if not self._joints_checked:
            self._check_joints()
        return self._spelt(parts)

    def _spelt(self, parts: Sequence[str | Mark]) -> list[tuple[str, str]]:
        kind, written = type(self.processor).__name__, []
        for index, part in enumerate(parts):
            follows_image = index > 0 and isinstance(parts[index - 1], Mark)
            if isinstance(part, Mark):
                text = self.text(part.width, part.height)
                shares = follows_image and kind in (_IDEFICS, _IDEFICS2)
                written.append(("", text.removeprefix(_SHARED) if shares else text))
            elif kind == _IDEFICS:
                text = part.lstrip(" ") if follows_image else part
                written.append(("", text.rstrip(" ") if index + 1 < len(parts) else text))
            else:
                written.append((" " if follows_image and kind == _IDEFICS2 and re.match(r"[^\s<]", part) else "", part))
        return written

    def _check_joints(self) -> None:
        parts: list[str | Mark] = ["a ", Mark(0, *_PROBE_SIZE), Mark(0, *_PROBE_SIZE), "b"]
        text = "".join(part if isinstance(part, str) else self.placeholder for part in parts)
        with explained("This model's processor fails on two images"):
            theirs = self.processor(images=[[_blank(*_PROBE_SIZE)] * 2], text=[text], add_special_tokens=False)
        if self._encode("".join(itertools.chain(*self._spelt(parts)))) != list(theirs["input_ids"][0]):
            raise UserError(
                f"This model's processor ({type(self.processor).__name__}) writes an image in a way that depends on "
                "its neighbours, so its rows cannot be prepared. Choose a model of docs/images.md."
            )
        self._joints_checked = True

    def save(self, folder: Path) -> None:
        """After the tokenizer, whose template it may extend. Each file is where transformers 4 and 5 look for it."""
        if source := Template(self._tokenizer, spelling=lambda: self.spelling).with_image_parts():
            Path(folder, "chat_template.jinja").write_text(source, encoding="utf-8")
        for name, values in self._files.items():
            Path(folder, name).write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")

    def _process(self, picture: Any) -> Any:
        return self.processor(images=[picture], text=[self.placeholder], add_special_tokens=False, return_tensors="pt")

    def _text(self, width: int, height: int) -> str:
        layout = self._layout(width, height)
        if layout in self._by_layout:
            return self._by_layout[layout]
        text = self._decoded(self._process(_blank(width, height)))
        runs = sum(each == self.token_id for each, _ in itertools.groupby(self._encode(text)))
        if isinstance(layout, tuple) or (layout and runs == 1):  # A bare count does not say where rows break.
            self._by_layout[layout] = text
        return text

    def _layout(self, width: int, height: int) -> Hashable:
        """The processor's own reckoning without pixels: a grid of tiles, or a count. None if it has none."""
        images = self.processor.image_processor
        tile = getattr(images, "do_image_splitting", False) and getattr(images, "max_image_size", None)
        # The reckoning assumes that images are resized, and to a whole number of tiles.
        if not getattr(images, "do_resize", True) or (tile and (images.size.longest_edge or 1) % tile["longest_edge"]):
            return None
        if patches := getattr(images, "get_number_of_image_patches", None):
            return patches(height, width, {})
        if tokens := getattr(self.processor, "_get_num_multimodal_tokens", None):
            return tokens(image_sizes=[(height, width)]).num_image_tokens[0]
        return None

    def _decoded(self, output: Any) -> str:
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
        if recipe.smoke:
            raise UserError(
                "There is an image to show, and this rehearsal's tiny model reads text only. If the real model sees "
                "images, add images.per_row=1, also to any rehearsal that this one starts from."
            )
        raise UserError(
            f"There is an image to show, and {recipe.model.path} has no image processor, so it reads text only. "
            "Choose a model that sees images, such as HuggingFaceTB/SmolVLM-256M-Instruct, or leave the images out."
        )
    files = with_settings(files, recipe.images.processor or {}, switches_only=recipe.smoke)
    return Vision(files, tokenizer, recipe.images.max_side)


def _blank(width: int, height: int) -> Any:
    from PIL import Image

    return Image.new("RGB", (width, height), "white")

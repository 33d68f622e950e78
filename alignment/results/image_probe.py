"""An exchange about a drawn image, on which an export is held to the trained model."""

import io
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from safetensors.torch import save_file

from alignment.data.encoded_images import PLACEHOLDER
from alignment.data.image_marks import is_code
from alignment.data.records import Ledger, Record
from alignment.data.rendering import Renderer
from alignment.data.tokenizer import Chat, read_tokenizer
from alignment.data.vision import Vision
from alignment.data.vision_ids import coded_ids
from alignment.data.vision_processor import read_files
from alignment.errors import RunFailed
from alignment.models.vision import see_images
from alignment.recipe.schema import Recipe
from alignment.results import reload
from alignment.results.attachments import Attachments

_ASKED, _SAID = "What does this show?", "It shows a dark shape with a ragged edge, on a ground that fades."
_SCORED = 12  # The last tokens, which are all the answer's.


class ImageProbe:
    def __init__(self, recipe: Recipe, chat: Chat) -> None:
        self._recipe, self._chat, self._pictures = recipe, chat, Attachments(recipe.images)
        ramp = Image.linear_gradient("L").resize((192, 96))
        shape = Image.effect_mandelbrot(ramp.size, (-2, -1, 1, 1), 40)
        Image.merge("RGB", (shape, ramp, ramp.rotate(180))).save(file := io.BytesIO(), "PNG")
        self._mark = self._pictures.add(file.getvalue())
        renderer = Renderer(chat, keep_markers=True, ledger=Ledger(skip_malformed=False))
        turns, _, _ = renderer.adapt(Record(_turns(f"{self._mark}{_ASKED}"), []))
        self._ids = torch.tensor([coded_ids(chat, renderer.render(turns, None))])

    def expected(self, model: Any, reward: bool) -> list[float]:
        """From the trained model, given the image as in training."""
        see_images(model, self._chat.vision, self._pictures.picture, self._recipe)
        return reload.last_outputs(model, {"input_ids": self._ids}, _SCORED, reward)

    def job(self, folder: Path, file: Path) -> dict[str, Any]:
        """For `reload`. Writes to `file` what the processor and the template in `folder` make of the exchange.

        `AutoProcessor` is not asked, since it also loads the parts for video, whose packages may be missing.
        """
        tokenizer = read_tokenizer(str(folder), None, self._recipe.model.trust_remote_code)
        vision = Vision(read_files([(str(folder), None)]), tokenizer)
        processor, picture = vision.processor, self._pictures.picture(self._mark.code)
        if vision.placeholder:
            turns = _turns([{"type": "image", "image": picture}, {"type": "text", "text": _ASKED}])
            turns[1]["content"] = [{"type": "text", "text": _SAID}]
            inputs = processor.apply_chat_template(turns, tokenize=True, return_dict=True, return_tensors="pt")
        else:
            text = tokenizer.apply_chat_template(_turns(PLACEHOLDER + _ASKED), tokenize=False)
            before, after = text.removeprefix(tokenizer.bos_token).split(PLACEHOLDER)
            inputs = processor(text=[[before, picture, after]], return_tensors="pt")
        if inputs["input_ids"].tolist() != self._ids.masked_fill(is_code(self._ids), vision.token_id).tolist():
            raise RunFailed(
                "Nothing was written: the saved processor and template write an image otherwise than in training. "
                "Check the processor's files and chat_template.jinja in the model's folder."
            )
        save_file({name: value.contiguous().clone() for name, value in inputs.items()}, file)
        return {"file": str(file), "count": _SCORED}


def _turns(asked: Any) -> list[dict[str, Any]]:
    return [{"role": "user", "content": asked}, {"role": "assistant", "content": _SAID}]

"""What a run writes of its model, whether at the end, at a kept step or from a checkpoint."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from alignment.data.vision_processor import read_files, with_settings
from alignment.errors import UserError
from alignment.models.architecture import causal_class_name
from alignment.models.carried import copy_processor
from alignment.models.loading import Start, load_config
from alignment.models.portable import write_tokenizer
from alignment.models.saving import write_model
from alignment.recipe.origin import Origin
from alignment.recipe.quantization import base_quantization
from alignment.recipe.trained_images import images_entry, trained_images
from alignment.runs import Run, write_json


def as_begun(run: Run, origin: Origin) -> Origin:
    """A checkpoint names its weights as one class does. Runs that record none had the causal one, without any tower."""
    if run.recipe().stage_spec.is_scorer:
        return origin
    name = run.record().get("model_class") or causal_class_name(load_config(run.recipe(), origin))
    return dataclasses.replace(origin, config=origin.config | {"architectures": [name]}) if name else origin


def write_trained(
    folder: Path,
    run: Run,
    precision: str,
    start: Start,
    origin: Origin,
    tokenizer: Any,
    model: nn.Module,
    weights: dict[str, Tensor],
    sentencepiece: Path | None,
    step: int | None = None,
) -> None:
    """`model` and `weights` are as `write_model` takes them. `step` is that of any model but the run's last."""
    recipe = run.recipe()
    quantization = base_quantization(recipe, origin, precision) if recipe.uses_adapter else None
    settings = {}
    # PEFT keeps the base's pad id, under which a reward model would score a short row's padding. Padding on the
    # left is never last, and moves no score where positions are relative.
    is_rotary = hasattr(model.config.get_text_config(), "rope_parameters")
    if recipe.stage_spec.is_scorer and recipe.uses_adapter and is_rotary:
        settings["padding_side"] = "left"
    write_tokenizer(folder, tokenizer, sentencepiece, **settings)
    *earlier, own = run.record()["chain"]
    chain = {"quantization": quantization, "runs": [*earlier, own if step is None else own | {"step": step}]}
    saw_images = run.record()["data"].get("images") or trained_images(origin)
    chain |= images_entry(recipe.images if saw_images else None)
    write_model(folder, model, weights, start.earlier, origin, chain)
    # An adapter on text needs no processor, so a Hub that is out of reach is no failure of its run.
    with contextlib.nullcontext() if saw_images else contextlib.suppress(UserError):
        copy_processor(folder, origin, run.tokenizer)
    if recipe.images.processor and (files := read_files([(str(folder), None)])):  # Also after training on text alone.
        for name, values in with_settings(files, recipe.images.processor, recipe.smoke).items():
            write_json(folder / name, values)

"""What a saved model takes over from its source unchanged, so that it can still do all that the source could."""

import functools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key, revert_weight_conversion

from alignment.hub import fetch
from alignment.models.architecture import idle_weights
from alignment.models.weight_files import PROCESSOR_FILES, download_weights, processor_files
from alignment.recipe.origin import Origin
from alignment.recipe.quantization import stored_format


def carried_weights(model: Any, origin: Origin, dtype: torch.dtype) -> tuple[dict[str, Tensor], set[str]]:
    """The source's tensors that text never reaches, or that the class has no place for, under their own names.

    They are mapped from their files, so neither quantizing nor half precision has rounded them. Also returns the
    model's names for those that it has.
    """
    own, idle, transforms = model.state_dict(), idle_weights(model), get_model_conversion_mapping(model)
    carried, replaced, quantized = {}, set(), stored_format(origin.config)
    for opened, stored in _source_keys(origin):
        name = _loaded_as(model, stored, transforms, own)
        # What is saved is not quantized. In a source that is, a spare weight cannot be told from a scale.
        if name in idle or not (name in own or quantized or _is_other_head(model, name)):
            value = opened.get_tensor(stored)
            is_plain = value.is_floating_point() and value.itemsize > 1
            if quantized and not (is_plain and value.shape == own[name].shape):
                continue
            is_wider = value.is_floating_point() and value.itemsize > dtype.itemsize
            carried[stored] = value.to(dtype) if is_wider else value
            replaced.add(name)
    return carried, replaced


def source_layout(model: Any, origin: Origin) -> Callable[[dict[str, Tensor]], dict[str, Tensor]]:
    """A function that names and splits the model's weights as the source's files do.

    transformers' own record of that is lost in dequantizing, and counts spare weights, which may be laid out otherwise.
    """
    own, (tried, transforms) = model.state_dict(), (get_model_conversion_mapping(model) for _ in range(2))
    for _, stored in _source_keys(origin):
        if _loaded_as(model, stored, tried, own) in own:
            _loaded_as(model, stored, transforms, own)
    view = object.__new__(type(model))  # FSDP's class cannot be copied.
    vars(view).update(vars(model), _weight_conversions=[each for each in transforms if each.was_used()])
    return functools.partial(revert_weight_conversion, view)


def _source_keys(origin: Origin) -> Iterator[tuple[Any, str]]:
    """An origin without a config was never resolved, and only names its base."""
    for file in download_weights(origin.base, origin.revision) if origin.config else ():
        with safe_open(file, "pt") as opened:
            yield from ((opened, stored) for stored in opened.keys())  # noqa: SIM118


def _loaded_as(model: Any, stored: str, transforms: list[Any], own: dict[str, Tensor]) -> str:
    rules = [[each for each in transforms if isinstance(each, kind)] for kind in (WeightRenaming, WeightConverter)]
    name = rename_source_key(stored, *rules, model.base_model_prefix, own)[0]
    return stored if name not in own and stored in own else name


def _is_other_head(model: Any, name: str) -> bool:
    if hasattr(model, "score"):
        return not name.startswith(f"{type(model).base_model_prefix}.") or "lm_head" in name
    return name.startswith("score.")


def copy_processor(folder: Path, origin: Origin, own: Path | None = None) -> None:
    """That in the folder `own`, or else in the adapter, which have the settings of training, or else the base's.

    It goes without a template of its own, which loaders would prefer to the one that the model was trained with.
    """
    files = processor_files(origin.base, origin.revision) if origin.config else []
    for source, revision in ((files and origin.adapter, origin.adapter_revision), (own, None)):
        found = (fetch(str(source), name, revision, known=True) for name in PROCESSOR_FILES if source)
        files = list(filter(None, found)) or files
    for file in files:
        settings = json.loads(file.read_bytes())
        settings.pop("chat_template", None)
        (folder / file.name).write_text(json.dumps(settings, indent=2) + "\n")

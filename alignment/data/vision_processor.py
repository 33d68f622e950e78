"""A model's own processor, built from its files for images alone.

transformers would also load the parts for video and sound, which need packages that images do not.
"""

import contextlib
import copy
import json
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from alignment.errors import UserError, suggest
from alignment.hub import fetch

Place = tuple[str, str | None]  # A folder or a Hub id, and its revision.
Files = dict[str, dict[str, Any]]

WHOLE, IMAGE, VIDEO = "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"
_NESTED = "image_processor"
# They steer one call, or the form of its result, and are no settings of a model.
_NOT_SETTINGS = {"return_tensors", "data_format", "input_data_format", "device", "return_row_col_info", "transform"}


class _Unused(dict):
    """Stands for a processor's part for video or sound. It holds that part's settings."""

    num_frames = fps = _auto_class = None
    model_input_names = ()


def read_files(places: Sequence[Place]) -> Files:
    """The processor's files in the first place that has an image processor. Empty if none has."""
    for source, revision in places:
        files = {name: _read(source, name, revision) for name in (WHOLE, IMAGE, VIDEO)}
        if image := files[WHOLE].get(_NESTED) or files[IMAGE]:
            name = files[WHOLE].get("processor_class") or image.get("processor_class") or _class_name(places)
            files[WHOLE]["processor_class"] = name
            return {name: values for name, values in (files | {IMAGE: image}).items() if values}
    return {}


def _read(source: str, name: str, revision: str | None) -> dict[str, Any]:
    if not (file := fetch(source, name, revision, known=True)):
        return {}
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{file} is damaged ({error}). Restore it.") from None


def _class_name(places: Sequence[Place]) -> str | None:
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

    source, revision = places[-1]
    return PROCESSOR_MAPPING_NAMES.get(_read(source, "config.json", revision).get("model_type"))


def with_settings(files: Files, settings: dict[str, Any], switches_only: bool = False) -> Files:
    """With `images.processor` written in. A rehearsal's tiny tower takes the switches, and keeps its own sizes."""
    if not settings:
        return files
    from huggingface_hub.dataclasses import validate_typed_dict

    before = _image_processor(files)
    known = sorted(before.valid_kwargs.__annotations__.keys() - _NOT_SETTINGS)
    for name in settings.keys() - set(known):
        raise UserError(f"This model's image processor has no setting images.processor.{name}. {suggest(name, known)}")
    values = json.loads(before.to_json_string())
    wanted = {
        name: (values.get(name) or {}) | value if isinstance(value, dict) else value
        for name, value in settings.items()
        if value is not None and (isinstance(value, bool) or not switches_only)
    }
    with explained(f"images.processor={settings} does not suit this model's image processor"):
        validate_typed_dict(before.valid_kwargs, settings)
        image = json.loads(_image_processor(files | {IMAGE: values | wanted}).to_json_string())
    on_every_call = getattr(_processor_class(files), "images_kwargs", {})
    for name, value in wanted.items():
        if (used := on_every_call.get(name, image.get(name, value))) != value:
            raise UserError(f"This model's processor keeps {name}={used}. Remove images.processor.{name}.")
    whole = files[WHOLE] | ({_NESTED: image} if _NESTED in files[WHOLE] else {})
    return files | {WHOLE: whole, IMAGE: image | {"processor_class": whole["processor_class"]}}


def build_processor(files: Files, tokenizer: Any) -> Any:
    """On a copy of the tokenizer, since processors add tokens to theirs."""
    real, values = _processor_class(files), files[WHOLE]
    unused = {name: _Unused(values.get(name) or {}) for name in real.get_attributes()}

    def check_argument_for_proper_class(self: Any, name: str, part: Any) -> Any:
        return None if isinstance(part, _Unused) else real.check_argument_for_proper_class(self, name, part)

    for_images: Any = type(real.__name__, (real,), {"check_argument_for_proper_class": check_argument_for_proper_class})
    parts = {_NESTED: _image_processor(files), "tokenizer": copy.deepcopy(tokenizer)}
    with explained("This model's processor cannot be built with this tokenizer"), _without_num2words(real):
        processor = for_images.from_dict(values | unused | parts)
    processor.chat_template = tokenizer.chat_template
    return processor


@contextlib.contextmanager
def explained(what: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # Processors' checks share no base class.
        raise UserError(f"{what}: {' '.join(str(error).split())}") from error


@contextlib.contextmanager
def _without_num2words(processor_class: Any) -> Iterator[None]:
    """SmolVLM2's processor insists on a package that only spells out the number of a video's frames."""
    names = vars(sys.modules[processor_class.__module__])
    lacking = {"num2words": None} if names.get("num2words", str) is None else {}
    names.update(dict.fromkeys(lacking, str))
    try:
        yield
    finally:
        names.update(lacking)


def _processor_class(files: Files) -> Any:
    from transformers.models.auto.processing_auto import processor_class_from_name

    name = files[WHOLE]["processor_class"]
    if not (found := name and processor_class_from_name(name)):
        raise UserError(
            f"transformers has no class for this model's processor ({name}), so it cannot be shown images. Choose a "
            "model of docs/images.md."
        )
    return found


def _image_processor(files: Files) -> Any:
    """On Pillow wherever there is such a class, so that the pixels do not depend on what is installed."""
    import transformers

    values = files[IMAGE]
    name = str(values.get("image_processor_type")).removesuffix("Fast").removesuffix("Pil")
    found = getattr(transformers, f"{name}Pil", None) or getattr(transformers, name, None)
    if found is None:
        raise UserError(f"transformers has no image processor '{name}'. Choose a model of docs/images.md.")
    try:
        return found.from_dict(copy.deepcopy(values))
    except ImportError:
        raise UserError(
            f"This model's image processor ({name}) works only with torchvision. Install the build of torchvision "
            "that matches your torch, or choose another model."
        ) from None

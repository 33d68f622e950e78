"""Which keys make the experiment, and its id."""

import dataclasses
import hashlib
import json
from typing import Any

from alignment.recipe.schema import Recipe
from alignment.recipe.validation import chooses, selects_best
from alignment.specs.method import SECTIONS

# These say where and how a run is carried out or watched. They never change the weights that it ends with.
_INCIDENTAL = (
    "hw", "hub", "eval", "report_to", "output_dir", "size", "model.name", "model.shape", "model.trust_remote_code",
    "train.log_steps", "train.save_steps", "train.save_minutes", "train.keep_checkpoints", "published", "commits",
    "online.accept_changed_reward", "online.vllm", "online.vllm_memory", "online.vllm_url", "train.keep_models",
    "online.gathered_layers", "images.max_pixels", "images.download", "images.cache_gib", "images.per_row",
    "images.size",
)  # fmt: skip
# Incidental too, unless validation chooses the model.
_OF_VALIDATION = ("train.eval_steps", "train.eval_rows", "mezo.eval_steps")
# Null values are left out of an id, except inside `data.mix`. These keys came after the first release, so they are
# left out there too, and the ids of that release stay as they were.
_LATER_SOURCE_KEYS = ("parse_json", "reasoning", "turn", "template_args", "numbering", "images", "image_dir")
_LATER_SWITCHES = ("use_dora", "use_rslora")  # Likewise while they are off.


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested mappings as dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def experiment(recipe: Recipe) -> dict[str, Any]:
    """The dotted keys that decide what is trained, with their values."""
    ignored = [*_INCIDENTAL]
    if not chooses(recipe):
        ignored += _OF_VALIDATION
    if not selects_best(recipe):
        ignored.append("train.select")
    if not recipe.uses_adapter:
        ignored.append("lora")
    if not recipe.is_online:
        ignored.append("online")
    if not recipe.stage_spec.learns_values:
        ignored.append("ppo")
    if recipe.method_spec.bits != 4:
        ignored.append("quant")
    ignored += [name for name in SECTIONS if name != recipe.method_spec.section]
    values = dataclasses.asdict(recipe)
    values["lora"] = {name: value for name, value in values["lora"].items() if value or name not in _LATER_SWITCHES}
    for source in values["data"]["mix"]:
        for part in (source, source["columns"], source["labels"]):
            for name in [name for name in _LATER_SOURCE_KEYS if part.get(name, "") is None]:
                del part[name]
    return {
        key: float(value) if type(value) is int else value
        for key, value in flatten(values).items()
        # A null template argument takes back that of an earlier run.
        if (value is not None or key.startswith("model.template_args."))
        and not any(key == name or key.startswith(f"{name}.") for name in ignored)
    }


def experiment_id(recipe: Recipe) -> str:
    """The same on any hardware, and different for any change to the experiment."""
    return hashlib.sha256(json.dumps(experiment(recipe), sort_keys=True).encode()).hexdigest()[:12]

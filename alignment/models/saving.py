"""Writes a trained model as a plain transformers or PEFT folder, and checks what was written."""

import contextlib
import copy
import inspect
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers import GenerationConfig

from alignment.errors import RunFailed
from alignment.models import reward_head
from alignment.models.adapters import Adapter
from alignment.models.architecture import REWARD_MODULE, kept_in_fp32
from alignment.models.carried import carried_weights, copy_processor, source_layout
from alignment.models.dora import with_magnitudes
from alignment.models.parts import frozen_weights
from alignment.models.portable import portable_config
from alignment.models.sharded import full_shape, trainable
from alignment.recipe.origin import CHAIN_FILE, Origin


class NotFinite(RunFailed):
    """Weights that are not worth a checkpoint, which would take the place of a sound one."""


def write_model(
    folder: Path, model: nn.Module, weights: dict[str, Tensor], earlier: Adapter, origin: Origin, chain: dict[str, Any]
) -> None:
    """`weights` holds the whole value of every parameter, or of an adapter's; `model` itself may be sharded."""
    folder.mkdir(parents=True, exist_ok=True)
    if isinstance(model, PeftModel):
        config, inner = model.peft_config["default"], model.get_base_model()
        adapter = earlier.then(Adapter.from_tensors(with_magnitudes(model, weights), config.to_dict()), inner)
        adapter.write(folder, inner, config.task_type, origin.base, origin.revision)
        _write_generation_config(folder, inner)  # PEFT keeps no stop tokens of its own.
        expected = adapter.tensors()
    else:
        expected = write_full(folder, model, weights, origin)
    (folder / CHAIN_FILE).write_text(json.dumps(chain, indent=2) + "\n")
    check_saved(folder, expected)


def stand_in_weights(model: nn.Module) -> dict[str, Tensor]:
    """For trying `write_model` without a word to other ranks: zeros for an adapter, and no values for a full model."""
    device = "cpu" if isinstance(model, PeftModel) else "meta"
    return {name: torch.zeros(full_shape(weight), device=device) for name, weight in trainable(model).items()}


def rounded(model: nn.Module, dtype: torch.dtype) -> nn.Module:
    """In place. What the architecture holds in fp32 stays so: a rounded router would choose other experts."""
    wide = kept_in_fp32(model, dtype)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.is_floating_point() and name not in wide:
            tensor.data = tensor.data.to(dtype)
    return model


def write_full(folder: Path, model: nn.Module, weights: dict[str, Tensor], origin: Origin) -> dict[str, Tensor]:
    """Returns the weights as the files hold them. Those without values are left out."""
    # The weights stay as they trained: rounding fp32 to half precision would erase most of a small update.
    wide = kept_in_fp32(model, torch.float16)
    dtypes = {weight.dtype for name, weight in weights.items() if name not in wide}
    dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
    # A tied weight is stored under the name of its original, also where the model lists its copy first.
    originals = {name: first for name, first in model.all_tied_weights_keys.items() if first not in weights}
    weights = {originals.get(name, name): value for name, value in weights.items()}
    is_trial = any(weight.is_meta for weight in weights.values())
    carried, replaced = ({}, set[str]()) if is_trial else carried_weights(model, origin, dtype)
    if not is_trial:
        unsaved = frozen_weights(model) - replaced - weights.keys() - model.all_tied_weights_keys.keys()
        dequantized = {name: model.get_parameter(name).detach().cpu() for name in unsaved}
        weights = {name: value for name, value in (dequantized | weights).items() if name not in replaced}
    parameters = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    buffers = {name: value.cpu() for name, value in model.state_dict().items() if name not in parameters}
    # As the starting model's files had them. Only transformers 5 reads its own names, such as those of stacked experts.
    as_in_source = source_layout(model, origin)
    stored, buffers = (
        {name: value for name, value in as_in_source(part).items() if not value.is_meta} for part in (weights, buffers)
    )
    with _configs_set_aside(model):
        state = carried | buffers | stored
        model.save_pretrained(folder, state_dict=state, max_shard_size="5GB", save_original_format=False)
    _write_generation_config(folder, model)
    copy_processor(folder, origin)
    config_file = folder / "config.json"
    config = json.loads(config_file.read_text())
    config["dtype"] = str(dtype).removeprefix("torch.")
    for part in (config, *(config[name] for name in model.config.sub_configs if config.get(name))):
        if part.get("dtype"):
            part["dtype"] = config["dtype"]
        if "use_cache" in part:
            part["use_cache"] = True  # Trainer turns it off, and replies would then take quadratic time.
    config = portable_config(config, type(model.config), origin.config)
    config.pop("auto_map", None)
    if classes := _write_code(folder, model, origin):
        config["auto_map"] = classes
    config_file.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
    return stored


def _write_code(folder: Path, model: Any, origin: Origin) -> dict[str, str]:
    """Returns the `auto_map` of the Python that the folder holds. `save_pretrained` has copied a model's own."""
    is_remote = model.is_remote_code()
    classes = dict(origin.config.get("auto_map", {})) if is_remote else {}
    if isinstance(model, reward_head.RewardHead):
        name, causal = type(model).__name__, type(model).__bases__[-1]
        home = f".{causal.__module__.rpartition('.')[2]}" if is_remote else "transformers"
        ending = f"from {home} import {causal.__name__}\n\n{name} = with_reward_head({causal.__name__})\n"
        (folder / f"{REWARD_MODULE}.py").write_text(f"{inspect.getsource(reward_head)}\n\n{ending}")
        classes["AutoModelForSequenceClassification"] = f"{REWARD_MODULE}.{name}"
    return classes


@contextlib.contextmanager
def _configs_set_aside(model: nn.Module) -> Iterator[None]:
    """`save_pretrained` edits the config, which training may go on to read, and refuses some generation configs."""
    own = {name: getattr(model, name) for name in ("config", "generation_config") if hasattr(model, name)}
    for name, value in own.items():
        setattr(model, name, copy.deepcopy(value) if name == "config" else GenerationConfig())
    try:
        yield
    finally:
        for name, value in own.items():
            setattr(model, name, value)


def _write_generation_config(folder: Path, model: nn.Module) -> None:
    """As the starting model had it. transformers loads a temperature without `do_sample`, but will not save one."""
    if model.can_generate():
        model.generation_config.to_json_file(folder / "generation_config.json", keys_to_pop=["compile_config"])


def check_saved(folder: Path, expected: dict[str, Tensor]) -> None:
    """Reopen the files, and compare every key and shape."""
    found = {}
    try:
        for file in folder.glob("*.safetensors"):
            with safe_open(file, "pt") as opened:
                found.update({name: torch.Size(opened.get_slice(name).get_shape()) for name in opened.keys()})  # noqa: SIM118
    except SafetensorError as error:
        raise RunFailed(f"The saved model does not reopen ({error}). Check the disk.") from None
    for name, tensor in expected.items():
        if found.get(name) != tensor.shape or tensor.numel() == 0:
            saved = f"has shape {list(found[name])}" if name in found else "is missing"
            raise RunFailed(f"In the saved model, {name} {saved}.")
        if not all(edge.isfinite() for edge in tensor.aminmax()):
            raise NotFinite(f"The trained {name} is not finite. Lower train.lr, or use hw.precision=bf16 or fp32.")

"""Writes a trained model as a plain transformers or PEFT folder, and checks what was written."""

import json
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from alignment.errors import RunFailed
from alignment.models.adapters import Adapter
from alignment.recipe.origin import CHAIN_FILE, Origin


def write_model(
    folder: Path, model: nn.Module, weights: dict[str, Tensor], earlier: Adapter, origin: Origin, chain: dict[str, Any]
) -> None:
    """`weights` holds the whole value of every parameter, or of an adapter's; `model` itself may be sharded."""
    folder.mkdir(parents=True, exist_ok=True)
    if isinstance(model, PeftModel):
        config, inner = model.peft_config["default"], model.get_base_model()
        adapter = earlier.then(Adapter.from_tensors(weights, config.to_dict()))
        adapter.write(folder, inner, config.task_type, origin.base, origin.revision)
        # PEFT keeps no stop tokens of its own.
        if inner.can_generate():
            inner.generation_config.save_pretrained(folder)
        expected = adapter.tensors()
    else:
        _write_full(folder, model, weights)
        expected = weights
    (folder / CHAIN_FILE).write_text(json.dumps(chain, indent=2) + "\n")
    check_saved(folder, expected)


def _write_full(folder: Path, model: nn.Module, weights: dict[str, Tensor]) -> None:
    parameters = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    buffers = {name: value.cpu() for name, value in model.state_dict().items() if name not in parameters}
    model.save_pretrained(folder, state_dict={**buffers, **weights}, max_shard_size="5GB", save_original_format=False)
    # The weights stay as they trained: rounding fp32 to half precision would erase most of a small update.
    config_file = folder / "config.json"
    config = json.loads(config_file.read_text())
    dtypes = {weight.dtype for weight in weights.values()}
    config["dtype"] = str(dtypes.pop() if len(dtypes) == 1 else torch.float32).removeprefix("torch.")
    config["architectures"] = [name.removeprefix("FSDP") for name in config["architectures"]]
    config_file.write_text(json.dumps(config, indent=2) + "\n")


def check_saved(folder: Path, expected: dict[str, Tensor]) -> None:
    """Reopen the files, and compare every key and shape."""
    found = {}
    try:
        for file in folder.glob("*.safetensors"):
            with safe_open(file, "pt") as opened:
                found.update({name: torch.Size(opened.get_slice(name).get_shape()) for name in opened.keys()})  # noqa: SIM118
    except SafetensorError as error:
        raise RunFailed(
            f"The saved model does not reopen ({error}). Check the disk, and run again to resume."
        ) from None
    for name, tensor in expected.items():
        if found.get(name) != tensor.shape or tensor.numel() == 0:
            saved = f"has shape {list(found[name])}" if name in found else "is missing"
            raise RunFailed(f"In the saved model, {name} {saved}. The checkpoints are kept; run again to resume.")
        if not all(edge.isfinite() for edge in tensor.aminmax()):
            raise RunFailed(f"The trained {name} is not finite. Lower train.lr, or use hw.precision=bf16 or fp32.")

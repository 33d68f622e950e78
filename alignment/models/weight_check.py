"""Whether weights are the ones that their config.json describes. transformers only warns of most that are not."""

from typing import Any

import torch
from safetensors import safe_open
from torch import nn

from alignment.errors import UserError
from alignment.models.weight_files import download_weights
from alignment.recipe.origin import Origin

_CURE = "Restore the config.json that was saved with them."


def check_report(model: Any, report: dict[str, Any], base: str) -> None:
    """`report` is that of `from_pretrained`. Weights outside the layers, such as another task's head, may go unused."""
    for name, stored, described in sorted(report["mismatched_keys"]):
        raise UserError(
            f"The weights of '{base}' do not match its config: {name} has the shape {list(stored)}, where "
            f"{list(described)} is expected. {_CURE}"
        )
    prefix = f"{model.base_model_prefix}."
    lists = [f"{name}." for name, module in model.named_modules() if isinstance(module, nn.ModuleList)]
    layers = (*lists, *(name.removeprefix(prefix) for name in lists))
    for name in sorted(report["unexpected_keys"]):
        if name.startswith(layers) and _is_learnt(name):
            raise UserError(
                f"The weights of '{base}' do not match its config: the model that it describes has no place for "
                f"{name}, and would run without it. {_CURE}"
            )


def _is_learnt(name: str) -> bool:
    """Older GPT checkpoints also store each layer's causal mask, as a `bias` of the attention itself."""
    module, own = name.split(".")[-2:]
    return own == "weight" or (own == "bias" and module not in ("attn", "attention"))


def dry_run(auto_class: Any, config: Any, origin: Origin, trust_remote_code: bool) -> tuple[Any, dict[str, Any]]:
    """A load of the names and shapes alone, and its report."""
    shapes: dict[str, list[int]] = {}
    for file in download_weights(origin.base, origin.revision):
        with safe_open(file, "pt") as opened:
            shapes |= {name: opened.get_slice(name).get_shape() for name in opened.keys()}  # noqa: SIM118
    with torch.device("meta"):
        empty = {name: torch.empty(shape) for name, shape in shapes.items()}
        model_class = type(auto_class.from_config(config, trust_remote_code=trust_remote_code))
    return model_class.from_pretrained(
        None,
        config=config,
        state_dict=empty,
        device_map="meta",
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        use_kernels=False,
    )

"""Reading and writing whole parameters, whether they are plain, split by ZeRO or split by FSDP."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers.integrations.deepspeed import deepspeed_config, is_deepspeed_zero3_enabled


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    named = model.named_parameters()
    return {name.replace("_orig_mod.", ""): parameter for name, parameter in named if parameter.requires_grad}


def whole(tensor: Tensor) -> Tensor:
    """The full value, from the fp32 master copy where DeepSpeed keeps one. Every rank must call this."""
    if isinstance(tensor, DTensor):
        return tensor.detach().to(tensor.device_mesh.device_type).full_tensor()
    if hasattr(tensor, "ds_id") or hasattr(tensor, "_hp_mapping"):
        from deepspeed.utils import safe_get_full_fp32_param

        return safe_get_full_fp32_param(tensor).detach()
    return tensor.detach()


def split_like(value: Tensor, parameter: Tensor) -> Tensor:
    """This rank's part of `value`, if it has the shape of a parameter that FSDP has split."""
    if isinstance(parameter, DTensor) and value.shape == parameter.shape:
        return distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)
    return value


def own_part(parameter: Tensor) -> Tensor:
    """The memory in which this rank keeps the parameter, or its shard of it. That may be host RAM."""
    if isinstance(parameter, DTensor):
        with torch.no_grad():
            return parameter.to_local().data
    return getattr(parameter, "ds_tensor", parameter).data


def full_shape(parameter: Tensor) -> torch.Size:
    return torch.Size(getattr(parameter, "ds_shape", parameter.shape))


def is_packed(name: str) -> bool:
    """Whether this parameter holds the bytes of a `split_linear.PackedMatrix`, whose dtype means nothing."""
    return name.endswith(".matrix.packed")


def count_weights(model: nn.Module) -> int:
    """As the model had them before it was quantized or split."""
    total = 0
    for name, parameter in model.named_parameters():
        if is_packed(name):
            total += model.get_submodule(name.rpartition(".")[0]).state.shape.numel()
        else:
            state = getattr(parameter, "quant_state", None)
            total += (state.shape if state else full_shape(parameter)).numel()
    return total


def gathered(*parameters: Tensor) -> contextlib.AbstractContextManager[object]:
    """Makes parameters whole while the model loads, when ZeRO-3 may already have split them. Changes are kept."""
    split = sorted((each for each in parameters if hasattr(each, "ds_id")), key=lambda each: each.ds_id)
    if not split:
        return contextlib.nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(split, modifier_rank=0)


def split_if_whole(model: nn.Module) -> None:
    """Under ZeRO-3, transformers leaves whole a model that it dequantized. DeepSpeed would move it all to the GPU."""
    if is_deepspeed_zero3_enabled() and not any(hasattr(each, "ds_id") for each in model.parameters()):
        import deepspeed

        device = deepspeed.zero.Init(module=model, config_dict_or_path=deepspeed_config()).local_device
        for buffer in model.buffers():
            buffer.data = buffer.data.to(device)


def mark_gathered(tensor: Tensor) -> None:
    """Lets a tensor that ZeRO-3 does not manage answer as one of its parameters that is whole."""
    if not hasattr(tensor, "ds_status"):
        from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

        tensor.ds_status = ZeroParamStatus.AVAILABLE  # type: ignore[attr-defined]


def gather_in_call(layer: nn.Module) -> None:
    """Has ZeRO-3 gather all the parameters inside `layer` for its call, also those of submodules that it never calls.

    DeepSpeed notices such a use by itself only if the parameter is split at that moment, and not if it was prefetched.
    """
    import deepspeed

    for child in layer.children():
        for parameter in child.parameters():
            deepspeed.zero.register_external_parameter(layer, parameter)


@contextlib.contextmanager
def editing(parameter: Tensor) -> Iterator[None]:
    with gathered(parameter), torch.no_grad():
        yield

"""Switches a loaded model to the fast forward pass."""

from peft import PeftModel
from transformers import PreTrainedModel

from alignment.models.fused import fuse_layers
from alignment.models.shared_prefix import share_prefixes


def unwrap_adapter(model: PreTrainedModel | PeftModel) -> PreTrainedModel:
    return model.get_base_model() if isinstance(model, PeftModel) else model


def accelerate_model(model: PreTrainedModel | PeftModel, attention: str = "sdpa", fuse: bool = True) -> None:
    """The architecture must have no `shared_prefix.obstacle`."""
    # transformers would otherwise choose kernels anew at every switch between train() and eval(), over our layers.
    unwrap_adapter(model).use_kernels = False
    share_prefixes(unwrap_adapter(model), flash=attention == "flash_attention_2")
    if fuse:
        fuse_layers(model)

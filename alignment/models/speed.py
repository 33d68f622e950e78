"""Switches a loaded model to the fast forward pass, and between its kernels."""

import contextlib

import torch
from peft import PeftModel
from transformers import PreTrainedModel

from alignment.models import attention_kernels, recurrent
from alignment.models.fused import fuse_layers
from alignment.models.route import Route
from alignment.models.shared_prefix import set_attention, share_prefixes


def unwrap_adapter(model: PreTrainedModel | PeftModel) -> PreTrainedModel:
    return model.get_base_model() if isinstance(model, PeftModel) else model


def accelerate_model(model: PreTrainedModel | PeftModel, attention: str = "sdpa", fuse: bool = True) -> None:
    """The architecture must have no `shared_prefix.obstacle`. `self_check.choose_route` must then prove the result."""
    inner = unwrap_adapter(model)
    inner.use_kernels = False
    own_attention, flash = inner.config.get_text_config()._attn_implementation, attention == "flash_attention_2"
    recurrent.serve_layouts(inner)
    share_prefixes(inner, flash)
    inner.switchboard = Switchboard(inner, flash, fuse, own_attention)


class Switchboard:
    """Puts one route's layers in place of another's."""

    def __init__(self, model: PreTrainedModel, flash: bool, may_fuse: bool, own_attention: str) -> None:
        self.model, self.flash, self.may_fuse = model, flash, may_fuse
        self._attention = {True: own_attention, False: model.config.get_text_config()._attn_implementation}
        self._undo = contextlib.ExitStack()
        self._undo.callback(fuse_layers(model) if may_fuse else lambda: None)

    def take(self, route: Route, device: torch.device) -> None:
        self._undo.close()
        self.model.chosen_route = route
        self.use_own_attention(route.is_plain)
        if route.hub_kernels:
            self._undo.callback(self.model.reset_kernels)
            _use_hub_kernels(self.model, device)
        if route.fused_layers:
            self._undo.callback(fuse_layers(self.model))

    def use_own_attention(self, own: bool) -> None:
        """Some models go by the implementation's name, so the plain path has the one that they were loaded with."""
        if self.model.config.get_text_config()._attn_implementation != self._attention[own]:
            set_attention(self.model, self._attention[own])

    def has_hub_kernels(self, device: torch.device) -> bool:
        self._undo.close()
        if found := try_hub_kernels(self.model, device):
            self.model.reset_kernels()
        return found


def try_hub_kernels(model: PreTrainedModel, device: torch.device) -> bool:
    """Gives the model those that transformers has at hand for this GPU, and says whether there were any.

    Without a network it has only those in the cache. `from_pretrained` would then fail, so it is not left to choose.
    """
    if attention_kernels.gpu_capability(device) is None:
        return False
    with contextlib.suppress(Exception):  # The Hub and the kernels' own code may raise anything.
        from kernels import get_kernelized_layers

        _use_hub_kernels(model, device)
        found = get_kernelized_layers(model)
        if found.layers or found.funcs:
            return True
    with contextlib.suppress(Exception):  # With USE_HUB_KERNELS=0, even taking them out again is refused.
        model.reset_kernels()
    return False


def _use_hub_kernels(model: PreTrainedModel, device: torch.device) -> None:
    """Those that stock TRL gets: rotary embeddings, activations and norms."""
    from kernels import Mode

    model.set_use_kernels(True, mode=Mode.TRAINING, device_map={"": str(device)})
    # transformers would otherwise choose anew at every switch between train() and eval(), over our layers.
    model._use_kernels = False

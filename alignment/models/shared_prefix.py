"""Wraps a model's backbone so that it computes no padding and each shared prefix once.

Callers see the same inputs and outputs. Sampling, and any call that this cannot serve exactly, takes the model's
own forward pass. Whether an architecture computes the same either way is for `self_check` to show.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING, PreTrainedModel

from alignment.models import attention_interface
from alignment.models.attention import SegmentAttention
from alignment.models.attention_interface import Unserved, is_given
from alignment.models.layout import Layout, build_layout
from alignment.models.route import route_of

# Any other argument sends a call to the model's own forward pass. Those of packed rows repeat what the positions say.
_SERVED = {
    "attention_mask", "position_ids", "output_router_logits", "return_dict", "logits_to_keep", "num_items_in_batch",
    "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx",
}  # fmt: skip


def looks_ahead(config: Any) -> bool:
    text = config.get_text_config()
    is_encoder = type(text) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(text, "is_decoder", False)
    # Gemma 4 also has the value "vision", which leaves text causal.
    both_ways = getattr(text, "use_bidirectional_attention", None) in (True, "all")
    return is_encoder or both_ways or config.is_encoder_decoder or not getattr(text, "is_causal", True)


def obstacle(config: Any) -> str | None:
    """Why this architecture cannot take the fast path, as far as its config and class tell. None: it may try."""
    text = config.get_text_config()
    if looks_ahead(config):
        return "this model's tokens attend to later ones"
    kinds = [type(each) for each in (text, config) if type(each) in MODEL_FOR_CAUSAL_LM_MAPPING]
    if kinds and not MODEL_FOR_CAUSAL_LM_MAPPING[kinds[0]]._can_set_attn_implementation():
        return f"{text.model_type} does not use transformers' attention interface"
    if "perceiver_config" in config.sub_configs and text is config:
        return "this model's tokens attend to images through cross-attention"
    if not kinds and text is config and config.model_type in CONFIG_MAPPING:
        return f"{config.model_type} is not a causal language model"
    return None


def backbone_of(model: PreTrainedModel) -> PreTrainedModel:
    """All but the head. `base_model` is the model itself where its prefix names nothing."""
    inner = (child for child in model.children() if isinstance(child, PreTrainedModel))
    return next(inner, model) if model.base_model is model else model.base_model


def set_attention(model: PreTrainedModel, name: str) -> None:
    """Of the language model. Towers keep theirs."""
    config, text = model.config, model.config.get_text_config()
    parts = {"": config} | {key: getattr(config, key) for key in config.sub_configs}
    # A multimodal backbone may make the language model's masks by its own config.
    shared = config._attn_implementation == text._attn_implementation
    model.set_attn_implementation({key: name for key, part in parts.items() if part is text or (shared and not key)})


def share_prefixes(model: PreTrainedModel, flash: bool) -> None:
    backbone = backbone_of(model)
    own_forward = backbone.forward
    set_attention(model, attention_interface.register(model.config.get_text_config()._attn_implementation))

    def forward(input_ids: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
        route = route_of(model)
        # This comes before any copy to the host, which would make a GPU wait at every sampled token.
        if input_ids is None or args or not _is_scoring_call(kwargs) or (route and route.is_plain):
            return own_forward(input_ids, *args, **kwargs)
        layout = _layout(input_ids, kwargs.get("attention_mask"), kwargs.get("position_ids"))
        if layout is None:
            return own_forward(input_ids, **kwargs)
        device = input_ids.device
        attention = SegmentAttention(layout, device, flash, route.attention if route else None)
        tokens = torch.as_tensor(layout.tokens, device=device)[None]
        # Given a mask, transformers does not look for packed rows, and its mask functions stay functions of positions.
        attended = torch.ones_like(tokens, dtype=torch.bool)
        attended.segment_attention = attention  # type: ignore[attr-defined]  # Mamba hands its layers nothing else.
        with attention_interface.answered_by(attention):
            output = own_forward(
                input_ids=tokens,
                position_ids=torch.as_tensor(layout.positions, device=device)[None],
                attention_mask=attended,
                use_cache=False,
                segment_attention=attention,
                **{name: kwargs[name] for name in ("output_router_logits",) if name in kwargs},
            )
        slots = torch.as_tensor(layout.gather.ravel(), device=device)

        def by_slot(values: Tensor) -> Tensor:
            if values.shape[:-1].numel() != len(layout.tokens):
                raise Unserved("its outputs are not one for each token")
            return values.flatten(0, -2).index_select(0, slots.to(values.device))

        output["last_hidden_state"] = by_slot(output.last_hidden_state).unflatten(0, input_ids.shape)
        if output.get("router_logits"):
            # A router's loss then counts a shared token once for each row, and the caller's mask leaves out padding.
            output["router_logits"] = tuple(map(by_slot, output.router_logits))
        return output

    backbone.forward = forward


def _is_scoring_call(kwargs: dict[str, Any]) -> bool:
    mask, positions = kwargs.get("attention_mask"), kwargs.get("position_ids")
    return (
        kwargs.get("use_cache") is False
        and not attention_interface.is_sampling()
        and kwargs.get("return_dict") is not False
        and all(each is None or (isinstance(each, Tensor) and each.ndim == 2) for each in (mask, positions))
        and not any(is_given(value) for name, value in kwargs.items() if name not in _SERVED)
    )


def _layout(input_ids: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None) -> Layout | None:
    ids = input_ids.cpu().numpy()
    mask = None if attention_mask is None else attention_mask.cpu().numpy()
    if position_ids is not None:
        return build_layout(ids, mask, np.broadcast_to(position_ids.cpu().numpy(), ids.shape))
    # Some models count positions from the edge of a row that is padded on the left, and some from its first token.
    return build_layout(ids, mask) if mask is None or mask[:, 0].all() else None

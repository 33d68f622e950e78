"""What we register with transformers: a mask function and an attention function that serve a Layout, or sampling.

Both are the model's own for any other call. What a model asks of them and we do not serve is an error, never ignored.
"""

import contextlib
import contextvars
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from alignment.models.attention import Heads, SegmentAttention
from alignment.models.attention_kernels import Options
from alignment.models.kept_keys import Pass

# These reach an attention function without changing its result. The window counts as the mask has it.
_WITHOUT_EFFECT = {
    "sliding_window", "position_ids", "use_cache", "return_dict", "output_router_logits", "logits_to_keep",
}  # fmt: skip
# By whether the model's own is eager. transformers would take a name containing "sdpa" or "flash" for one of its own.
_NAMES = {True: "segments_or_eager", False: "segments_or_fused"}


class Unserved(Exception):
    """The model asks for something that our forward pass does not do."""


class ByToken(Unserved):
    """A mask that reads a value of each token, and so cannot be examined beyond its own batch."""


@dataclass
class Requests:
    """What a model asked for during one of its own forward passes."""

    longest: int  # The length up to which its masks are examined.
    heads: list[Heads] = field(default_factory=list)
    windowed: bool = False
    unserved: list[str] = field(default_factory=list)

    @contextlib.contextmanager
    def noting_faults(self) -> Iterator[None]:
        """Raising would leave other ranks waiting inside the forward pass."""
        try:
            yield
        except Unserved as error:
            self.unserved.append(str(error))


_Listener = SegmentAttention | Pass | Requests
_listener: contextvars.ContextVar[_Listener | None] = contextvars.ContextVar("listener", default=None)


@contextlib.contextmanager
def answered_by(listener: _Listener) -> Iterator[None]:
    """Inside, masks are made for this layout or this pass of sampling, or the model's requests are written down."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def is_sampling() -> bool:
    return isinstance(_listener.get(), Pass)


def is_served(config: Any) -> bool:
    """Whether a model of this config attends through us."""
    return config.get_text_config()._attn_implementation in _NAMES.values()


def register(fallback: str) -> str:
    """Returns the name of the implementation. Without a layout it is `fallback`."""

    def make_mask(*, mask_function: Callable[..., Tensor], **kwargs: Any) -> Any:
        listener = _listener.get()
        if isinstance(listener, Pass):
            window = window_of(mask_function, listener.kept.longest)
            return torch.empty(1, 1, 0, window or 0, dtype=torch.bool, device=kwargs["device"])
        if isinstance(listener, SegmentAttention):
            # It holds nothing, and says the window by its shape, which survives any move or cast on the way to a layer.
            # Its second side is 2 where the tokens of an image attend to its later ones.
            both_ways = _looks_ahead(mask_function, listener)
            window = window_of(_causal(mask_function) if both_ways else mask_function, max(listener.key_lengths))
            mask = torch.empty(1, 1 + both_ways, 0, window or 0, dtype=torch.bool, device=kwargs["device"])
            mask.segment_attention = listener  # type: ignore[attr-defined]  # Some layers hand on no keywords.
            return mask
        if listener:
            with listener.noting_faults():
                try:
                    listener.windowed |= bool(window_of(mask_function, listener.longest))
                except ByToken:  # It has an overlay for this batch's images. Every later batch is examined too.
                    window_of(mask_function, kwargs["kv_length"])
                    listener.windowed = True
        return AttentionMaskInterface()[fallback](mask_function=mask_function, **kwargs)

    def attend(
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        segment_attention: SegmentAttention | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        is_ours = attention_mask is not None and attention_mask.shape[:-1] in ((1, 1, 0), (1, 2, 0))
        if isinstance(listener := _listener.get(), Pass):
            if attention_mask is None or not is_ours:
                raise Unserved(f"{type(module).__name__} makes a mask of its own")
            options = replace(_heads(query, key, value, **kwargs).options, window=attention_mask.shape[-1] or None)
            q, k, v = (part.transpose(1, 2).flatten(0, 1) for part in (query, key, value))
            return listener(q, k, v, options, kwargs.get("s_aux")).unflatten(0, (len(query), -1)), None
        if segment_attention is None and not is_ours:
            if isinstance(listener, Requests):
                with listener.noting_faults():
                    listener.heads.append(_heads(query, key, value, **kwargs))
            return _own_attention(module, fallback)(module, query, key, value, attention_mask, **kwargs)
        segment_attention = segment_attention or getattr(attention_mask, "segment_attention", None)
        if segment_attention is None:
            raise Unserved(f"{type(module).__name__} is not handed the keywords of the model's call")
        if attention_mask is None or not is_ours:
            raise Unserved(f"{type(module).__name__} makes a mask of its own")
        options = _heads(query, key, value, **kwargs).options
        query, key, value = (part.squeeze(0).transpose(0, 1) for part in (query, key, value))
        window, sinks = attention_mask.shape[-1], kwargs.get("s_aux")
        output = segment_attention(query, key, value, options.scale, options.dropout, window, options.softcap, sinks)
        if attention_mask.shape[1] == 2:
            output = segment_attention.across_images(output, query, key, value, replace(options, window=window), sinks)
        return output[None], None

    name = _NAMES[fallback == "eager"]
    AttentionInterface.register(name, attend)
    AttentionMaskInterface.register(name, make_mask)
    return name


def _looks_ahead(mask_function: Callable[..., Tensor], attention: SegmentAttention) -> bool:
    if not attention.images:
        return False
    zero, first, second = torch.tensor([0, *attention.images[0][0][:2]], device="cpu")
    return bool(mask_function(zero, zero, first, second))


def _causal(mask_function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda row, head, query, key: mask_function(row, head, query, key).cpu() & (key <= query)


def window_of(mask_function: Callable[..., Tensor], length: int) -> int | None:
    """How many keys a query sees in a document of this length, or None for all that are not later.

    It looks at the last query's whole row and at both edges of every other, since the whole mask may be gigabytes.
    """
    places = torch.arange(length, device="cpu")

    def sees(queries: Tensor, keys: Tensor) -> Tensor:
        try:
            return mask_function(places[0], places[0], queries, keys).expand(keys.shape)
        except (RuntimeError, IndexError):
            raise ByToken("its attention mask depends on more than the tokens' positions") from None

    window = int(sees(places[-1], places).sum())
    if not window:  # A query would not even see itself. A model makes this for a kind of layer that it has none of.
        return None
    inside = (sees(places[-1], places[-window:]), sees(places, places), sees(places, (places - window + 1).clamp(0)))
    outside = (sees(places[:-1], places[1:]), sees(places[window:], places[: length - window]))
    if not all(each.all() for each in inside) or any(each.any() for each in outside):
        raise Unserved(f"its attention mask is neither causal nor a sliding window in a row of {length:,} tokens")
    return window if window < length else None


def unserved(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> str | None:
    """Why the fast path could not answer this call of an attention function. The tensors need no contents."""
    try:
        _heads(query, key, value, **options)
    except Unserved as error:
        return str(error)
    return None


def _heads(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> Heads:
    """[batch, heads, tokens, width] each."""
    if unknown := [name for name, given in others.items() if name not in _WITHOUT_EFFECT and is_given(given)]:
        raise Unserved(f"its attention takes '{unknown[0]}'")
    if is_causal is False or key.shape[2] != query.shape[2]:
        raise Unserved("its attention has other keys than the tokens so far")
    width = query.shape[-1]
    options = Options(width**-0.5 if scaling is None else scaling, dropout, softcap=softcap)
    return Heads(query.shape[1] // key.shape[1], width, options, value.shape[-1], sinks=s_aux is not None)


def is_given(argument: Any) -> bool:
    return argument is not None and not (isinstance(argument, int) and not argument)


def _own_attention(module: nn.Module, name: str) -> Callable[..., tuple[Tensor, Tensor | None]]:
    if name == "eager":
        return sys.modules[type(module).forward.__module__].eager_attention_forward
    return AttentionInterface()[name]

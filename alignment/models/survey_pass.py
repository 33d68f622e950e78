"""One forward and backward pass on fake weights, which counts the tensors that each kind of layer holds."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface, PreTrainedModel

from alignment.errors import UserError
from alignment.models.attention_interface import unserved
from alignment.models.experts import use_own_forward
from alignment.models.fused import fuse_layers
from alignment.models.layers import decoder_layers
from alignment.models.parts import crossing_layers
from alignment.models.tracing import RealIndices, give_fake_weights
from alignment.recipe.anatomy import Attention, Input, Layer, Norm, Size

_TOKENS = 512  # Whole chunks for every scan, and more than any of their chunks or heads is wide.
# A layer with more operations than this takes a step for each token, and is traced on one chunk of them.
_MOST_OPERATIONS, _FEW_TOKENS = 3500, 64
_SKIPPED = Layer((), (), (), (), *[Size()] * 5)  # One that text does not pass through.
_CROSSING = -1  # The kind of a cross-attention layer.
DTYPE = torch.bfloat16
_PRODUCTS = tuple(getattr(torch.ops.aten, name) for name in ("mm", "addmm", "bmm", "baddbmm", "_grouped_mm"))


class Traced(NamedTuple):
    before: Size  # What the first layer finds.
    kinds: list[Layer]
    used_first: set[str]  # The names of the weights that come into play before the layers.
    unserved: str | None  # What a layer asks of attention that the fast path does not do.
    crossing: Layer | None = None  # The figures of a cross-attention layer.
    crossed: tuple[int, ...] = ()  # The decoder layer that each of those comes before.


class _TooLong(Exception):
    pass


@dataclass(eq=False)
class _Storage:
    bytes: int
    half: bool
    pairs: bool  # Whether it has an element for each pair of tokens.
    weights: frozenset[nn.Parameter]  # Those that it comes of, if it comes of nothing else. It is then not counted.
    source: str = ""
    kept_by: Any = None


@dataclass
class Ledger(RealIndices):
    """Follows every tensor from the operation that makes it until it is freed."""

    tokens: int
    storages: dict[int, _Storage] = field(default_factory=dict)
    live: list[float] = field(default_factory=lambda: [0.0] * 4)  # Elements and fixed bytes: by token, then by pair.
    peaks: list[Size] = field(default_factory=lambda: [Size(), Size()])
    products: dict[_Storage, dict[nn.Parameter, float]] = field(default_factory=dict)  # Rows by input and weight.
    used: set[nn.Parameter] = field(default_factory=set)
    attention: list[Attention] = field(default_factory=list)
    own_attention: bool = False
    unserved: str | None = None
    operations: int = 0

    def __post_init__(self) -> None:
        super().__init__()

    def of(self, tensor: Tensor, weights: frozenset[nn.Parameter] = frozenset()) -> _Storage:
        raw = tensor.untyped_storage()
        if id(raw) not in self.storages:
            square = tensor.shape[-2:] == (self.tokens,) * 2 and (tensor.ndim > 3 or tensor.numel() > self.tokens**2)
            storage = _Storage(raw.nbytes(), tensor.dtype == DTYPE, square and self.own_attention, weights)
            self.storages[id(raw)] = storage
            self._count(storage, 1)
            weakref.finalize(raw, lambda key: self._count(self.storages.pop(key), -1), id(raw))
        return self.storages[id(raw)]

    def _count(self, storage: _Storage, sign: int) -> None:
        if not storage.weights:
            size = storage.bytes / (1 + storage.half) / self.tokens ** (1 + storage.pairs)
            self.live[2 * storage.pairs + (not storage.half)] += sign * size
            self.peaks = [max(each, key=lambda size: size.at(2)) for each in zip(self.peaks, self.now, strict=True)]

    @property
    def now(self) -> list[Size]:
        return [Size(*self.live[:2]), Size(*self.live[2:])]

    def total(self, storages: list[_Storage], pairs: bool = False) -> Size:
        own = [each for each in storages if each.pairs == pairs and not each.weights]
        half, other = (sum(each.bytes for each in own if each.half == wanted) for wanted in (True, False))
        return _rounded(half / 2 / self.tokens ** (1 + pairs), other / self.tokens ** (1 + pairs))

    @contextlib.contextmanager
    def rise(self) -> Iterator[list[Size]]:
        """Yields a list that receives how far the memory rose inside: by token, and by pair."""
        start = self.peaks = self.now
        yield (found := list[Size]())
        found += [_rounded(top[0] - low[0], top[1] - low[1]) for top, low in zip(self.peaks, start, strict=True)]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if func.namespace == "prim":  # Such as a question for the device.
            return result
        self.operations += 1
        if self.operations > _MOST_OPERATIONS and self.tokens > _FEW_TOKENS:
            raise _TooLong
        given = [each for each in tree_leaves(args) if isinstance(each, Tensor)]
        storages = [self.of(each) for each in given]
        weights = frozenset().union(*(each.weights for each in storages))
        self.used |= weights
        if func.overloadpacket in _PRODUCTS:
            factors = [each for each in given if each.is_floating_point()][-2:]
            for rows, matrix in (factors, factors[::-1]):
                for weight in () if self.of(rows).weights else self.of(matrix).weights:
                    users = self.products.setdefault(self.of(rows), {})
                    users[weight] = users.get(weight, 0) + rows.numel() / rows.shape[-1] / self.tokens
        for each in tree_leaves(result):
            if isinstance(each, Tensor):
                self.of(each, weights if all(storage.weights for storage in storages) else frozenset())
        return result


def _rounded(elements: float, fixed: float) -> Size:
    return Size(round(elements), round(fixed))


class _Attend(torch.autograd.Function):
    """Keeps what a fused kernel does, but for its one number a head."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output = query.new_empty(len(query), query.shape[2], query.shape[1], value.shape[3])
        ctx.save_for_backward(query, key, value, output)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, ...]:
        return tuple(each.new_empty(each.shape) for each in ctx.saved_tensors[:3])


def trace_layers(build: Callable[[], PreTrainedModel], order: tuple[int, ...]) -> Traced:
    """`build` gives the model on the meta device, and `order` each layer's kind."""

    def attempt(watch_attention: bool) -> Traced:
        try:
            return _trace(build(), order, _TOKENS, watch_attention)
        except _TooLong:
            return _trace(build(), order, _FEW_TOKENS, watch_attention)

    try:
        return attempt(watch_attention=True)
    except (AttributeError, TypeError):  # It went on to work with a mask that was never made.
        return attempt(watch_attention=False)._replace(unserved="its layers make masks of their own")


def _trace(model: PreTrainedModel, order: tuple[int, ...], tokens: int, watch_attention: bool) -> Traced:
    give_fake_weights(model.requires_grad_(False).train(), DTYPE)
    use_own_forward(model)
    needs_gradient = torch.zeros((), requires_grad=True)
    for table in model.modules():
        if isinstance(table, nn.Embedding):
            table.register_forward_hook(lambda _, __, output: output + needs_gradient)
    fusable = fusable_modules(model)
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", 0) or 0
    ledger = Ledger(min(tokens, limit // 2) if limit > 1 else tokens)  # Positions may start above zero.
    for weight in model.parameters():
        ledger.of(weight, frozenset([weight]))
    if watch_attention:
        _watch_attention(model, ledger)
    ledger.own_attention = model.config.get_text_config()._attn_implementation != "surveyed"
    found: dict[int, tuple[Layer, Any]] = {}
    first: list[Any] = []
    calls: list[int] = []

    def standing_in(layer: nn.Module, kind: int) -> Callable[..., Any]:
        forward = layer.forward

        def call(*args: Any, **kwargs: Any) -> Any:
            if not found:
                elements, fixed = ledger.now[0]
                first.extend([_rounded(elements - first_input(args, kwargs).shape[-1], fixed), set(ledger.used)])
            if kind not in found:
                found[kind] = trace_layer(layer, forward, args, kwargs, ledger, fusable)
            calls.append(kind)
            return found[kind][1]

        return call

    for layer, kind in zip(decoder_layers(model).values(), order, strict=True):
        layer.forward = standing_in(layer, kind)
    for layer in crossing_layers(model).values():
        layer.forward = standing_in(layer, _CROSSING)
    ids = torch.ones(1, ledger.tokens, dtype=torch.long)
    with ledger, torch.enable_grad(), torch.autocast("cpu", DTYPE, cache_enabled=False):
        model(input_ids=ids, use_cache=False)
    names = {name for name, weight in model.named_parameters() if weight in first[1]}
    kinds = [found.get(kind, [_SKIPPED])[0] for kind in sorted(set(order))]
    places = (place for place, kind in enumerate(calls) if kind == _CROSSING)
    crossed = tuple(place - earlier for earlier, place in enumerate(places))
    return Traced(first[0], kinds, names, ledger.unserved, found[_CROSSING][0] if crossed else None, crossed)


def fusable_modules(model: nn.Module) -> set[nn.Module]:
    own = {part: vars(part).get("forward") for part in model.modules()}
    undo = fuse_layers(model)
    found = {part for part in own if vars(part).get("forward") is not own[part]}
    undo()
    return found


def not_causal(config: Any) -> UserError:
    return UserError(
        f"The tokens of this {config.model_type} model attend to later ones, so it is no decoder-only language model. "
        "Point model.path at a causal language model."
    )


def _watch_attention(model: PreTrainedModel, ledger: Ledger) -> None:
    def attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any) -> Any:
        causal = options.get("is_causal")
        is_causal = getattr(module, "is_causal", True) if causal is None else causal
        if query.shape[2] != ledger.tokens or not (is_causal or key.shape[2] == ledger.tokens):
            ledger.unserved = "it also attends over something other than tokens"
            return _Attend.apply(query, key, value), None
        if not is_causal:
            raise not_causal(model.config)
        if query.shape[1] % key.shape[1]:
            raise ValueError(f"{query.shape[1]} attention heads cannot share {key.shape[1]} key and value heads evenly")
        options.pop("attention_mask", None)
        ledger.unserved = ledger.unserved or unserved(query, key, value, **options)
        written_out = any(options.get(name) is not None for name in ("softcap", "s_aux"))
        ledger.attention.append(Attention(query.shape[1], key.shape[1], query.shape[3], value.shape[3], written_out))
        ledger.of(output := _Attend.apply(query, key, value)).source = "attention"
        return output, None

    AttentionInterface.register("surveyed", attend)
    with contextlib.suppress(ValueError):
        model.set_attn_implementation("surveyed")


def first_input(args: Any, kwargs: dict[str, Any]) -> Tensor:
    return args[0] if args else kwargs[_first_name(kwargs)]


def _first_name(kwargs: dict[str, Any]) -> str:
    return "hidden_states" if "hidden_states" in kwargs else next(iter(kwargs))


def trace_layer(
    layer: nn.Module,
    forward: Callable[..., Any],
    args: Any,
    kwargs: dict[str, Any],
    ledger: Ledger,
    fusable: set[nn.Module],
) -> tuple[Layer, Any]:
    """The layer's figures, and an output for it and for the later layers of its kind."""
    hidden = first_input(args, kwargs).detach().clone().requires_grad_()
    own_args, own_kwargs = ((hidden, *args[1:]), kwargs) if args else (args, kwargs | {_first_name(kwargs): hidden})
    kept: list[_Storage] = []
    within: list[Any] = [None]  # The norm at work, with its input.
    norms: list[Any] = []

    def keep(tensor: Tensor) -> Tensor:
        if (storage := ledger.of(tensor)) not in kept:
            kept.append(storage)
            storage.kept_by = within[-1]
        return tensor.detach()

    def enter(norm: nn.Module, inputs: Any) -> None:
        within.append((norm, ledger.of(inputs[0]), inputs[0].numel()) if len(inputs) == 1 else None)

    def leave(norm: nn.Module, inputs: Any, output: Any) -> None:
        norms.extend(filter(None, [within.pop()]))
        if isinstance(output, Tensor):
            ledger.of(output).source = "norm"

    ledger.products, ledger.attention, ledger.operations = {}, [], 0
    with contextlib.ExitStack() as stack:
        for part in layer.modules():
            if "Norm" in type(part).__name__ and not any(part.children()):
                stack.enter_context(part.register_forward_pre_hook(enter))
                stack.enter_context(part.register_forward_hook(leave))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor))
        output = tree_leaves(forward(*own_args, **own_kwargs))[0]
    inputs, attention = _inputs(layer, ledger, kept), tuple(ledger.attention)
    with ledger.rise() as scratch:
        torch.autograd.grad(output, hidden, torch.empty_like(output))
    with ledger.rise() as passing, torch.no_grad():
        result = forward(*args, **kwargs)
    others = [each for each in kept if each.kept_by is None]
    figures = Layer(
        weights=(),
        attention=attention,
        norms=tuple(_norm(call, ledger, kept, fusable) for call in norms),
        inputs=inputs,
        kept=ledger.total(others),
        scratch=scratch[0],
        passing=passing[0],
        scores_kept=ledger.total(others, pairs=True),
        scores_scratch=max(scratch[1], passing[1], key=lambda size: size.at(2)),
    )
    return figures, result


def _norm(call: tuple[nn.Module, _Storage, int], ledger: Ledger, kept: list[_Storage], fusable: set[nn.Module]) -> Norm:
    norm, given, elements = call
    own = [each for each in kept if each.kept_by is call]
    return Norm(elements // ledger.tokens, given in own, norm in fusable, ledger.total(own).at(2))


def _inputs(layer: nn.Module, ledger: Ledger, kept: list[_Storage]) -> tuple[Input, ...]:
    """Those of one size and use are summed: an architecture may gather a tensor for each expert in turn."""
    names = {weight: name for name, weight in layer.named_parameters() if weight.ndim > 1}
    found: dict[tuple[tuple[str, ...], str], tuple[float, float]] = {}
    for storage, users in ledger.products.items():
        if own := tuple(sorted(names[weight] for weight in users if weight in names)):
            source = "attention" if storage.source == "attention" else "kept" if storage in kept else storage.source
            width, rows = found.get((own, source), (0, 0))
            elements = storage.bytes / (2 if storage.half else 4) / ledger.tokens
            found[own, source] = (width + elements, rows + max(users.values()))
    return tuple(Input(own, round(width), round(rows, 3), source) for (own, source), (width, rows) in found.items())

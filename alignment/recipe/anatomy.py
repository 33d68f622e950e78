"""What a model is made of, as `models.survey` found it by building it. Reading a stored result needs no torch."""

import contextlib
import functools
import hashlib
import json
import math
import pkgutil
import re
from collections.abc import Callable
from dataclasses import astuple, dataclass, fields, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from alignment.files import write_atomically
from alignment.paths import cache_dir, shipped

# Keys of a config.json that differ between two checkpoints of one architecture.
_INCIDENTAL = (
    "transformers_version", "dtype", "torch_dtype", "use_cache", "quantization_config", "id2label", "label2id",
    "bos_token_id", "eos_token_id", "pad_token_id", "architectures",
)  # fmt: skip
_Found = TypeVar("_Found")


@dataclass(frozen=True)
class Weight:
    name: str
    sizes: tuple[int, ...]  # A matrix has its outputs before its inputs, and a stack has its experts before those.
    layer: int | None = None
    # Outside the layers: embedding, head, input (whatever else comes before them), output, idle (a tower) or crossing.
    # In a `Block`, its part.
    role: str = ""
    bits: tuple[int, ...] = ()  # The quantizations that take it.
    lora: str = ""  # Whether it is adapted by `default`, only if `named`, or never.
    tied: bool = False  # Whether it is an earlier weight under another name.

    @property
    def size(self) -> int:
        return math.prod(self.sizes)

    @property
    def module(self) -> str:
        """A linear layer's name. A stack of experts goes by its own."""
        return self.name.removesuffix(".weight")

    @property
    def is_stack(self) -> bool:
        """Whether it is the matrices of many experts, which `models.experts` multiplies by."""
        return len(self.sizes) > 2 and bool(self.lora)

    @property
    def outputs(self) -> int:
        return math.prod(self.sizes[:-1])

    @property
    def sides(self) -> int:
        """An adapter's parameters for each unit of its rank."""
        return math.prod(self.sizes[:-2]) * sum(self.sizes[-2:])


class Size(NamedTuple):
    """Memory for each token, or for each pair of tokens."""

    elements: float = 0  # In the dtype of the arithmetic.
    fixed: float = 0  # Bytes that are the same in any precision.

    def at(self, width: int) -> float:
        # A rise in memory may be of wide tensors in place of narrow ones, and is then no less when all are wide.
        return max(self.elements * width, self.elements * 2) + self.fixed


class Norm(NamedTuple):
    width: float  # Elements that it normalizes for each token.
    keeps_input: bool  # Whether it is one kernel, which keeps its input and nothing else.
    fusable: bool  # Whether the fast path makes it so.
    fixed: float  # Otherwise, the bytes that it keeps while its weight is frozen.


class Input(NamedTuple):
    """One tensor that weights multiply. It is kept only if one of them, or its adapter, trains."""

    weights: tuple[str, ...]
    width: float  # Elements for each token.
    rows: float  # For each token: more than one where several experts take it.
    source: str  # norm, attention, kept (by something else already), or nothing.


class Attention(NamedTuple):
    heads: int
    kv_heads: int
    width: int
    value_width: int
    written_out: bool  # Whether it has a soft cap or sinks, which transformers' SDPA lacks.


@dataclass(frozen=True, eq=False)
class Layer:
    """One kind of decoder layer. Its activations are those of a pass in which no weight trains."""

    weights: tuple[Weight, ...]  # Named from the layer down.
    attention: tuple[Attention, ...]
    norms: tuple[Norm, ...]
    inputs: tuple[Input, ...]
    kept: Size  # For the backward pass, the norms' aside.
    scratch: Size  # The most that the backward pass holds beyond what is kept.
    passing: Size  # The most that it holds when no backward pass will follow.
    scores_kept: Size  # For each pair of tokens, where the architecture writes attention out itself.
    scores_scratch: Size


@dataclass(frozen=True, eq=False)
class Block:
    """Modules of one kind in a vision tower or a connector."""

    part: str
    names: tuple[str, ...]
    recomputed: bool  # Whether gradient checkpointing takes them.
    width: float  # Elements of their input, for each token.
    layer: Layer  # Its weights have the whole names of the first module's.
    precedes: tuple[int, ...] = ()  # Where text passes through them, the decoder layer that each comes before.

    @functools.cached_property
    def weights(self) -> tuple[Weight, ...]:
        return tuple(
            replace(each, name=name + each.name.removeprefix(self.names[0]), layer=layer)
            for name, layer in zip(self.names, self.precedes or [None] * len(self.names), strict=True)
            for each in self.layer.weights
        )

    @functools.cached_property
    def active_parameters(self) -> float:
        """Multiplications by a weight, for each token."""
        sizes = {each.name: each.size for each in self.layer.weights}
        return len(self.names) * sum(given.rows * sizes[name] for given in self.layer.inputs for name in given.weights)


@dataclass(frozen=True, eq=False)
class Anatomy:
    dimensions: dict[str, Any]  # The fields of a Shape.
    prefix: str  # Of the layers' names.
    order: tuple[int, ...]  # Each layer's place in `kinds`.
    kinds: tuple[Layer, ...]
    outer: tuple[Weight, ...]
    before: Size  # What the first layer finds besides its input, such as embeddings for each layer.
    obstacle: str | None  # Why it cannot take the fast forward pass.
    router_loss: float | None  # The weight of its load-balancing loss, by its config. None if it has no such loss.
    fixed_rope: int | None  # Beyond this length its rotary frequencies follow the longest row of a micro-batch.
    crossing: Block | None = None  # Layers in which text attends to images. `outer` has their weights as a sum.

    @functools.cached_property
    def layers(self) -> tuple[Layer, ...]:
        return tuple(self.kinds[kind] for kind in self.order)

    @functools.cached_property
    def inner(self) -> tuple[Weight, ...]:
        """Every layer's weights, by their whole names."""
        return tuple(
            replace(each, name=f"{self.prefix}.{number}.{each.name}", layer=number)
            for number, layer in enumerate(self.layers)
            for each in layer.weights
        )

    @functools.cached_property
    def scorer_outer(self) -> tuple[Weight, ...]:
        """With a reward model's head in place of the vocabulary's."""
        width = self.dimensions["embedding_dim"] or self.dimensions["hidden_size"]
        return (
            *(each for each in self.outer if each.role != "head"),
            Weight("score.weight", (1, width), role="output"),
        )

    @functools.cached_property
    def active_parameters(self) -> float:
        """Of the layers' matrices, those that one token meets: of a mixture, only its own experts."""
        matrices = [{each.name: math.prod(each.sizes[-2:]) for each in kind.weights} for kind in self.kinds]
        counts = [
            sum(given.rows * sizes[name] for given in kind.inputs for name in given.weights)
            for kind, sizes in zip(self.kinds, matrices, strict=True)
        ]
        return sum(counts[kind] for kind in self.order) + (self.crossing.active_parameters if self.crossing else 0)

    @functools.cached_property
    def has_experts(self) -> bool:
        """Whether it multiplies by a stack of matrices."""
        multiplied = {name for kind in self.kinds for given in kind.inputs for name in given.weights}
        return any(len(each.sizes) > 2 and each.name in multiplied for kind in self.kinds for each in kind.weights)

    def to_json(self) -> str:
        return as_json(self)

    @classmethod
    def from_json(cls, text: str) -> "Anatomy":
        values = read_fields(json.loads(text), outer=Weight)
        values["kinds"] = tuple(map(_read_layer, values["kinds"]))
        values["crossing"] = values.get("crossing") and read_block(values["crossing"])
        return cls(**values)


def as_json(record: Any) -> str:
    """Of one of these dataclasses, with a weight or a figure to a line."""

    def lines(record: Any, indent: str) -> str:
        def text(value: Any) -> str:
            if isinstance(value, Layer | Block):
                return lines(value, indent + "  ")
            if type(value) is tuple and value and not isinstance(value[0], int | str):
                return "[" + ",".join(f"\n{indent}  {text(each)}" for each in value) + "]"
            return json.dumps(astuple(value) if isinstance(value, Weight) else value)

        given = (each.name for each in fields(record) if getattr(record, each.name) != each.default)
        return "{" + ",".join(f'\n{indent} "{name}": {text(getattr(record, name))}' for name in given) + "}"

    return lines(record, "") + "\n"


def read_fields(values: dict[str, Any], **lists: Any) -> dict[str, Any]:
    """`lists`: the class of each field's entries."""

    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    sizes = ("before", "kept", "scratch", "passing", "scores_kept", "scores_scratch")
    values = {name: Size(*value) if name in sizes else frozen(value) for name, value in values.items()}
    return values | {name: tuple(kind(*each) for each in values[name]) for name, kind in lists.items()}


def _read_layer(values: dict[str, Any]) -> Layer:
    return Layer(**read_fields(values, weights=Weight, attention=Attention, norms=Norm, inputs=Input))


def read_block(values: dict[str, Any]) -> Block:
    return Block(**read_fields(values | {"layer": _read_layer(values["layer"])}))


def file_name(config: dict[str, Any]) -> str:
    """The same for every checkpoint of one architecture."""

    def essence(values: dict[str, Any]) -> dict[str, Any]:
        return {
            name: essence(value) if isinstance(value, dict) else value
            for name, value in values.items()
            if not (name in _INCIDENTAL or name.startswith("_"))
        }

    values = essence(json.loads(json.dumps(config)))
    if "text_config" in values:  # A checkpoint may hold the language model alone.
        values["architectures"] = ["ForCausalLM" in name for name in config.get("architectures") or []][:1]
    digest = hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
    family = re.sub(r"\W", "_", str(config.get("model_type")))[:40]
    return f"{family}-{digest[:12]}.json"


_known: dict[str, Any] = {}


def surveyed(config: dict[str, Any]) -> Anatomy:
    """Of the model whose config.json has these values. It is built only if it is neither shipped nor in the cache."""

    def build() -> str:
        return pkgutil.resolve_name("alignment.models.survey:survey")(config).to_json()

    return remembered("anatomy", file_name(config), Anatomy.from_json, build)


def remembered(folder: str, name: str, read: Callable[[str], _Found], build: Callable[[], str]) -> _Found:
    """What `build` writes, from the file of this name that is shipped or cached in `folder`, if there is one."""
    if name not in _known:
        _known[name] = _stored(shipped("recipes") / folder / name, read) or _cached(folder, name, read, build)
    return _known[name]


def _stored(file: Path, read: Callable[[str], _Found]) -> _Found | None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return read(file.read_text())
    return None


def _cached(folder: str, name: str, read: Callable[[str], _Found], build: Callable[[], str]) -> _Found:
    file = cache_dir(folder) / _loader_version() / name
    if found := _stored(file, read):
        return found
    text = build()
    with contextlib.suppress(OSError):  # Without a cache the next plan only takes as long as this one.
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, text)
    return read(text)


@functools.cache
def _loader_version() -> str:
    """A result holds for as long as the code that builds and loads models is the same."""
    sources = [Path(__file__), *sorted((Path(__file__).parents[1] / "models").glob("*.py"))]
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in sources)).hexdigest()
    return f"transformers-{version('transformers')}-{digest[:12]}"

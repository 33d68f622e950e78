"""Everything about one training step that decides its memory. Sizes are bytes per element."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from alignment.planning.weights import LANGUAGE_ALONE, Adapted, Parts, adapted_weights, seeing_by_layer
from alignment.recipe.anatomy import Anatomy, Block, Layer, Weight
from alignment.recipe.image_schema import CONNECTOR, LANGUAGE, TOWER
from alignment.recipe.processors import Look
from alignment.recipe.shape import Shape, anatomy_of
from alignment.recipe.sight import Sight

# Four bits, plus an fp32 scale for each block of 64. Double quantization keeps the scales in 8 bits, in blocks of 256.
QUANTIZED_BYTES = {"4bit": 0.5 + 4 / 64, "4bit_double": 0.5 + 1 / 64 + 4 / (64 * 256), "int8": 1.0}
_BITS: dict[str | None, int] = {"4bit": 4, "4bit_double": 4, "int8": 8}
STACK_SPAN = {"cpu": 1 << 20, "cuda": 1 << 26}  # Elements of a stack of experts that `models.grouped` reads at a time.


@dataclass(frozen=True)
class Linear:
    name: str
    inputs: int
    outputs: int

    @property
    def size(self) -> int:
        return self.inputs * self.outputs


def layer_linears(shape: Shape) -> list[Linear]:
    """The linear layers of the largest decoder layer. A stack of experts counts as one."""
    return _linears(_largest(anatomy_of(shape)).weights)


def short_name(weight: Weight) -> str:
    return weight.module.rpartition(".")[2]


def _linears(weights: Iterable[Weight]) -> list[Linear]:
    return [Linear(short_name(each), each.sizes[-1], each.outputs) for each in weights if each.lora or each.bits]


def _largest(anatomy: Anatomy) -> Layer:
    return max(anatomy.kinds, key=lambda layer: _count(layer.weights))


def _count(weights: Iterable[Weight]) -> int:
    return sum(each.size for each in weights if not each.tied)


@dataclass(frozen=True)
class Subset:
    """The language model's weights that train, where that is not all of them."""

    parameters: int
    per_layer: tuple[int, ...]
    linears: tuple[str, ...]  # Those that train in any layer.
    embedding: bool
    inputs: bool  # Whether anything before the first layer trains.
    head: bool


@dataclass(frozen=True)
class Projection:
    """GaLore's optimizer, in bytes."""

    state: float
    scratch: float  # The most that the update of one weight needs.
    layerwise: bool


@dataclass(frozen=True)
class Perturbation:
    """MeZO's step, which has no backward pass."""

    lost: float  # The share of the vocabulary tables that is kept aside while they are perturbed.
    layers_per_card: tuple[int, ...]


@dataclass(frozen=True)
class Seen:
    """The images of a micro-batch."""

    sight: Sight
    look: Look  # Of the largest.
    count: float = 1  # Distinct ones, in units of the largest.
    within_budget: bool = True  # Whether that is as many as a token budget can hold. Otherwise rows are counted.


@dataclass(frozen=True)
class Step:
    shape: Shape
    sequences: int  # In one micro-batch on one device.
    length: int
    device: str = "cuda"

    compute: int = 2
    weight: int = 2  # As stored, for the weights that are not quantized.
    quantization: str | None = None  # A key of QUANTIZED_BYTES.
    rank: int = 0  # Of the adapters; 0 tunes every weight.
    targets: tuple[str, ...] | None = None  # As `lora.targets`.
    adapter: int = 4  # Also for the weights of a subset.
    subset: Subset | None = None
    projection: Projection | None = None
    perturbation: Perturbation | None = None
    frozen_adapter: int = 0  # Bytes of an earlier adapter under the new one.
    adapter_dropout: bool = False
    token_rows: bool = False  # The embedding and head rows of new tokens train beside the adapters or the subset.
    autocast: bool = False  # Wider weights and inputs are cast down for each matrix product.

    optimizer_state: float = 8  # Per trained parameter.
    optimizer_scratch: float = 0  # Per trained parameter, during the update only.
    accumulates: bool = True  # Gradients of earlier micro-batches are held during this one.
    checkpointing: bool = False
    fused_layers: bool = False  # The norms and adapters of alignment.models.fused, which keep less.
    head: str = "chunked"  # chunked (ours), tiled (TRL's), full (every logit at once) or score (no vocabulary).
    head_block: int | None = None  # Words in one block of our head's logits. None: the whole vocabulary.
    repeats_keys: bool = False  # Grouped keys and values are copied for each query head.
    joins_rows: bool = False  # Attention runs row by row, and the outputs are copied into one tensor.
    attention_matrix: bool = False  # Scores of length x length are kept, as eager attention does.

    sharding: str = "none"
    world_size: int = 1
    offload: bool = False
    loads_whole: bool = False  # Whether each GPU holds all the weights for a moment, before they are split.
    sums_in_fp32: bool = False  # Whether DeepSpeed adds up the micro-batches of a step in fp32.
    bucket: float = 0  # Elements in DeepSpeed's gradient bucket.

    # What other programs do and this one does not. Only the comparison with published runs sets these.
    reference_copy: bool = False
    fp32_residual: bool = False
    keeps_layer_gradients: bool = False
    embedding_state: float = 0  # Per parameter of an embedding table that trains, where that is more.
    packs_matrices: bool = False  # Whether sharding takes 4-bit matrices with their scales, each as it is loaded.

    dora: bool = False  # The adapters are those of alignment.models.dora. Last, since released fields keep their order.
    left_whole: frozenset[str] = frozenset()  # Weights that the checkpoint or an earlier run keeps unquantized.
    expands: bool = False  # Whether the checkpoint is stored quantized, and is dequantized as it loads.
    value: "Step | None" = None  # That of a separate value model, on the same micro-batch.
    value_shares_base: bool = False
    value_shares_prefixes: bool = False
    parts: Parts = LANGUAGE_ALONE
    seen: Seen | None = None
    block: Block | None = None  # Where this is the step as a module of the tower or the connector sees it.

    @cached_property
    def anatomy(self) -> Anatomy:
        return anatomy_of(self.shape)

    @cached_property
    def width(self) -> float:
        """Of the stream between layers."""
        return self.block.width if self.block else self.shape.hidden_size

    @cached_property
    def residual(self) -> int:
        """The stream between layers has the dtype of the embeddings, unless something widens it."""
        if self.block and not self.block.precedes:
            wide = self.block.part in self.parts
        else:
            wide = bool(self.subset and self.subset.inputs) or bool(self.anatomy.crossing and CONNECTOR in self.parts)
        embedding = self.trained if self.subset and wide else self.weight
        return 4 if self.fp32_residual else self.compute if self.sharding == "fsdp" else embedding

    @cached_property
    def trained(self) -> int:
        """Bytes of a trained parameter, and of its gradient."""
        return self.adapter if self.rank or self.subset else self.weight

    @cached_property
    def trains_head(self) -> bool:
        """Whether a gradient of the vocabulary head's whole size is made, as it is even for a few rows."""
        return self.trains_whole_head or (self.head != "score" and self.token_rows)

    @cached_property
    def trains_whole_head(self) -> bool:
        return self.head != "score" and (self.subset.head if self.subset else not self.rank)

    @cached_property
    def trains_whole_embedding(self) -> bool:
        return self.subset.embedding if self.subset else not self.rank

    @cached_property
    def lowest_layer(self) -> int:
        """Where the backward pass ends. Layers below it keep nothing."""
        if not self.subset or self.subset.inputs or self.token_rows or self.parts.names != (LANGUAGE,):
            return 0
        return next((layer for layer, count in enumerate(self.subset.per_layer) if count), self.depth)

    @cached_property
    def uses_deepspeed(self) -> bool:
        return self.sharding in ("zero2", "zero3")

    @cached_property
    def shards_weights(self) -> bool:
        return self.sharding in ("zero3", "fsdp")

    @cached_property
    def splits_on_load(self) -> bool:
        return self.packs_matrices and self.shards_weights

    @cached_property
    def offloads_state(self) -> bool:
        """Whether gradients and optimizer state are in host RAM. Our FSDP offloads the 4-bit matrices alone."""
        return self.offload and not (self.splits_on_load and self.sharding == "fsdp")

    @cached_property
    def depth(self) -> int:
        return len(self.anatomy.order)

    @cached_property
    def tokens(self) -> int:
        return self.sequences * self.length

    @cached_property
    def outer(self) -> tuple[Weight, ...]:
        """The weights outside the layers, as loaded: a reward model has no vocabulary head."""
        return self.anatomy.scorer_outer if self.head == "score" else self.anatomy.outer

    @cached_property
    def head_parameters(self) -> int:
        return next(each.size for each in self.outer if each.role == "embedding")

    @cached_property
    def largest_table(self) -> int:
        """Some architectures have an embedding for each layer, which is far larger than the first."""
        return max(each.size for each in self.outer if each.role in ("embedding", "input"))

    @cached_property
    def parameters(self) -> int:
        """Of the base model as loaded."""
        return self.outer_parameters + sum(self.parameters_by_layer)

    @cached_property
    def outer_parameters(self) -> int:
        """Embeddings, head and towers."""
        return _count(self.outer)

    @cached_property
    def parameters_by_layer(self) -> list[int]:
        counts = [_count(layer.weights) for layer in self.anatomy.kinds]
        return [counts[kind] for kind in self.anatomy.order]

    @cached_property
    def layer_parameters(self) -> float:
        """Of the largest layer, like every figure here that is of one."""
        return max(self.parameters_by_layer)

    @cached_property
    def linears(self) -> list[Linear]:
        return layer_linears(self.shape)

    @cached_property
    def adapted(self) -> list[Linear]:
        return _linears(each for each in _largest(self.anatomy).weights if self.rank and self.trains(each))

    def trains(self, weight: Weight) -> bool:
        """Whether this weight of a layer, or its adapter, trains in any layer."""
        if self.rank:
            return weight.name in self._adapted.names
        if weight.role in (CONNECTOR, TOWER):
            return weight.role in self.parts
        return not self.subset or short_name(weight) in self.subset.linears

    @cached_property
    def trains_norms(self) -> bool:
        if self.block:
            return not self.rank and self.block.part in self.parts
        return not (self.rank or (self.subset and not self.subset.linears))

    @cached_property
    def _adapted(self) -> Adapted:
        return adapted_weights(self.anatomy, self.targets, self.parts)

    @cached_property
    def own_adapters(self) -> bool:
        """Whether the adapters' forward pass is ours, which makes no copy of an input in the adapter's dtype."""
        return bool(self.rank) and (self.fused_layers or self.dora)

    @cached_property
    def trained_linears(self) -> list[Linear]:
        return _linears(filter(self.trains, _largest(self.anatomy).weights))

    @cached_property
    def casts_weights(self) -> bool:
        """Whether trained weights are wider than the arithmetic. FSDP's are gathered already cast."""
        return self.autocast and self.trained > self.compute and self.sharding != "fsdp"

    @cached_property
    def trainable_by_layer(self) -> tuple[int, ...]:
        """With what trains outside the layers last."""
        seeing = seeing_by_layer(self.anatomy, self.parts, bool(self.rank))
        return tuple(map(sum, zip(self._by_method(), seeing, strict=True)))

    def _by_method(self) -> tuple[int, ...]:
        if self.subset:
            return (*self.subset.per_layer, self.subset.parameters - sum(self.subset.per_layer))
        if not self.rank:
            return (*self.parameters_by_layer, _count(e for e in self.outer if e.role not in ("idle", "crossing")))
        adapted = self._adapted
        *inner, outer = (self.rank * a + self.dora * b for a, b in zip(adapted.sides, adapted.outputs, strict=True))
        return (*inner, outer + (self.outer[-1].size if self.head == "score" else 0))

    @cached_property
    def trainable(self) -> int:
        return sum(self.trainable_by_layer)

    @cached_property
    def trainable_per_layer(self) -> float:
        return max(self.trainable_by_layer[:-1])

    def trainable_in(self, layers: range) -> float:
        return sum(self.trainable_by_layer[layers.start : layers.stop])

    @cached_property
    def stacked_by_layer(self) -> list[int]:
        """Of what trains, the part that is in stacks of experts."""
        if self.rank:
            return [self.rank * sides for sides in self._adapted.stacked]
        own = [
            _count(each for each in kind.weights if each.is_stack and self.trains(each)) for kind in self.anatomy.kinds
        ]
        return [min(own[kind], count) for kind, count in zip(self.anatomy.order, self.trainable_by_layer, strict=False)]

    def read_at_once(self, weight: Weight) -> int:
        """The elements of a weight that are dequantized or cast at a time. Two spans of a stack meet for a moment."""
        if not weight.is_stack:
            return weight.size
        expert = weight.size // weight.sizes[0]
        return min(weight.size, 2 * expert * max(1, STACK_SPAN[self.device] // expert))

    def is_quantized(self, weight: Weight) -> bool:
        if weight.name in self.left_whole:
            return False
        return _BITS.get(self.quantization) in weight.bits

    def bytes_of(self, weights: Iterable[Weight]) -> float:
        """As stored."""
        packed = QUANTIZED_BYTES.get(self.quantization or "", 0)
        return sum(
            each.size * (packed if self.is_quantized(each) else self.weight) for each in weights if not each.tied
        )

    @cached_property
    def _whole_anyway(self) -> list[Weight]:
        """Those of `left_whole` that are in the layers, whose kinds have them as quantized."""
        return [each for each in self.anatomy.inner if each.name in self.left_whole] if self.left_whole else []

    @cached_property
    def bytes_by_layer(self) -> list[float]:
        sizes = [self.bytes_of(layer.weights) for layer in self.anatomy.kinds]
        found = [sizes[kind] for kind in self.anatomy.order]
        for each in self._whole_anyway:
            found[each.layer or 0] += each.size * (self.weight - QUANTIZED_BYTES[str(self.quantization)])
        return found

    @cached_property
    def layer_bytes(self) -> float:
        return max(self.bytes_by_layer)

    @cached_property
    def quantized(self) -> dict[int, int]:
        """How many quantized weights of each size the layers have."""
        counts: Counter[int] = Counter()
        for kind, layers in Counter(self.anatomy.order).items():
            for each in filter(self.is_quantized, self.anatomy.kinds[kind].weights):
                counts[each.size] += layers
        return counts - Counter(each.size for each in self._whole_anyway)

    @cached_property
    def quantized_bytes(self) -> float:
        return QUANTIZED_BYTES.get(self.quantization or "", 0) * sum(a * b for a, b in self.quantized.items())

    @cached_property
    def base_bytes(self) -> float:
        return self.bytes_of(self.outer) + sum(self.bytes_by_layer)

    @cached_property
    def when_frozen(self) -> "Step":
        """The step as a layer sees it in which nothing trains."""
        assert self.subset is not None
        return replace(self, subset=replace(self.subset, linears=()))

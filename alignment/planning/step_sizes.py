"""Everything about one training step that decides its memory. Sizes are bytes per element."""

from dataclasses import dataclass, replace
from functools import cached_property

from alignment.recipe.shape import Shape

# Four bits, plus an fp32 scale for each block of 64. Double quantization keeps the scales in 8 bits, in blocks of 256.
QUANTIZED_BYTES = {"4bit": 0.5 + 4 / 64, "4bit_double": 0.5 + 1 / 64 + 4 / (64 * 256), "int8": 1.0}
# What other architectures call the layers that `layer_linears` lists.
ALIASES = {
    "out_proj": ("o_proj",),
    "fc1": ("up_proj",),
    "fc2": ("down_proj",),
    "c_attn": ("q_proj", "k_proj", "v_proj"),
    "c_fc": ("up_proj",),
    "c_proj": ("o_proj", "down_proj"),
}


@dataclass(frozen=True)
class Linear:
    name: str
    inputs: int
    outputs: int

    @property
    def size(self) -> int:
        return self.inputs * self.outputs


def layer_linears(shape: Shape) -> list[Linear]:
    """The linear layers of one decoder layer, under their Llama names."""
    hidden, inner = shape.hidden_size, shape.intermediate_size
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    gate = [Linear("gate_proj", hidden, inner)] if shape.mlp == "gated" else []
    return [
        Linear("q_proj", hidden, queries),
        Linear("k_proj", hidden, keys),
        Linear("v_proj", hidden, keys),
        Linear("o_proj", queries, hidden),
        *gate,
        Linear("up_proj", hidden, inner),
        Linear("down_proj", inner, hidden),
    ]


@dataclass(frozen=True)
class Subset:
    """The weights that train under method=freeze."""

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
class Step:
    shape: Shape
    sequences: int  # In one micro-batch on one device.
    length: int
    device: str = "cuda"

    compute: int = 2
    weight: int = 2  # As stored, for the weights that are not quantized.
    quantization: str | None = None  # A key of QUANTIZED_BYTES.
    rank: int = 0  # Of the adapters; 0 tunes every weight.
    targets: tuple[str, ...] | None = None  # None: every linear layer but the head.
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

    @cached_property
    def residual(self) -> int:
        """The stream between layers has the dtype of the embeddings, unless something widens it."""
        embedding = self.trained if self.subset and self.subset.inputs else self.weight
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
        if not self.subset or self.subset.inputs or self.token_rows:
            return 0
        return next((layer for layer, count in enumerate(self.subset.per_layer) if count), self.shape.layers)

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
    def tokens(self) -> int:
        return self.sequences * self.length

    @cached_property
    def head_parameters(self) -> int:
        return self.shape.vocab_size * (self.shape.embedding_dim or self.shape.hidden_size)

    @cached_property
    def parameters(self) -> int:
        """Of the base model as loaded: a reward model has no vocabulary head."""
        dropped = self.head == "score" and not self.shape.tied_embeddings
        return self.shape.parameters - (self.head_parameters if dropped else 0)

    @cached_property
    def outer_parameters(self) -> int:
        """Embeddings and head, which are never quantized."""
        return self.head_parameters * (1 if self.shape.tied_embeddings or self.head == "score" else 2)

    @cached_property
    def layer_parameters(self) -> float:
        """Taken from the total, so that it also holds for layers that `layer_linears` describes badly."""
        return max(0, self.parameters - self.outer_parameters) / self.shape.layers

    @cached_property
    def linears(self) -> list[Linear]:
        return layer_linears(self.shape)

    @cached_property
    def adapted(self) -> list[Linear]:
        if not self.rank:
            return []
        return [each for each in self.linears if self.targets is None or each.name in self.targets]

    @cached_property
    def own_adapters(self) -> bool:
        """Whether the adapters' forward pass is ours, which makes no copy of an input in the adapter's dtype."""
        return bool(self.rank) and (self.fused_layers or self.dora)

    @cached_property
    def trained_linears(self) -> list[Linear]:
        if self.subset:
            return [each for each in self.linears if each.name in self.subset.linears]
        return self.adapted if self.rank else self.linears

    @cached_property
    def casts_weights(self) -> bool:
        """Whether trained weights are wider than the arithmetic. FSDP's are gathered already cast."""
        return self.autocast and self.trained > self.compute and self.sharding != "fsdp"

    @cached_property
    def trainable(self) -> int:
        if not self.rank:
            return self.subset.parameters if self.subset else self.parameters
        factors = self.rank * sum(each.inputs + each.outputs for each in self.adapted)
        return self.shape.layers * (factors + self.dora * sum(each.outputs for each in self.adapted))

    @cached_property
    def layer_bytes(self) -> float:
        """One layer's base weights, as stored."""
        return self.layer_parameters * (QUANTIZED_BYTES[self.quantization] if self.quantization else self.weight)

    @cached_property
    def matrix_bytes(self) -> list[float]:
        """The same for each of its linear layers."""
        return [self.layer_bytes * each.size / sum(each.size for each in self.linears) for each in self.linears]

    @cached_property
    def base_bytes(self) -> float:
        return self.outer_parameters * self.weight + self.shape.layers * self.layer_bytes

    @cached_property
    def trainable_per_layer(self) -> float:
        if self.subset:
            return max(self.subset.per_layer)
        return self.trainable / self.shape.layers if self.rank else self.layer_parameters

    def trainable_in(self, layers: range) -> float:
        if self.subset:
            return sum(self.subset.per_layer[layer] for layer in layers)
        return len(layers) * self.trainable_per_layer

    @cached_property
    def when_frozen(self) -> "Step":
        """The step as a layer sees it in which nothing trains."""
        assert self.subset is not None
        return replace(self, subset=replace(self.subset, linears=()))

"""Everything about one training step that decides its memory. Sizes are bytes per element."""

from dataclasses import dataclass

from alignment.recipe.shape import Shape

HEAD_CHUNK = 512  # Scored tokens in one chunk of the output head.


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
class Step:
    shape: Shape
    sequences: int  # In one pass on one device.
    length: int
    compute: int = 2
    weight: int = 2  # As stored, for the weights that are not quantized.
    quantization: str | None = None  # 4bit, 4bit_double or int8.
    rank: int = 0  # Of the adapters; 0 tunes every weight.
    targets: tuple[str, ...] | None = None  # None: every linear layer but the head.
    adapter: int = 4
    adapter_dropout: bool = False
    optimizer_state: float = 8  # Per trained parameter.
    optimizer_scratch: float = 0  # Per trained parameter, during the update only.
    accumulates: bool = True  # Gradients of earlier passes are held during this one.
    checkpointing: bool = False
    head: str = "chunked"  # chunked, full (logits of every position at once) or score (no vocabulary).
    sharding: str = "none"
    world_size: int = 1
    offload: bool = False
    device: str = "cuda"

    @property
    def tokens(self) -> int:
        return self.sequences * self.length

    @property
    def head_parameters(self) -> int:
        return self.shape.vocab_size * (self.shape.embedding_dim or self.shape.hidden_size)

    @property
    def parameters(self) -> int:
        """Of the base model as loaded: a reward model has no vocabulary head."""
        dropped = self.head == "score" and not self.shape.tied_embeddings
        return self.shape.parameters - (self.head_parameters if dropped else 0)

    @property
    def outer_parameters(self) -> int:
        """Embeddings and head, which are never quantized."""
        return self.head_parameters * (1 if self.shape.tied_embeddings or self.head == "score" else 2)

    @property
    def layer_parameters(self) -> float:
        """Taken from the total, so that it also holds for layers that `layer_linears` describes badly."""
        return max(0, self.parameters - self.outer_parameters) / self.shape.layers

    @property
    def adapted(self) -> list[Linear]:
        if not self.rank:
            return []
        return [each for each in layer_linears(self.shape) if self.targets is None or each.name in self.targets]

    @property
    def trainable(self) -> int:
        if not self.rank:
            return self.parameters
        return self.shape.layers * self.rank * sum(each.inputs + each.outputs for each in self.adapted)

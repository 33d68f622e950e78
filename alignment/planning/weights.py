"""A model's weights by name, from its dimensions alone, and the patterns by which a recipe picks among them."""

import functools
import math
import re
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from fnmatch import fnmatchcase

from alignment.errors import UserError
from alignment.planning.step_sizes import layer_linears
from alignment.recipe.shape import Shape

# The architectures that take the fast forward pass, and whose weights are listed here. Tests hold both to the real
# models. Any other is listed as a Llama, which may be wrong.
FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "opt", "gpt2")

Sizes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Weight:
    name: str
    sizes: tuple[int, ...]
    layer: int | None = None
    role: str = ""  # Outside the layers: embedding, head, input (whatever else comes before them) or output.

    @property
    def size(self) -> int:
        return math.prod(self.sizes)


def matching(names: Iterable[str], patterns: Iterable[str], key: str, rehearsal: bool = False) -> set[str]:
    """The weights that the patterns name, or that lie in a module which they name. Every pattern must match.

    A rehearsal's model has fewer layers than the real one, so there a layer's number may stand for any.
    """
    names, found = list(names), set[str]()
    for pattern in patterns:
        forms = [pattern, re.sub(r"(?<![^.])(\d|\[.*?\]|[?*])+(?![^.])", "*", pattern)][: 1 + rehearsal]
        matched = next(
            filter(None, ({n for n in names if fnmatchcase(f".{n}.", f"*.{form}.*")} for form in forms)), None
        )
        if not matched:
            modules = dict.fromkeys(re.sub(r"^.*\.\d+\.", "", name.rpartition(".")[0]) for name in names)
            example = next((name for name in names if re.search(r"\.\d+\.", name)), names[0])
            raise UserError(
                f"{key} has '{pattern}', which matches nothing. This model has: {', '.join(modules)}. A pattern is "
                f"one or more whole parts of a name such as {example}, and may hold *, ? and [0-9]."
            )
        found |= matched
    return found


def listed_weights(shape: Shape, reward: bool) -> tuple[Weight, ...]:
    """As transformers names them. A tied head is listed too, though it is the embedding's weight."""
    return _listed(astuple(shape), reward)


@functools.lru_cache(maxsize=8)
def _listed(values: tuple, reward: bool) -> tuple[Weight, ...]:
    shape = Shape(*values)
    hidden, width = shape.hidden_size, shape.embedding_dim or shape.hidden_size
    root, layers, embedding, norm = {
        "opt": ("model.decoder", "layers", "embed_tokens", "final_layer_norm"),
        "gpt2": ("transformer", "h", "wte", "ln_f"),
    }.get(shape.family, ("model", "layers", "embed_tokens", "norm"))
    before: Sizes = {}
    after = _module(shape, norm, hidden)
    if shape.family == "gpt2":
        before["wpe.weight"] = (shape.max_positions, hidden)
    elif shape.family == "opt":
        before["embed_positions.weight"] = (shape.max_positions + 2, hidden)
    if width != hidden:
        before["project_in.weight"], after = (hidden, width), {"project_out.weight": (width, hidden)}
    return (
        Weight(f"{root}.{embedding}.weight", (shape.vocab_size, width), role="embedding"),
        *(Weight(f"{root}.{name}", sizes, role="input") for name, sizes in before.items()),
        *(
            Weight(f"{root}.{layers}.{layer}.{name}", sizes, layer)
            for layer in range(shape.layers)
            for name, sizes in _layer(shape).items()
        ),
        *(Weight(f"{root}.{name}", sizes, role="output") for name, sizes in after.items()),
        Weight("score.weight", (1, width), role="output")
        if reward
        else Weight("lm_head.weight", (shape.vocab_size, width), role="head"),
    )


def _module(shape: Shape, name: str, *sizes: int) -> Sizes:
    biased = shape.biases == "all" or (shape.biases == "qkv" and name.endswith(("q_proj", "k_proj", "v_proj")))
    return {f"{name}.weight": sizes} | ({f"{name}.bias": sizes[:1]} if biased else {})


def _layer(shape: Shape) -> Sizes:
    hidden, inner = shape.hidden_size, shape.intermediate_size
    modules: Sizes
    if shape.family == "gpt2":
        modules = {"attn.c_attn": (3 * hidden, hidden), "attn.c_proj": (hidden, hidden)}
        modules |= {"mlp.c_fc": (inner, hidden), "mlp.c_proj": (hidden, inner), "ln_1": (hidden,), "ln_2": (hidden,)}
    elif shape.family == "opt":
        modules = {f"self_attn.{name}_proj": (hidden, hidden) for name in ("q", "k", "v", "out")}
        modules |= {"fc1": (inner, hidden), "fc2": (hidden, inner)}
        modules |= {"self_attn_layer_norm": (hidden,), "final_layer_norm": (hidden,)}
    else:
        modules = {
            f"{'self_attn' if each.name[1] == '_' else 'mlp'}.{each.name}": (each.outputs, each.inputs)
            for each in layer_linears(shape)
        }
        modules |= {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
        if shape.family == "gemma2":
            modules |= {"pre_feedforward_layernorm": (hidden,), "post_feedforward_layernorm": (hidden,)}
        if shape.family == "qwen3":
            modules |= {"self_attn.q_norm": (shape.head_dim,), "self_attn.k_norm": (shape.head_dim,)}
    return {key: value for name, sizes in modules.items() for key, value in _module(shape, name, *sizes).items()}

"""Builds a model on the meta device, and asks it and the loader what the planner needs to know."""

import contextlib
import dataclasses
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import nn
from transformers import CONFIG_MAPPING, AutoConfig, AutoModel, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from alignment.errors import UserError
from alignment.models.architecture import config_from, idle_weights, skeleton
from alignment.models.cross_attention import table_size
from alignment.models.layers import decoder_layers
from alignment.models.lora import adaptable_weights, whole_modules
from alignment.models.parts import crossing_layers, parts_of, train_parts
from alignment.models.quantizing import quantized_weights
from alignment.models.shared_prefix import backbone_of, looks_ahead, obstacle
from alignment.models.survey_pass import not_causal, trace_layers
from alignment.recipe.anatomy import Anatomy, Block, Input, Layer, Weight
from alignment.recipe.image_schema import CONNECTOR, PARTS, TOWER
from alignment.recipe.shape import CODE
from alignment.recipe.sight import WHOLE

_POINT_ELSEWHERE = "Point model.path at a causal language model."
_LORA = {True: "default", False: "named", None: ""}


def survey(values: dict[str, Any]) -> Anatomy:
    """`values` are those of a config.json. Raises UserError for a model that cannot be planned or trained."""
    family = values.get("model_type")
    with refusing(f"This {family} model's config.json describes no model that can be built"):
        config = config_for(values)
        if getattr(config, "is_encoder_decoder", False):
            raise _no_decoder(family)
        try:
            model = skeleton(config, trust_remote_code=CODE in values)
        except ValueError as error:
            raise _no_decoder(family) if "Unrecognized configuration class" in str(error) else error from None
    if looks_ahead(config):
        raise not_causal(config)
    layers = decoder_layers(model)
    if not layers or model.get_output_embeddings() is None:
        raise _no_decoder(family)
    with refusing(f"The memory of the {family} architecture cannot be planned, because its forward pass fails"):
        outer, inner = _weights(model, list(layers))
        marks = [(weights, _settings(layer)) for weights, layer in zip(inner, layers.values(), strict=True)]
        distinct = list(dict.fromkeys(marks))
        order = tuple(map(distinct.index, marks))
        parameters = model.num_parameters()
        traced = trace_layers(lambda: skeleton(config, trust_remote_code=CODE in values), order)
        pairs = zip(traced.kinds, distinct, strict=True)
        kinds = tuple(dataclasses.replace(each, weights=weights) for each, (weights, _) in pairs)
        outer = [
            dataclasses.replace(each, role=each.role or ("input" if each.name in traced.used_first else "output"))
            for each in outer
        ]
        text = config.get_text_config()
        dimensions = _dimensions(text, parameters, outer, kinds, len(order))
        dimensions["vocab_size"] = max(dimensions["vocab_size"], table_size(model.get_input_embeddings()))
        crossing = None
        if traced.crossing:
            names, width = list(crossing_layers(model)), dimensions["hidden_size"]
            block = block_of(model, seeing_weights(model), names, width, traced.crossing)
            crossing = dataclasses.replace(block, precedes=traced.crossed)
        return Anatomy(
            dimensions=dimensions,
            prefix=next(iter(layers)).rpartition(".")[0],
            order=order,
            kinds=kinds,
            outer=tuple(outer),
            before=traced.before,
            obstacle=obstacle(config) or traced.unserved,
            router_loss=getattr(text, "router_aux_loss_coef", 0) if hasattr(text, "output_router_logits") else None,
            fixed_rope=_fixed_rope(text),
            crossing=crossing,
        )


def seeing_weights(model: PreTrainedModel) -> dict[str, Weight]:
    """By name, those of the connector and the tower, as they are when they train. The model is left marked so."""
    train_parts(model, PARTS)
    adaptable, whole, parts = adaptable_weights(model), tuple(f"{n}." for n in whole_modules(model)), parts_of(model)
    found = {}
    for name, weight in model.named_parameters():
        if parts[name] in (CONNECTOR, TOWER):
            lora = WHOLE if name.startswith(whole) else _LORA[adaptable.get(name)]
            found[name] = Weight(name, tuple(weight.shape), role=parts[name], lora=lora)
    return found


def block_of(model: nn.Module, weights: dict[str, Weight], names: list[str], width: float, traced: Layer) -> Block:
    """Of these modules, which are alike. `traced` has the figures of one."""
    first = model.get_submodule(names[0])
    own = tuple(weights[name] for name, _ in first.named_parameters(names[0]))
    inputs = (Input(tuple(f"{names[0]}.{name}" for name in each.weights), *each[1:]) for each in traced.inputs)
    layer = dataclasses.replace(traced, weights=own, inputs=tuple(inputs))
    return Block(own[0].role, tuple(names), isinstance(first, GradientCheckpointingLayer), width, layer)


def encoder_parameters(values: dict[str, Any]) -> int:
    """Of a model that only scores, and so need not be a decoder."""
    with refusing("Its config.json describes no model that can be built"), torch.device("meta"):
        return AutoModel.from_config(config_for(values)).num_parameters()


def config_for(values: dict[str, Any]) -> Any:
    values = {name: value for name, value in values.items() if name != "quantization_config"}
    family = values.get("model_type")
    if CODE in values:
        source, revision = values[CODE]
        return AutoConfig.from_pretrained(source, revision=revision, trust_remote_code=True)
    if family not in CONFIG_MAPPING:
        if "auto_map" in values:
            raise UserError(
                f"The {family} architecture needs its repository's own Python code. Read it, then add "
                "model.trust_remote_code=true."
            )
        if not family:
            raise UserError(
                f"This config.json has no model_type, so it is not one of transformers'. {_POINT_ELSEWHERE}"
            )
        raise UserError(
            f"transformers {transformers.__version__}, which this release is built on, has no architecture of type "
            f"'{family}'. Check model_type in its config.json. A newer architecture needs a newer release, or its "
            "repository's own Python code with model.trust_remote_code=true."
        )
    # A config that is made from dimensions names this one, which some architectures derive from the others.
    if isinstance(getattr(CONFIG_MAPPING[family], "head_dim", None), property):
        values.pop("head_dim", None)
    return config_from(values)


def _no_decoder(family: Any) -> UserError:
    return UserError(
        f"The config.json of this model (type '{family}') does not describe a decoder-only language model. "
        f"{_POINT_ELSEWHERE}"
    )


@contextlib.contextmanager
def refusing(problem: str) -> Iterator[None]:
    """One message in place of whatever an architecture raises or warns of. The caller's random state stays."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    logging.getLogger("torch._subclasses.fake_tensor").setLevel(logging.CRITICAL)  # It prints whatever it raises.
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            yield
    except UserError:
        raise
    except Exception as error:
        cause = error.__cause__ or error  # transformers wraps what it finds wrong with a config.
        reason = " ".join(str(cause).split())[:300].rstrip(".")
        raise UserError(
            f"{problem} ({type(cause).__name__}: {reason}). If its config.json was edited, restore it."
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def _weights(model: PreTrainedModel, layers: list[str]) -> tuple[list[Weight], list[tuple[Weight, ...]]]:
    """Those outside the layers, and each layer's own. Those of the other parts are summed."""
    idle, adaptable = idle_weights(model), adaptable_weights(model)
    quantized = {bits: quantized_weights(model, bits) for bits in (4, 8)}
    backbone = next(f"{name}." for name, part in model.named_modules() if part is backbone_of(model))
    embedding = model.get_input_embeddings().weight
    outer: list[Weight] = []
    inner: dict[str, list[Weight]] = {name: [] for name in layers}
    summed: dict[tuple[str, str, tuple[int, ...]], int] = {}
    crossing = tuple(f"{name}." for name in crossing_layers(model))
    seen: set[nn.Parameter] = set()
    # The head comes last, so that of a tied pair it is the one that is marked.
    named = sorted(model.named_parameters(remove_duplicate=False), key=lambda each: not each[0].startswith(backbone))
    for name, parameter in named:
        owner, sizes = model.get_submodule(name.rpartition(".")[0]), tuple(parameter.shape)
        if isinstance(owner, Conv1D) or (getattr(owner, "is_transposed", False) and len(sizes) > 2):
            sizes = (*sizes[:-2], *sizes[-2:][::-1])
        bits = tuple(bits for bits, names in quantized.items() if name in names)
        lora = _LORA[adaptable.get(name)]
        weight = Weight(name, sizes, bits=bits, lora=lora, tied=parameter in seen)
        seen.add(parameter)
        if name in idle or name.startswith(crossing):
            key = ("towers", "idle", bits) if name in idle else ("cross-attention", "crossing", bits)
            summed[key] = summed.get(key, 0) + weight.size * (not weight.tied)
        elif layer := next((layer for layer in layers if name.startswith(f"{layer}.")), None):
            inner[layer].append(dataclasses.replace(weight, name=name.removeprefix(f"{layer}.")))
        else:
            role = "head" if not name.startswith(backbone) else "embedding" if parameter is embedding else ""
            outer.append(dataclasses.replace(weight, role=role))
    outer += [Weight(name, (size,), role=role, bits=bits) for (name, role, bits), size in summed.items()]
    return outer, [tuple(weights) for weights in inner.values()]


def _fixed_rope(text: Any) -> int | None:
    given = getattr(text, "rope_parameters", None) or {}
    for rope in [each for each in given.values() if isinstance(each, dict)] or [given]:
        if rope.get("rope_type") == "longrope":
            return rope["original_max_position_embeddings"]
    return None


def _settings(layer: nn.Module) -> tuple[Any, ...]:
    """Layers with the same weights may yet work differently. Numbers are left out, since one is the layer's own."""
    return tuple(
        (type(part), name, value)
        for part in layer.modules()
        for name, value in vars(part).items()
        if value is None or isinstance(value, bool | str)
    )


def _dimensions(
    text: Any, parameters: int, outer: list[Weight], kinds: tuple[Layer, ...], depth: int
) -> dict[str, Any]:
    def number(*names: str) -> int:
        values = text.to_dict()
        found = (values.get(text.attribute_map.get(name, name)) for name in names)
        return next((value for value in found if value and type(value) is int), 0)

    vocabulary, width = next(each.sizes for each in outer if each.role == "embedding")
    hidden, heads = number("hidden_size") or width, number("num_attention_heads") or 1
    inner = number("intermediate_size", "ffn_dim", "n_inner") or 4 * hidden
    weights = [each for kind in kinds for each in kind.weights]
    biases = {each.name.split(".")[-2] for each in weights if each.name.endswith(".bias")}
    return {
        "family": text.model_type,
        "parameters": parameters,
        "hidden_size": hidden,
        "layers": depth,
        "heads": heads,
        "kv_heads": number("num_key_value_heads") or heads,
        "head_dim": number("head_dim") or hidden // heads,
        "intermediate_size": inner,
        "vocab_size": vocabulary,
        "max_positions": max(0, number("max_position_embeddings", "n_positions", "max_seq_len")),
        "tied_embeddings": any(each.tied for each in outer if each.role == "head"),
        "sliding_window": number("sliding_window") or None,
        "mlp": "gated" if any("gate" in each.name or each.name.endswith("w3.weight") for each in weights) else "plain",
        "biases": "none" if not biases else "qkv" if biases == {"q_proj", "k_proj", "v_proj"} else "all",
        "embedding_dim": width if width != hidden else None,
    }

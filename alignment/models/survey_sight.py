"""Shows a processor an image, and a model on fake weights the result, and notes what the planner needs to know."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers.modeling_layers import GradientCheckpointingLayer

from alignment.data.records import Malformed
from alignment.data.tokenizer import read_tokenizer
from alignment.data.vision import Vision
from alignment.data.vision_processor import IMAGE, WHOLE, explained, read_files, with_settings
from alignment.errors import UserError
from alignment.models.architecture import skeleton
from alignment.models.image_features import encode
from alignment.models.parts import connectors, crossing_layers, towers
from alignment.models.survey import block_of, config_for, refusing, seeing_weights
from alignment.models.survey_pass import DTYPE, Ledger, first_input, fusable_modules, trace_layer
from alignment.models.tiny_vision import marker_tokenizer
from alignment.models.tracing import give_fake_weights
from alignment.recipe.anatomy import Layer
from alignment.recipe.image_schema import CONNECTOR
from alignment.recipe.processors import Look, Pixels, Processor
from alignment.recipe.shape import CODE
from alignment.recipe.sight import UNIT, Sight

_TRACED_SIZE = (1024, 768)
_made: dict[tuple[str, Any], Vision] = {}


def vision_of(processor: Processor) -> Vision:
    """Shipped settings come with no tokenizer, so they get a tiny one that has the same markers."""
    if (key := (processor.key, processor.source)) not in _made:
        if processor.source:
            files = read_files([processor.source])
            with explained(f"The tokenizer of '{processor.source[0]}', which writes its images, cannot be read"):
                tokenizer = read_tokenizer(*processor.source, CODE in processor.config)
        else:
            settings = json.loads(json.dumps(processor.settings))
            files = {IMAGE: settings.pop("image_processor"), WHOLE: settings}
            tokenizer = marker_tokenizer(settings["processor_class"])
            tokenizer.add_tokens([f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)])
            tokenizer.add_tokens(["\n\n"])
        _made[key] = Vision(with_settings(files, processor.changes or {}), tokenizer)
    return _made[key]


def looks_at(processor: Processor, sizes: Iterable[Pixels]) -> list[Look]:
    vision = vision_of(processor)

    def look(size: Pixels) -> Look:
        try:
            ids = vision.ids(*size)
        except Malformed as error:
            raise UserError(f"No plan can be made, since {error}. Check images.size and the data's images.") from None
        pixels = vision.inputs(Image.new("RGB", size, "white"))["pixel_values"]
        tiles = pixels.shape[:-3].numel() if pixels.ndim > 3 else 1
        return Look(len(ids), ids.count(vision.token_id), pixels.numel(), tiles)

    return [look(size) for size in sizes]


def survey_sight(processor: Processor) -> Sight:
    """Raises UserError for a model whose images cannot be planned."""
    vision = vision_of(processor)
    inputs = vision.inputs(Image.new("RGB", _TRACED_SIZE, "white"))
    tokens = vision.ids(*_TRACED_SIZE).count(vision.token_id)
    family = processor.config["model_type"]
    with refusing(f"The images of this {family} model cannot be planned, because encoding one fails"):
        model = skeleton(config_for(processor.config), trust_remote_code=CODE in processor.config)
        return _traced(model, inputs, tokens)


def _kinds(model: nn.Module) -> list[list[str]]:
    """The names of the tower's layers and of the connectors, with those together that are alike."""
    seeing = {module for tower in towers(model) for module in tower.modules()}
    layers = {
        n: each for n, each in model.named_modules() if each in seeing and isinstance(each, GradientCheckpointingLayer)
    }
    found: dict[Any, list[str]] = {}
    for name, module in (layers | connectors(model)).items():
        sizes = tuple((own, weight.shape) for own, weight in module.named_parameters())
        found.setdefault((re.sub(r"\d+$", "", name), sizes), []).append(name)
    return list(found.values())


def _traced(model: Any, inputs: dict[str, Tensor], tokens: int) -> Sight:
    weights, kinds = seeing_weights(model), _kinds(model)
    give_fake_weights(model.requires_grad_(False).train(), DTYPE)
    fusable, ledger = fusable_modules(model), Ledger(max(1, round(inputs["pixel_values"].numel() / UNIT)))
    for weight in model.parameters():
        ledger.of(weight, frozenset([weight]))
    ledger.of(inputs["pixel_values"])
    figures: dict[str, tuple[Layer, int]] = {}
    results: dict[str, Any] = {}

    def standing_in(module: nn.Module, kind: str) -> Callable[..., Any]:
        forward = module.forward

        def call(*args: Any, **kwargs: Any) -> Any:
            ledger.operations = 0
            if not torch.is_grad_enabled():
                return forward(*args, **kwargs)
            args, kwargs = tree_map_only(Tensor, Tensor.detach, (args, kwargs))
            if kind not in figures:
                layer, results[kind] = trace_layer(module, forward, args, kwargs, ledger, fusable)
                figures[kind] = layer, first_input(args, kwargs).numel() // ledger.tokens
            return tree_map_only(Tensor, lambda each: each.detach().requires_grad_(), results[kind])

        return call

    for names in kinds:
        for module in map(model.get_submodule, names):
            module.forward = standing_in(module, names[0])
    kept = []

    def keep(tensor: Tensor) -> Tensor:
        kept.append(ledger.of(tensor))
        return tensor.detach()

    within = tuple(f"{name}." for names in (*kinds, crossing_layers(model)) for name in names)
    loose = tuple(each for name, each in weights.items() if not name.startswith(within))
    with ledger, torch.autocast("cpu", DTYPE, cache_enabled=False):
        with torch.no_grad(), ledger.rise() as passing:
            features = encode(model, inputs)
        for each in loose:
            model.get_parameter(each.name).requires_grad_()
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            encode(model, inputs)
    blocks = tuple(block_of(model, weights, names, *figures[names[0]][::-1]) for names in kinds)
    return Sight(
        blocks=blocks,
        loose=loose,
        kept=ledger.total(list(dict.fromkeys(kept))),
        passing=passing[0],
        tower_output=sum(len(each.names) * each.width for each in blocks if each.part == CONNECTOR),
        features=sum(level.numel() for level in features.levels) // tokens,
    )

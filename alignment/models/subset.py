"""`method=freeze`: which weights train, their dtypes, and the rows of new tokens in tables that do not."""

import itertools
import re

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from alignment.errors import UserError
from alignment.models.architecture import kept_in_fp32
from alignment.models.layers import decoder_layers
from alignment.models.parts import frozen_weights, parts_of
from alignment.models.sharded import gathered, trainable
from alignment.planning.weights import matching
from alignment.recipe.image_schema import LANGUAGE
from alignment.recipe.schema import Recipe

_ROWS = ".parametrizations.weight.0.rows"


def freeze_the_rest(model: nn.Module, recipe: Recipe) -> None:
    """A reward model's head always trains, and so does all of a connector or a tower that is to train.

    A tied weight trains if either of its names is picked.
    """
    frozen, parts = frozen_weights(model), parts_of(model)
    named = {name: weight for name, weight in model.named_parameters(remove_duplicate=False) if name not in frozen}
    language = {name: weight for name, weight in named.items() if parts[name] == LANGUAGE}
    if recipe.freeze.modules and not language:
        raise UserError("freeze.modules picks from the language model. Add language to images.train, or remove it.")
    picked = matching(language, recipe.freeze.modules or [], "freeze.modules", recipe.smoke)
    picked |= named.keys() - language.keys()
    if count := recipe.freeze.last_layers:
        if not (layers := list(decoder_layers(model))):
            raise UserError("This architecture keeps no list of layers for freeze.layers. Name freeze.modules instead.")
        picked |= {name for name in named if name.startswith(tuple(f"{layer}." for layer in layers[-count:]))}
    model.requires_grad_(False)
    for name in picked | (named.keys() & {"score.weight"}):
        named[name].requires_grad_(True)


def hold_in_two_dtypes(model: nn.Module, frozen: torch.dtype, device: torch.device | None, wide_norms: bool) -> None:
    """One weight at a time, so that the device never holds more than it will in the end."""
    kept = kept_in_fp32(model, frozen)
    for path, layer in model.named_modules():
        for name, buffer in layer.named_buffers(recurse=False):
            setattr(layer, name, buffer.to(device))
        # The CPU's LayerNorm refuses an fp32 input with half-precision weights.
        wide = isinstance(layer, nn.LayerNorm) and wide_norms
        for name, parameter in layer.named_parameters(path, recurse=False):
            in_fp32 = wide or parameter.requires_grad or name in kept
            parameter.data = parameter.data.to(device, torch.float32 if in_fp32 else frozen)


class _Rows(nn.Module):
    def __init__(self, ids: list[int], rows: Tensor) -> None:
        super().__init__()
        self.ids, self.rows = ids, nn.Parameter(rows)

    def forward(self, table: Tensor) -> Tensor:
        return table.index_copy(0, torch.tensor(self.ids, device=table.device), self.rows.to(table.dtype))


def train_token_rows(model: nn.Module, ids: list[int]) -> None:
    """Without them the model could never write a new stop token. They are small parameters of their own."""
    made: dict[Tensor, _Rows] = {}
    for table in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        if ids and not (weight := table.weight).requires_grad:
            with gathered(weight):
                rows = made.setdefault(weight, _Rows(ids, weight.detach()[ids]))
            parametrize.register_parametrization(table, "weight", rows, unsafe=True)


def token_rows(trained: dict[str, Tensor]) -> dict[str, Tensor]:
    """Those of `train_token_rows`."""
    return {name: value for name, value in trained.items() if name.endswith(_ROWS)}


def overlay(model: nn.Module, trained: dict[str, Tensor], ids: list[int]) -> None:
    """Write what trained into a plain copy of the starting model."""
    for name, value in trained.items():
        if name.endswith(_ROWS):
            model.get_submodule(name.removesuffix(_ROWS)).weight.data[ids] = value
        else:
            model.get_parameter(name).data = value


def describe(model: nn.Module) -> str:
    """What trains, in a line: `model.layers.28-29 (whole); model.norm`."""
    layers = decoder_layers(model)
    names = trainable(model)
    parts: dict[str, list[int]] = {}
    for number, (prefix, layer) in enumerate(layers.items()):
        inner = [name.removesuffix(".weight") for name in trainable(layer)]
        if inner:
            whole = len(inner) == len(list(layer.parameters()))
            parts.setdefault("whole" if whole else ", ".join(inner), []).append(number)
        names = {name: value for name, value in names.items() if not name.startswith(f"{prefix}.")}
    stem = re.sub(r"\d+$", "", next(iter(layers), ""))
    lines = [f"{stem}{_ranges(numbers)} ({what})" for what, numbers in parts.items()]
    lines += [name.replace(_ROWS, " (rows of new tokens)").removesuffix(".weight") for name in names]
    return "; ".join(lines)


def _ranges(numbers: list[int]) -> str:
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)

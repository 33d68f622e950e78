"""Runs images through a model's tower and connector, one at a time, and no more often than their training demands.

So an image's features do not depend on the others in its micro-batch.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from alignment.data.image_marks import code_of
from alignment.models import cross_attention
from alignment.models.feature_cache import FeatureCache
from alignment.models.fingerprint import digest
from alignment.models.parts import connectors, towers
from alignment.recipe.image_schema import CONNECTOR, TOWER

# An image that stands in where there is none, and one for the self-check. A flat one is cut into few tiles.
BLANK, TRIAL = code_of(b"blank"), code_of(b"trial")
TRIAL_SIZE = (256, 64)
GRID = "image_grid_thw"
Entry = dict[str, Any]


@dataclass(frozen=True)
class Features:
    """Of one image."""

    levels: list[Tensor]  # [tokens, width] each: for the embeddings, and then for the inputs of later layers.
    is_stacked: bool  # Whether the model keeps several images' features in one tensor, and not in a list.
    grid: Tensor | None  # What positions in two dimensions are made from.


def encode(model: Any, inputs: dict[str, Tensor]) -> Features:
    """`inputs` are the processor's for one image."""
    if cross_attention.cross_attends(model):
        return Features([cross_attention.resampled(model.base_model, inputs["pixel_values"])], True, None)
    output = model.base_model.get_image_features(**inputs, return_dict=True)
    levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
    flat = [(each if isinstance(each, Tensor) else torch.cat(list(each))).flatten(0, -2) for each in levels]
    return Features(flat, isinstance(levels[0], Tensor), inputs.get(GRID))


class ImageEncoder:
    def __init__(
        self,
        model: Any,
        vision: Any,
        pictures: Callable[[int], Image.Image],
        parts: Iterable[str],
        cache: FeatureCache,
        most: Callable[[int], int],
    ) -> None:
        """`most` gives the largest count among the ranks that meet inside a forward pass."""
        self._vision, self._pictures = vision, pictures
        self._cache, self._most = cache, most
        self._trains_tower, self._trains_connector = TOWER in parts, CONNECTOR in parts
        self._model, self._connectors = model, connectors(model)
        self._visual = [*towers(model), *self._connectors.values()]

    def __call__(self, codes: list[int], device: torch.device) -> tuple[dict[int, Features], list[Features]]:
        """Each image's features, and those of blank ones, which must join the graph with no weight.

        Every trained weight then has a gradient in every micro-batch, and all ranks call the same layers.
        """
        trains = self._trains_tower or self._trains_connector
        count = self._most(max(len(codes), trains and torch.is_grad_enabled())) if trains else 0
        wanted = [*codes, *[BLANK] * (count - len(codes))]
        if self._trains_tower:
            found = [encode(self._model, inputs) for inputs in self._inputs(wanted, device)]
        else:
            entries = self._entries(list(dict.fromkeys(wanted)), device)
            found = [self._finished(code, entries[code], device) for code in wanted]
        return dict(zip(codes, found, strict=False)), found[len(codes) :]

    def inputs(self, code: int) -> dict[str, Tensor]:
        """The processor's tensors."""
        if code == TRIAL:
            return self._vision.inputs(Image.effect_mandelbrot(TRIAL_SIZE, (-2, -1, 1, 1), 40).convert("RGB"))
        if code != BLANK:
            return self._vision.inputs(self._pictures(code))
        inputs = self._vision.inputs(Image.new("RGB", (64, 64), "white"))
        return {name: value[:, :1] for name, value in inputs.items()} if inputs["pixel_values"].ndim == 5 else inputs

    def _inputs(self, codes: list[int], device: torch.device) -> Iterator[dict[str, Tensor]]:
        """While a GPU encodes one image, threads decode and resize the next ones."""
        with ThreadPoolExecutor(4) as pool:
            for inputs in (map if device.type == "cpu" else pool.map)(self.inputs, codes):
                yield {name: value.to(device) for name, value in inputs.items()}

    def _entries(self, codes: list[int], device: torch.device) -> dict[int, Entry]:
        precision = torch.is_autocast_enabled(device.type) and str(torch.get_autocast_dtype(device.type))
        how = digest([self._vision.fingerprint, device.type, precision, self._trains_connector])[:16]
        entries = {code: self._cache.get(f"{how}{code:x}", device) for code in codes}
        missing = [code for code, entry in entries.items() if entry is None]
        if not (count := self._most(len(missing))):
            return entries
        with self._frozen():
            for number, inputs in enumerate(self._inputs([*missing, *[BLANK] * (count - len(missing))], device)):
                entry = self._entry(inputs)
                if number < len(missing):
                    entries[missing[number]] = entry
                    self._cache.put(f"{how}{missing[number]:x}", entry)
        return entries

    @contextlib.contextmanager
    def _frozen(self) -> Iterator[None]:
        """Without noise, so that a step is the same whether or not it finds its images in the cache."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            stack.callback(torch.clear_autocast_cache)  # It now holds casts of weights that lead to no gradient.
            for module in self._visual:
                stack.callback(module.train, module.training)
                module.eval()
            yield

    def _entry(self, inputs: dict[str, Tensor]) -> Entry:
        """The features, or where the connector trains, the call of it that made each level of them."""
        calls: list[tuple[str, Any, Any, Any]] = []

        def record(name: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            calls.append((name, args, kwargs, output))

        with contextlib.ExitStack() as stack:
            for name in self._connectors if self._trains_connector else ():
                watch = self._model.get_submodule(name).register_forward_hook
                stack.enter_context(watch(functools.partial(record, name), with_kwargs=True))
            features = encode(self._model, inputs)
        entry: Entry = {"is_stacked": features.is_stacked, "grid": features.grid}
        if not self._trains_connector:
            entry["levels"] = features.levels
        else:
            made = [next((call[:3] for call in calls if _is(call[3], level)), None) for level in features.levels]
            entry["calls"] = made if all(made) else None
        return tree_map_only(Tensor, Tensor.clone, entry)  # A view would be stored with all that it is a view of.

    def _finished(self, code: int, entry: Entry, device: torch.device) -> Features:
        if "levels" in entry:
            return Features(entry["levels"], entry["is_stacked"], entry["grid"])
        if entry["calls"] is None:  # The model does more with its connector's output than to pass it on.
            return encode(self._model, next(self._inputs([code], device)))
        levels = [self._model.get_submodule(name)(*args, **kwargs) for name, args, kwargs in entry["calls"]]
        return Features([level.flatten(0, -2) for level in levels], entry["is_stacked"], entry["grid"])


def _is(output: Any, level: Tensor) -> bool:
    same_size = isinstance(output, Tensor) and output.numel() == level.numel()
    return same_size and torch.equal(output.reshape(level.shape).to(level), level)

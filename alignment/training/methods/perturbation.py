"""Moves a model's trainable weights along a step's noise for some forward passes, and puts back the very same bits.

Adding noise and subtracting it again rounds twice. In half precision that error is far larger than an update, and it
piles up. So a decoder layer's weights are left alone: a perturbed copy stands in for them while that layer runs. The
vocabulary tables are too large to copy and are read from outside their modules. They are perturbed in place, and the
few elements that subtraction would not restore are kept aside.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from alignment.models.layers import decoder_layers
from alignment.models.sharded import trainable
from alignment.training.methods.noise import Noise


class Perturber:
    def __init__(self, model: nn.Module) -> None:
        # A tied weight is listed once.
        self.numbers = {parameter: number for number, parameter in enumerate(trainable(model).values())}
        self.size = sum(parameter.numel() for parameter in self.numbers)
        for parameter in self.numbers:
            parameter.data = parameter.data.contiguous()
        layers = decoder_layers(model)
        inside = tuple(f"{name}." for name in layers)
        named = model.named_parameters(remove_duplicate=False)
        outside = {parameter for name, parameter in named if not name.startswith(inside)}
        self.outer = [parameter for parameter in self.numbers if parameter in outside]
        self.layers = {
            layer: [parameter for parameter in trainable(layer).values() if parameter not in outside]
            for layer in layers.values()
        }

    @contextlib.contextmanager
    def perturbed(self, noise: Noise, by: float) -> Iterator[None]:
        """Inside, the model computes with its weights plus `by` times the noise, and without gradients."""
        originals: dict[Tensor, Tensor] = {}

        def swap_in(layer: nn.Module, *_: object) -> None:
            for parameter in self.layers[layer]:
                originals[parameter] = parameter.data
                parameter.data = self._moved_copy(parameter, noise, by)

        def swap_out(*_: object) -> None:
            while originals:
                parameter, original = originals.popitem()
                parameter.data = original

        with torch.no_grad(), contextlib.ExitStack() as stack:
            stack.callback(swap_out)
            for layer in self.layers:
                stack.enter_context(layer.register_forward_pre_hook(swap_in))
                stack.enter_context(layer.register_forward_hook(swap_out))
            for parameter in self.outer:
                flat = parameter.data.view(-1)
                for block, values, sign in noise.normal(self.numbers[parameter], parameter):
                    stack.callback(_move_back, flat[block], values, by * sign, *_move(flat[block], values, by * sign))
            yield

    def _moved_copy(self, parameter: Tensor, noise: Noise, by: float) -> Tensor:
        flat = parameter.data.view(-1)
        moved = torch.empty_like(flat)
        for block, values, sign in noise.normal(self.numbers[parameter], parameter):
            torch.add(flat[block], values, alpha=by * sign, out=moved[block])
        return moved.view_as(parameter)


def _move(weights: Tensor, noise: Tensor, by: float) -> tuple[Tensor, Tensor]:
    """Returns the places that `_move_back` would miss, and what they held."""
    shift = noise * by
    moved = (weights + shift).to(weights.dtype)
    places = ((moved - shift).to(weights.dtype) != weights).nonzero().squeeze(1)
    held = weights[places]
    weights.copy_(moved)
    return places.int(), held


def _move_back(weights: Tensor, noise: Tensor, by: float, places: Tensor, held: Tensor) -> None:
    torch.sub(weights, noise * by, out=weights)
    weights[places] = held

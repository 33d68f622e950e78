"""Runs a few short rows through a model as its caller would, and says what came of them."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from trl.trainer.utils import pad

from alignment.models import attention_interface, attention_kernels, probes
from alignment.models.attention_interface import Requests
from alignment.models.image_features import TRIAL, TRIAL_SIZE
from alignment.models.route import Route
from alignment.models.sharded import trainable
from alignment.models.shared_prefix import backbone_of
from alignment.models.speed import unwrap_adapter
from alignment.models.vision import eyes_of

Rows = list[list[int]]
Batch = dict[str, Any]
_SAMPLED = 4096  # Elements of each weight's gradient that are compared.
# Of a gradient that should be exactly 0, against the others. A scan may leave a trace of fp32's rounding.
_LEAK = 1e-6
_TEXT = (
    "Bread rises because yeast turns the sugar in the dough into gas, and the gluten holds that gas in small bubbles. "
    "In a warm kitchen this takes about an hour. In a cold one it takes longer, but the loaf often tastes better."
)


@dataclass(frozen=True)
class Harness:
    """How the caller runs its model."""

    model: nn.Module  # As `accelerate_model` got it.
    forward: Callable[..., Any]  # Through the strategy's wrapper and autocast.
    tokenizer: Any
    device: torch.device
    dtype: torch.dtype
    coarse: bool  # Whether products are rounded more coarsely than fp32 does.
    backward: Callable[[Tensor], None] | None = None  # None where no gradient is ever taken.
    gather: Callable[[Any], list[Any]] = lambda value: [value]  # Every rank's value.
    sharding: str = ""  # A strategy whose ranks meet inside a forward pass, and cannot go on after one fails.
    longest: int | None = None  # The most tokens that a row may have. None for the model's own limit.
    pack: Callable[[Rows, Route], Batch] | None = None  # The batch of these documents, if the caller packs rows.
    router_loss: bool = False  # Whether the caller asks for one.


@dataclass(frozen=True)
class Result:
    outputs: Tensor
    gradients: dict[Tensor, Tensor]  # A sample of each weight's that has one.


class Trials:
    """The model must be on the route that is named. None is the plain one, scored from the model's own logits."""

    def __init__(self, harness: Harness) -> None:
        self.harness, self.model = harness, unwrap_adapter(harness.model)
        self.head = self.model.get_output_embeddings()
        self.has_usual_logits = True  # Whether they are the head's, scaled and capped as the config says.
        text = harness.tokenizer(_TEXT)["input_ids"]
        ids = (text * 48)[:48]
        # Two that share a prefix and one that shares only its first token, all of different lengths.
        self.rows = [ids[:26], ids[:14] + ids[26:36], ids[:1] + ids[36:]]
        self._pad = harness.tokenizer.pad_token_id or 0
        a, b, c, d, e, f, g, self._idle, *_ = (each for each in dict.fromkeys([*text, *range(9)]) if each != self._pad)
        # Whatever their order in a layout, each ends in tokens that come after all that is scored, and before the next.
        self._short = [[*row, self._idle, self._idle] for row in ([a, b, c], [a, b, d], [e, f, g])]

    def ask(self, requests: Requests) -> None:
        """Writes down what the model asks of attention."""
        with torch.no_grad(), attention_interface.answered_by(requests):
            self._forward(None, self._padded(self._short))

    def result(self, route: Route | None, packed: bool = False) -> Result:
        with torch.set_grad_enabled(self.harness.backward is not None):
            values, output = self._forward(route, self._batch(self.rows, route, packed))
            return Result(values.detach().float().flatten(), self._gradients(values, output))

    def alone(self) -> Tensor:
        """The model's own outputs for the last and shortest row, without the padding that it has in the batch."""
        with torch.no_grad():
            return self._forward(None, self._padded(self.rows[-1:]))[0].float().flatten()

    def on_image(self, own: bool) -> Tensor:
        """The hidden states of a row with an image. `own`: the model encodes it, and no other row shares it.

        Some models leave out those of the first tokens, whose logits are not asked for.
        """
        eyes = eyes_of(self.model)
        assert eyes is not None
        image = [TRIAL if each == eyes.vision.token_id else each for each in eyes.vision.ids(*TRIAL_SIZE)]
        batch = self._padded([[*row[:4], *image, *row[4:]] for row in self.rows[: 1 if own else 2]])
        del batch["labels"]
        if own:
            batch |= eyes.own_inputs(batch["input_ids"], TRIAL)
        states: list[Tensor] = []
        watch = backbone_of(self.model).register_forward_hook(lambda *call: states.append(call[-1][0]))
        with torch.no_grad(), attention_kernels.without_cudnn(), watch:
            self.harness.forward(**batch, use_cache=False, **({} if self.head is None else {"logits_to_keep": 16}))
        return states[0][0].float().flatten()

    def leak(self, route: Route, packed: bool = False) -> str | None:
        """How a token depends on what it must not. A gradient that is exactly 0 is so in any precision."""
        harness, inputs = self.harness, probes.Inputs()
        batch = self._batch(self._short, route, packed)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.model.get_input_embeddings().register_forward_hook(inputs.on_embeddings))
            # Offloaded weights would all stay on the GPU for the backward pass.
            offloaded = harness.backward is None and any(
                getattr(layer, "offloaded", False) for layer in self.model.modules()
            )
            stack.enter_context(torch.set_grad_enabled(not offloaded))
            if harness.backward is None:
                for weight in trainable(harness.model).values():
                    stack.callback(weight.requires_grad_(False).requires_grad_, True)
            with inputs:
                values, output = self._forward(route, batch, unscored=self._idle)
            if harness.backward:
                self._gradients(values, output)
            elif values.requires_grad:
                values.backward(_upstream(values))
        if inputs.counts_places and (packed or not route.is_plain):
            return "it counts tokens along the row itself, whatever positions it is given"
        if inputs.ids is None or inputs.nudge is None or inputs.nudge.grad is None:
            return None
        gradient = inputs.nudge.grad.float()
        leaks = gradient[inputs.ids == self._idle].norm() > _LEAK * gradient.norm()
        return "its tokens depend on later ones, or on those of another row" if leaks else None

    def _batch(self, rows: Rows, route: Route | None, packed: bool) -> Batch:
        return self.harness.pack(rows, route) if packed and route and self.harness.pack else self._padded(rows)

    def _padded(self, rows: Rows) -> Batch:
        def padded(rows: Rows, value: int) -> Tensor:
            return pad([torch.tensor(row) for row in rows], padding_value=value).to(self.harness.device)

        ones = [[1] * len(row) for row in rows]
        return {"input_ids": padded(rows, self._pad), "attention_mask": padded(ones, 0), "labels": padded(rows, -100)}

    def _forward(self, route: Route | None, batch: Batch, unscored: int = -1) -> tuple[Tensor, Tensor]:
        """A value for each scored token, and the output of the caller's `forward` that they belong to."""
        forward, ids, labels = self.harness.forward, batch["input_ids"], batch.pop("labels")
        scored = (labels[:, 1:] != -100) & (ids[:, :-1] != unscored)
        with attention_kernels.without_cudnn():
            if self.head is None:
                # A few pooled scores may all lie near 0, so every token's hidden state is compared.
                states: list[Tensor] = []
                with backbone_of(self.model).register_forward_hook(lambda *call: states.append(call[-1][0])):
                    output = forward(**batch, use_cache=False).logits
                return states[0].to(ids.device)[:, :-1][scored], output
            if route:
                asked = {"output_router_logits": True} if self.harness.router_loss else {}
                log_probs = forward(**batch, **asked, labels=labels, use_cache=False, fused_lm_head=True).log_probs
            else:
                ramp = probes.LogitRamp()
                with self.head.register_forward_hook(ramp.on_logits):
                    logits = forward(**batch, use_cache=False).logits
                self.has_usual_logits = ramp.is_as_configured(self.model, logits)
                log_probs = logits[:, :-1].to(ids.device).float().log_softmax(-1).gather(2, ids[:, 1:, None]).squeeze(2)
        return log_probs.to(ids.device)[scored], log_probs

    def _gradients(self, values: Tensor, output: Tensor) -> dict[Tensor, Tensor]:
        """The strategy is handed zeros in their place, so that nothing reaches the first step."""
        samples: dict[Tensor, Tensor] = {}
        if self.harness.backward is None:
            return samples

        def sample(parameter: Tensor, gradient: Tensor) -> Tensor:
            picked = gradient.flatten()[:: gradient.numel() // _SAMPLED | 1]
            samples[parameter] = picked.to(values.device, torch.float32) + samples.get(parameter, 0)
            return torch.zeros_like(gradient)

        parameters = list(trainable(self.harness.model).values())
        with contextlib.ExitStack() as stack:
            for parameter in parameters:
                stack.enter_context(parameter.register_hook(lambda gradient, own=parameter: sample(own, gradient)))
            stack.callback(self.harness.model.zero_grad)
            if values.requires_grad:
                # This also takes the place of a loss scaler's factor, at which a gradient might rightly overflow.
                values.register_hook(_upstream)
            # A strategy begins its backward pass at the output.
            self.harness.backward(values.float().sum() + 0 * output.float().sum().to(values.device))
            for parameter in parameters:
                if isinstance(parameter.grad, DTensor):  # FSDP computes with a gathered copy, which has no hook.
                    sample(parameter, parameter.grad.to_local())
        return samples


def _upstream(values: Tensor) -> Tensor:
    """Hidden states get a direction that a norm does not take out, at the size of a score's gradient."""
    weights = torch.linspace(0.5, 1.5, len(values))
    if values.ndim == 2:
        direction = torch.randn(values.shape[1], generator=torch.Generator().manual_seed(0))
        weights = weights[:, None] * direction / direction.norm()
    return weights.to(values)

"""Proves the fast forward pass against the model's own, on this hardware, and falls back where it does not hold."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from trl.trainer.utils import pad

from alignment.errors import KernelFailed, RunFailed
from alignment.models import attention_kernels, head, kernel_check
from alignment.models.dropout import noise_rates, without_noise
from alignment.models.fingerprint import digest
from alignment.models.kernel_check import Heads, relative_error
from alignment.models.memory_errors import lack_of_memory
from alignment.models.route import Route
from alignment.models.sharded import trainable
from alignment.models.speed import unwrap_adapter
from alignment.paths import cache_dir
from alignment.recipe.schema import Recipe

# Relative errors of outputs and of gradients, in fp32 and with coarser products. docs/running.md has their basis.
_TOLERANCES = {False: (1e-4, 2e-3), True: (0.12, 0.3)}
_SAMPLED = 4096  # Elements of each weight's gradient that are compared.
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


@dataclass(frozen=True)
class Outcome:
    planned: Route
    route: Route
    tried: list[dict[str, Any]]
    seconds: float = 0.0

    def to_dict(self) -> dict[str, Any]:
        return {"planned": str(self.planned), "path": str(self.route), "tried": self.tried, "seconds": self.seconds}

    @property
    def warning(self) -> str | None:
        if self.route == self.planned:
            return None
        faults = "".join(f"\n  {each['path']}: {each['reason']}" for each in self.tried if not each["passed"])
        return (
            f"The self-check rejected the planned path ({self.planned}):{faults}\n"
            f"Taking a safer path ({self.route}), which computes the same more slowly."
        )


def rounds_coarsely(recipe: Recipe, precision: str) -> bool:
    """Whether two right ways to compute a batch differ by more than fp32's rounding. 8-bit layers round by batch."""
    # `trl.tf32`, `trl.torch_compile` and NVIDIA's containers each turn this on.
    tf32 = torch.cuda.is_available() and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return precision != "fp32" or recipe.method_spec.bits == 8 or tf32


def choose_route(harness: Harness) -> Outcome:
    """Leaves the model on the fastest route that passes. Every rank must call this, and all take the same route."""
    started, check = time.monotonic(), _Check(harness)
    choices = check.choices()
    planned = Route(**{part: options[0] for part, options in choices.items()})
    with without_noise(harness.model):
        route = planned if check.passes(planned) else _fastest_that_passes(check, choices)
    check.board.take(route, harness.device)
    return Outcome(planned, route, check.tried, round(time.monotonic() - started, 2))


def _fastest_that_passes(check: "_Check", choices: dict[str, list[Any]]) -> Route:
    """From the safest fast route, one part is made faster at a time. So only the part at fault is given up."""
    route = Route(**{part: options[-1] for part, options in choices.items()})
    if not check.passes(route):
        if not check.passes(Route()):
            raise RunFailed(
                "No path agrees with the model's own forward pass, not even the plain one: "
                f"{check.tried[-1]['reason']}. Run `alignment doctor`, and try hw.precision=fp32."
            )
        return Route()
    for part, options in choices.items():
        route = next(filter(check.passes, (dataclasses.replace(route, **{part: option}) for option in options)))
    return route


class _Check:
    def __init__(self, harness: Harness) -> None:
        self.harness, self.model = harness, unwrap_adapter(harness.model)
        self.board, self.has_head = self.model.switchboard, self.model.get_output_embeddings() is not None
        self.heads = Heads.of(self.model.config, self.model.training and _has_dropout(self.model))
        self.tried: list[dict[str, Any]] = []
        self._faults: dict[Route | str, str | None] = {}  # Of routes, and of single kernels by name.
        self._figures: dict[str, float] = {}
        with without_noise(harness.model):
            self._expected = self._run(None)  # An error here is the model's own, and no kernel's.

    def choices(self) -> dict[str, list[Any]]:
        """Each part's options that every rank has, fastest first."""
        device, heads, board = self.harness.device, self.heads, self.board
        own: dict[str, list[Any]] = {
            "attention": attention_kernels.usable_kernels(
                device, self.harness.dtype, heads.width, heads.options, board.flash
            ),
            "head": [*head.usable_heads(device)] if self.has_head else [None],
            "fused_layers": [True] * board.may_fuse + [False],
            "hub_kernels": [True] * board.has_hub_kernels(device) + [False],
        }
        everyone = self.harness.gather(own)
        return {part: [each for each in own[part] if all(each in other[part] for other in everyone)] for part in own}

    def passes(self, route: Route) -> bool:
        if route not in self._faults:
            self._figures = {}
            trial = functools.partial(self._model_fault, route)
            fault = self._kernel_fault(route) or self._attempt(str(route), trial, self.harness.sharding)
            self._faults[route] = fault
            self.tried.append({"path": str(route), "passed": not fault, "reason": fault, **self._figures})
        return not self._faults[route]

    def _kernel_fault(self, route: Route) -> str | None:
        where = (self.harness.device, self.harness.dtype, self.harness.coarse)
        capped = bool(getattr(self.model.config, "final_logit_softcapping", None))
        trials: dict[str, Callable[[], str | None]] = {}
        if kernel := route.attention:
            trials[f"{kernel} attention"] = lambda: kernel_check.attention_fault(kernel, self.heads, *where)
        if scorer := route.head:
            trials[f"the {scorer} head"] = lambda: kernel_check.head_fault(scorer, capped, *where)
        for name, trial in trials.items():
            if name not in self._faults:
                with torch.enable_grad():
                    self._faults[name] = self._attempt(f"{name} kernel", trial)
            if self._faults[name]:
                return f"{name} fails on its own: {self._faults[name]}"
        return None

    def _attempt(self, name: str, trial: Callable[[], str | None], sharding: str = "") -> str | None:
        """The first fault that any rank finds. An error that this process cannot outlive is noted for the next one."""
        device = self.harness.device
        gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        note = cache_dir("crashes") / digest([name, gpu, torch.__version__, self.model.config.model_type, sharding])
        if any(self.harness.gather(note.exists())):
            return f"it crashed here before; delete {note} to try it again"
        try:
            fault = trial()
            _wait_for(device)
        except Exception as error:  # Kernels raise anything, from a missing compiler to an unknown GPU.
            if lack_of_memory(error) or isinstance(error, torch.distributed.DistError):
                raise
            fault = f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"
            if sharding and name == str(Route()):
                raise  # Nothing safer is left.
            if sharding or not _is_usable(device):
                raise _crash(note, name, fault) from None
        return next(filter(None, self.harness.gather(fault)), None)

    def _model_fault(self, route: Route) -> str | None:
        found = self._run(route)
        if not all(each.isfinite().all() for each in self._expected):
            return None  # The model itself overflows, which the guards report with its cure.
        for name, ours, own, tolerance in zip(
            ("outputs", "gradients"), found, self._expected, _TOLERANCES[self.harness.coarse], strict=True
        ):
            error = relative_error(ours, own)
            if not error <= tolerance:
                return f"its {name} differ from those of the model's own forward pass by {error:.2g}"
            self._figures[f"error_of_{name}"] = float(f"{error:.3g}")
        return None

    def _run(self, route: Route | None) -> tuple[Tensor, Tensor]:
        """Outputs and sampled gradients of a few short rows: by `route`, or else from the model's own logits."""
        harness = self.harness
        self.board.take(route or Route(), harness.device)
        inputs = _rows(harness.tokenizer, harness.device)
        ids, attended = inputs["input_ids"], inputs["attention_mask"].bool()
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(harness.backward is not None))
            stack.enter_context(attention_kernels.without_cudnn())
            if not self.has_head:
                # A few pooled scores may all lie near 0, so every token's score is compared.
                scores: list[Tensor] = []
                stack.enter_context(self.model.score.register_forward_hook(lambda *call: scores.append(call[-1])))
                output = harness.forward(**inputs).logits
                values = scores[0].to(ids.device)[attended]
            elif route:
                scored = harness.forward(**inputs, labels=ids.masked_fill(~attended, -100), fused_lm_head=True)
                output = values = scored.log_probs.to(ids.device)[attended[:, 1:]]
            else:
                log_probs = harness.forward(**inputs).logits[:, :-1].to(ids.device).float().log_softmax(-1)
                output = values = log_probs.gather(2, ids[:, 1:, None]).squeeze(2)[attended[:, 1:]]
            return values.detach().float().flatten(), self._gradients(output)

    def _gradients(self, output: Tensor) -> Tensor:
        """The strategy is handed zeros in their place, so that nothing reaches the first step."""
        parameters = list(trainable(self.harness.model).values()) if self.harness.backward else []
        samples = dict.fromkeys(parameters, 0)

        def sample(parameter: Tensor, gradient: Tensor) -> Tensor:
            picked = gradient.flatten()[:: gradient.numel() // _SAMPLED | 1]
            samples[parameter] += picked.to(output.device, torch.float32)
            return torch.zeros_like(gradient)

        with contextlib.ExitStack() as stack:
            for parameter in parameters:
                stack.enter_context(parameter.register_hook(lambda gradient, own=parameter: sample(own, gradient)))
            if self.harness.backward:
                stack.callback(self.harness.model.zero_grad)
                # This also takes the place of a loss scaler's factor, at which a gradient might rightly overflow.
                output.register_hook(lambda given: torch.linspace(0.5, 1.5, given.numel()).to(given).view_as(given))
                self.harness.backward(output.sum())
            for parameter in parameters:
                if isinstance(parameter.grad, DTensor):  # FSDP computes with a gathered copy, which has no hook.
                    sample(parameter, parameter.grad.to_local())
        found = [each for each in samples.values() if isinstance(each, Tensor)]
        return torch.cat([output.new_zeros(1, dtype=torch.float32), *found])


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _is_usable(device: torch.device) -> bool:
    """After an illegal access, every call to the GPU fails."""
    try:
        _wait_for(device)
    except RuntimeError:
        return False
    return True


def _crash(note: Path, name: str, fault: str) -> RunFailed:
    crashed = f"The self-check of {name} crashed ({fault})."
    try:
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(f"{name}: {fault}\n")
    except OSError:
        return RunFailed(f"{crashed} Add hw.share_prefixes=false to go without it.")
    return KernelFailed(f"{crashed} {KernelFailed.CURE}")


def _has_dropout(model: nn.Module) -> bool:
    return any("att" in name and "lora" not in name for name in noise_rates(model))


def _rows(tokenizer: Any, device: torch.device) -> dict[str, Any]:
    """Two that share a prefix and one that shares only its first token, all of different lengths."""
    ids = (tokenizer(_TEXT)["input_ids"] * 48)[:48]
    rows = [torch.tensor(row) for row in (ids[:26], ids[:14] + ids[26:36], ids[:1] + ids[36:])]
    return {
        "input_ids": pad(rows, padding_value=tokenizer.pad_token_id).to(device),
        "attention_mask": pad([torch.ones_like(row) for row in rows]).to(device),
        "use_cache": False,
    }

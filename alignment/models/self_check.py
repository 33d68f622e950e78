"""Proves the fast forward pass against the model's own, on this hardware, and falls back where it does not hold."""

import dataclasses
import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from alignment.errors import KernelFailed, RunFailed, UserError
from alignment.models import attention_kernels, head, kernel_check, recurrent
from alignment.models.attention_interface import Requests, Unserved
from alignment.models.attention_kernels import Options
from alignment.models.cross_attention import cross_attends
from alignment.models.dropout import noise_rates, without_noise
from alignment.models.experts import stacks
from alignment.models.fingerprint import digest
from alignment.models.grouped import Groups
from alignment.models.kernel_check import relative_error
from alignment.models.memory_errors import lack_of_memory
from alignment.models.probes import fixed_routing
from alignment.models.route import Route
from alignment.models.trials import Harness as Harness
from alignment.models.trials import Result, Trials
from alignment.models.vision import eyes_of
from alignment.paths import cache_dir
from alignment.recipe.schema import Recipe

# Relative errors of outputs and of gradients, in fp32 and with coarser products. docs/running.md has their basis.
_TOLERANCES = {False: (1e-4, 2e-3), True: (0.12, 0.3)}
_SAFEST = Route(head="logits")


@dataclass(frozen=True)
class Outcome:
    planned: Route
    route: Route
    tried: list[dict[str, Any]]
    seconds: float = 0.0
    experts_fault: str | None = None  # Why torch's grouped kernel is not used.

    def to_dict(self) -> dict[str, Any]:
        paths = {"planned": str(self.planned), "path": str(self.route), "shares_prefixes": not self.route.is_plain}
        experts = {"experts_fault": self.experts_fault} if self.experts_fault else {}
        return paths | experts | {"tried": self.tried, "seconds": self.seconds}

    @property
    def warning(self) -> str | None:
        experts = self.experts_fault and (
            f"The self-check rejected the grouped kernel for experts ({self.experts_fault}). They run one at a time."
        )
        return "\n".join(filter(None, (experts, self._change_of_path))) or None

    @property
    def _change_of_path(self) -> str | None:
        if self.route == self.planned:
            return None
        paths = {each["reason"]: each["path"] for each in reversed(self.tried) if not each["passed"]}
        faults = "".join(f"\n  {path}: {reason}" for reason, path in reversed(paths.items()))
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
    """Leaves the model on the fastest route that passes. Every rank must call this, and all take the same route.

    A model that `accelerate_model` has not seen can only take a plain one, which is checked too.
    """
    started = time.monotonic()
    dropout = harness.model.training and _has_dropout(harness.model)
    with without_noise(harness.model), fixed_routing(harness.model), torch.compiler.set_stance("force_eager"):
        check = _Check(harness, dropout)
        choices = check.choices()
        planned = Route(**{part: options[0] for part, options in choices.items()})
        route = planned if check.passes(planned) else _fastest_that_passes(check, choices)
        if route.is_plain:
            check.refuse_if_padding_matters()
        if harness.pack and (fault := check.packing_fault(route)):
            raise UserError(
                f"This model cannot keep packed rows apart on the path that it takes ({route}): {fault}. "
                "Set train.packing=false."
            )
    check.take(route)
    check.model.trial_text = check.trials.rows[0]  # For the sampler's own check, which has no tokenizer.
    return Outcome(planned, route, check.tried, round(time.monotonic() - started, 2), check.experts_fault)


def _fastest_that_passes(check: "_Check", choices: dict[str, list[Any]]) -> Route:
    """From the safest fast route, one part is made faster at a time. So only the part at fault is given up."""
    route = Route(**{part: options[-1] for part, options in choices.items()})
    if not check.passes(route):
        for plain in (Route(head=each) for each in (None, *check.scorers)):
            if check.passes(plain):
                return plain
        raise RunFailed(
            "No path agrees with the model's own forward pass, not even the plain one: "
            f"{check.tried[-1]['reason']}. Run `alignment doctor`, and try hw.precision=fp32."
        )
    for part, options in choices.items():
        route = next(filter(check.passes, (dataclasses.replace(route, **{part: option}) for option in options)))
    return route


class _Check:
    def __init__(self, harness: Harness, dropout: bool) -> None:
        self.harness, self.trials = harness, Trials(harness)
        self.model, self.has_head = self.trials.model, self.trials.head is not None
        self.scorers: list[Any] = [*head.usable_heads(harness.device), "logits"] if self.has_head else [None]
        self.board: Any = getattr(self.model, "switchboard", None)
        self.tried: list[dict[str, Any]] = []
        self._faults: dict[Route | str, str | None] = {}  # Of routes, and of single kernels by name.
        self._figures: dict[str, float] = {}
        self.experts_fault = self._settle_experts() if stacks(self.model) else None
        self.take(Route())
        self._expected = self.trials.result(None)  # An error here is the model's own, and no kernel's.
        self._on_image = self.trials.on_image(own=True) if eyes_of(self.model) else None
        limit = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        requests = Requests(harness.longest or max(limit or 0, 1 << 15))
        self._unserved = self.board and self._attempt("attention", lambda: self._ask(requests), harness.sharding)
        self.heads = {kernel_check.trial_heads(each, requests.windowed, dropout): None for each in requests.heads}

    def _settle_experts(self) -> str | None:
        """Every path multiplies by stacked experts in our way, so that product is held to its formula."""
        harness = self.harness
        trial = torch.enable_grad()(lambda: kernel_check.experts_fault(harness.device, harness.dtype, harness.coarse))
        Groups.may_use_kernel = True
        if fault := self._attempt("grouped experts kernel", trial):
            Groups.may_use_kernel = False
            if again := self._attempt("experts one at a time", trial):
                raise RunFailed(
                    f"The product by experts is wrong here ({again}). Run `alignment doctor`, and try "
                    "hw.precision=fp32."
                )
        return fault

    def _ask(self, requests: Requests) -> str | None:
        self.board.use_own_attention(False)
        self.trials.ask(requests)
        if not (requests.heads or requests.unserved or recurrent.mixers(self.model)):
            return "none of its layers uses transformers' attention interface"
        return next(iter(requests.unserved), None)

    def take(self, route: Route) -> None:
        if self.board:
            self.board.take(route, self.harness.device)
        self.model.chosen_route = route

    def choices(self) -> dict[str, list[Any]]:
        """Each part's options that every rank has, fastest first."""
        device, dtype, board = self.harness.device, self.harness.dtype, self.board
        if board is None:
            # TRL's head knows one table, and would leave the tokens of a second one out of the softmax.
            return {"head": ["logits" if self.has_head and cross_attends(self.model) else None]}
        # A layer that the route's kernel does not serve takes the next that does.
        layers = [(each.kernel_width, each.options) for each in self.heads]
        if self._unserved and not layers:  # The plan still was a fast path, and the run says why it is not taken.
            layers = [(8, Options(1.0))]
        usable = {
            name for layer in layers for name in attention_kernels.usable_kernels(device, dtype, *layer, board.flash)
        }
        own: dict[str, list[Any]] = {
            "attention": [name for name in (*attention_kernels.GPU_KERNELS, "blocks") if name in usable] or [None],
            "recurrent": [*recurrent.usable_kernels(self.model, device)] or [None],
            "head": self.scorers,
            "fused_layers": [True] * board.may_fuse + [False],
            "hub_kernels": [True] * board.has_hub_kernels(device) + [False],
        }
        everyone = self.harness.gather(own)
        return {part: [each for each in own[part] if all(each in other[part] for other in everyone)] for part in own}

    def passes(self, route: Route) -> bool:
        if route not in self._faults:
            self._figures = {}
            trial = functools.partial(self._model_fault, route)
            fault = self._known_fault(route) or self._kernel_fault(route)
            self._faults[route] = fault = fault or self._attempt(str(route), trial, self.harness.sharding)
            self.tried.append({"path": str(route), "passed": not fault, "reason": fault, **self._figures})
        return not self._faults[route]

    def refuse_if_padding_matters(self) -> None:
        """The plain path has only been held to the same padded pass. A fast one that agrees computes no padding."""
        self.take(Route())
        alone = self.trials.alone()
        error = relative_error(self._expected.outputs[-len(alone) :], alone)
        if any(self.harness.gather(error > _TOLERANCES[self.harness.coarse][0])):
            raise UserError(
                f"This model computes a row differently when it is padded on the right (by {error:.2g}), so it cannot "
                "be trained or scored in batches. Choose another model."
            )

    def packing_fault(self, route: Route) -> str | None:
        if route.is_plain and eyes_of(self.model):
            # In a packed row, transformers looks for Gemma's images at their places in the row's first document.
            return "packed rows with images need the fast path"
        return self._attempt(
            f"{route} on packed rows", lambda: self._model_fault(route, packed=True), self.harness.sharding
        )

    def _known_fault(self, route: Route) -> str | None:
        if self._unserved and not route.is_plain:
            return self._unserved
        if route.head != "logits" and not all(self.harness.gather(self.trials.has_usual_logits)):
            return "its logits are not its head's output, scaled and capped as its config says"
        if self.has_head and not route.head and not head.trl_knows_cap(self.model.config):
            return "TRL's head would leave out the soft cap of its logits"
        return None

    def _kernel_fault(self, route: Route) -> str | None:
        where = (self.harness.device, self.harness.dtype, self.harness.coarse)
        capped = bool(head.scale_and_cap(self.model.config)[1])
        biased = getattr(self.trials.head, "bias", None) is not None
        trials: dict[str, Callable[[], str | None]] = {}
        if kernel := route.attention:
            faults = (kernel_check.attention_fault(kernel, heads, *where) for heads in self.heads)
            trials[f"{kernel} attention"] = lambda: next(filter(None, faults), None)
        if (scorer := route.head) and scorer != "logits":
            trials[f"the {scorer} head"] = lambda: kernel_check.head_fault(scorer, capped, *where, biased)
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
            if lack_of_memory(error) or isinstance(error, torch.distributed.DistError | UserError):
                raise
            kind = "" if isinstance(error, Unserved) else f"{type(error).__name__}: "
            fault = kind + next(iter(str(error).strip().splitlines()), "")
            if sharding and name == str(_SAFEST if self.has_head else Route()):
                raise  # Nothing safer is left.
            if sharding or not _is_usable(device):
                raise _crash(note, name, fault) from None
        return next(filter(None, self.harness.gather(fault)), None)

    def _model_fault(self, route: Route, packed: bool = False) -> str | None:
        self.take(route)
        found, leak = self.trials.result(route, packed), None
        # On padded rows the plain path is the model itself. A reward model may look ahead, and evaluation is too late.
        is_own = route.is_plain and not packed
        if not is_own or (self.has_head and self.harness.model.training):
            leak = self.trials.leak(route, packed)
        if is_own and any(self.harness.gather(leak)):
            raise UserError(
                "This is not a causal language model: its tokens attend to later ones, so it would see the tokens that "
                "it is trained to predict. Choose a decoder, or correct is_decoder or is_causal in its config.json."
            )
        # Ranks may meet in a forward pass, so none leaves this one out because of what it has found.
        on_image = None if packed else self._image_difference()
        return leak or self._difference(found) or on_image

    def _image_difference(self) -> str | None:
        if self._on_image is None:
            return None
        error = relative_error(self.trials.on_image(own=False)[-len(self._on_image) :], self._on_image)
        if not self._on_image.isfinite().all():
            return None
        if not error <= _TOLERANCES[self.harness.coarse][0]:
            return f"with an image, its outputs differ from those of the model's own forward pass by {error:.2g}"
        self._figures["error_with_an_image"] = float(f"{error:.3g}")
        return None

    def _difference(self, found: Result) -> str | None:
        own = self._expected
        weights = {**found.gradients, **own.gradients}
        gradients = [
            torch.cat(
                [own.outputs[:0], *(each.gradients.get(name, torch.zeros_like(weights[name])) for name in weights)]
            )
            for each in (found, own)
        ]
        pairs = {"outputs": (found.outputs, own.outputs), "gradients": gradients}
        for (name, (ours, expected)), tolerance in zip(pairs.items(), _TOLERANCES[self.harness.coarse], strict=True):
            if not expected.isfinite().all():
                return None  # The model itself overflows, which the guards report with its cure.
            if not (error := relative_error(ours, expected)) <= tolerance:
                return f"its {name} differ from those of the model's own forward pass by {error:.2g}"
            self._figures[f"error_of_{name}"] = float(f"{error:.3g}")
        return None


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

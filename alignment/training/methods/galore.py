"""GaLore (Zhao et al., 2024): galore-torch's optimizers, given one weight at a time.

They keep their state in the dtype of the weight and round each update to it, and in half precision that loses most of
both. So they work on an fp32 stand-in, which is then rounded stochastically into the weight.
"""

import functools
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from galore_torch import GaLoreAdafactor, GaLoreAdamW, GaLoreAdamW8bit
from galore_torch.galore_projector import GaLoreProjector
from torch import Tensor, nn
from tqdm import tqdm

from alignment.errors import UserError
from alignment.methods.galore import EXPERTS_REFUSAL, GALORE_OPTIMIZERS, UPDATE_BLOCK
from alignment.models.layers import decoder_layers
from alignment.models.sharded import trainable
from alignment.planning.weights import matching
from alignment.recipe.schema import Recipe
from alignment.training import ranks, trl_private
from alignment.training.methods.noise import Noise
from alignment.training.trainer import StepTrainer

# Of the randomized SVD, as Halko, Martinsson and Tropp (2011) advise.
_OVERSAMPLING, _POWER_ITERATIONS = 10, 2


def projected_matrices(model: nn.Module, recipe: Recipe) -> set[Tensor]:
    named = list(model.named_parameters(remove_duplicate=False))
    if any("expert" in name and parameter.ndim > 2 for name, parameter in named):
        raise UserError(EXPERTS_REFUSAL)
    matrices = {name: parameter for name, parameter in named if parameter.ndim == 2}
    if recipe.galore.targets:
        names = matching(matrices, recipe.galore.targets, "galore.targets", recipe.smoke)
    else:
        layers = tuple(f"{name}." for name in decoder_layers(model))
        names = {name for name in matrices if name.startswith(layers)}
    if not names:
        raise UserError("This architecture keeps no list of layers with matrices to project. Name galore.targets.")
    return {matrices[name] for name in names}


def library_optimizer(form: str, args: Any) -> torch.optim.Optimizer:
    nothing, adam = [torch.zeros(1)], {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    if form == "adafactor":
        return GaLoreAdafactor(nothing, lr=args.learning_rate, scale_parameter=False, relative_step=False)
    if form == "adamw":
        return GaLoreAdamW(nothing, lr=args.learning_rate, no_deprecation_warning=True, **adam)
    optimizer = GaLoreAdamW8bit(nothing, lr=args.learning_rate, **adam)
    trl_private.mend_galore_8bit(optimizer)
    return optimizer


class _Projector(GaLoreProjector):
    def __init__(self, recipe: Recipe, step: int, done: Callable[[], None]) -> None:
        settings = recipe.galore
        super().__init__(settings.rank, update_proj_gap=settings.update_gap, scale=settings.scale)
        self.randomized, self.seed, self.done = settings.svd == "randomized", (recipe.train.seed, step), done

    def get_orthogonal_matrix(self, weights: Tensor, rank: int, type: str) -> Tensor:
        # An SVD would raise on a gradient that is not finite, before the guards could say what to do about it.
        gradient = weights.nan_to_num_(0, 0, 0)
        if self.randomized:
            with torch.random.fork_rng([gradient.device] if gradient.is_cuda else []):
                torch.manual_seed(hash(self.seed) % 2**63)
                left, _, right = torch.svd_lowrank(
                    gradient, min(rank + _OVERSAMPLING, *gradient.shape), _POWER_ITERATIONS
                )
            basis = left[:, :rank] if type == "left" else right[:, :rank].T
        else:
            basis = super().get_orthogonal_matrix(gradient, rank, type)
        # As a view it would keep the whole factor alive.
        basis = basis.clone(memory_format=torch.contiguous_format)
        if ranks.world_size() > 1:
            dist.broadcast(basis, 0)  # Unlike GPUs may disagree on a singular vector's sign.
        self.done()
        return basis


class Galore(torch.optim.Optimizer):
    """Its state is tensors and numbers only: the library's, with a projection's matrix in place of its projector."""

    def __init__(self, groups: list[dict[str, Any]], trainer: StepTrainer) -> None:
        self.recipe, self.trainer = trainer.recipe, trainer
        self.form = GALORE_OPTIMIZERS[self.recipe.train.optimizer]
        self.library = library_optimizer(self.form, trainer.args)
        super().__init__(groups, dict(self.library.defaults))
        self.projected = projected_matrices(trainer.model, self.recipe)
        self.numbers = {parameter: number for number, parameter in enumerate(trainable(trainer.model).values())}
        self.norms: list[Tensor] = []  # Of the gradients that were dropped as they arrived.
        self._noise: Noise | None = None
        self._bar: Any = None
        self._began = 0.0

    def update_as_gradients_arrive(self, ends_step: Callable[[], bool]) -> None:
        """The layer-wise form. It is the same update, since the backward pass is then through with the weight."""

        def arrived(group: dict[str, Any], parameter: Tensor) -> None:
            if ends_step():
                self.norms.append(torch.linalg.vector_norm(parameter.grad, dtype=torch.float32))
                self.update(parameter, group)
            parameter.grad = None

        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.register_post_accumulate_grad_hook(functools.partial(arrived, group))

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self.update(parameter, group)
        self._noise = None
        if self._bar is not None:
            self._bar.close()
            self._bar = None
            if self.trainer.state.global_step == 0:
                gap, seconds = self.recipe.galore.update_gap, time.monotonic() - self._began
                ranks.say(f"GaLore: the projections took {seconds:.0f} s, and are renewed every {gap} steps.")

    @torch.no_grad()
    def update(self, parameter: Tensor, group: dict[str, Any]) -> None:
        assert parameter.grad is not None
        step, state = self.trainer.state.global_step, self.state[parameter]
        self._noise = self._noise or Noise(self.recipe.train.seed, step, sum(each.numel() for each in self.numbers))
        weight = parameter.data = parameter.data.contiguous()
        store = functools.partial(self._noise.round_into, self.numbers[parameter], weight)
        if parameter in self.projected:
            state["projector"] = projector = _Projector(self.recipe, step, lambda: self._bar.update())
            projector.ortho_matrix = state.get("basis")
            if state.get("step", 0) % projector.update_proj_gap == 0:
                self._show_progress(step, weight.device)
            store(self._library_step(weight, parameter.grad, state, group | {"rank": projector.rank}))
            state["basis"] = state.pop("projector").ortho_matrix
        elif self.form == "adafactor":
            store(self._library_step(weight, parameter.grad, state, group))
        else:
            # Adam treats each element alone, so an embedding needs no stand-in of its full size.
            for start in range(0, weight.numel(), UPDATE_BLOCK):
                part, gradient = (each.reshape(-1)[start : start + UPDATE_BLOCK] for each in (weight, parameter.grad))
                store(self._library_step(part, gradient, state.setdefault(f"from {start}", {}), group), start)

    def _library_step(self, weight: Tensor, gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> Tensor:
        """The updated weight, in fp32."""
        wide = weight.detach().float()
        wide.grad = gradient.float()
        trl_private.step_one_weight(self.library, wide, group, state)
        return wide.data

    def _show_progress(self, step: int, device: torch.device) -> None:
        if self._bar is None:
            settings, count = self.recipe.galore, len(self.projected)
            if step == 0:
                faster = " galore.svd=randomized is faster." if settings.svd == "exact" else ""
                ranks.say(f"\nGaLore: projecting {count} matrices by {settings.svd} SVD on {device}.{faster}")
            self._bar = tqdm(desc="projections", total=count, unit="matrix", leave=False, disable=not ranks.is_main())
            self._began = time.monotonic()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """torch's own would round the state to each weight's dtype."""

        def placed(value: Any, device: torch.device) -> Any:
            if isinstance(value, dict):
                return {name: placed(inner, device) for name, inner in value.items()}
            return value.to(device) if isinstance(value, Tensor) else value

        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        own = {
            parameters[index]: placed(state, parameters[index].device) for index, state in state_dict["state"].items()
        }
        self.state = defaultdict(dict, own)


class GaloreSteps(StepTrainer):
    def create_optimizer(self, model: Any = None) -> Any:
        self.optimizer = self.galore = Galore(self.decay_groups(), self)
        if self.recipe.galore.layerwise:
            # A trial micro-batch is not the end of a step.
            self.galore.update_as_gradients_arrive(lambda: self.accelerator.sync_gradients)
        return self.galore

    def room_for_state(self) -> list[Tensor]:
        return [torch.empty(int(self.plan.memory_gib["optimizer"] * 2**30), dtype=torch.uint8, device=self.args.device)]

    def step_metrics(self) -> dict[str, float]:
        norms, self.galore.norms = self.galore.norms, []
        return super().step_metrics() | ({"grad_norm": float(torch.stack(norms).norm())} if norms else {})

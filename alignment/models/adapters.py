"""A LoRA adapter as plain tensors: read from a PEFT folder, frozen under a new one, joined with it, written back.

Two LoRA updates add up to one whose rank is the sum of theirs. So a chain of any length is stored exactly as a single
PEFT adapter on the original base, which any PEFT loader applies whole.

That holds for DoRA too. It makes the matrix G(W + U), where U is a LoRA update and the diagonal G holds each row's
gain: its magnitude over its norm. A later update V gives G(W + U + V/G), and a later DoRA only changes the gains again.
"""

import json
import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from peft import LoraConfig
from peft.utils.other import get_pattern_key
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from alignment.errors import UserError
from alignment.hub import fetch
from alignment.models import parameter_targets
from alignment.models.architecture import idle_weights, name_in_whole
from alignment.models.experts import as_layer, stacks
from alignment.models.row_norms import TINY, row_norms
from alignment.models.sharded import editing, full_shape
from alignment.recipe.targets import DORA_WITH_EXPERTS

WEIGHTS_FILE = "adapter_model.safetensors"
MAGNITUDES = ".lora_magnitude_vector"
_PREFIX = "base_model.model."
_ROWS = ".token_adapter.trainable_tokens_delta"
_HEADS = ("score", "lm_head")
_UNSUPPORTED = ("lora_bias", "layer_replication", "alora_invocation_tokens")


@dataclass
class Adapter:
    """Keys are module names in the model without PEFT's wrapper.

    Factors with a third side, for the experts, are those of a parameter and go by its name: see `parameter_targets`.
    """

    factors: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)  # A [r, in], and B [out, r] with its scale.
    rows: dict[str, dict[int, Tensor]] = field(default_factory=dict)  # Embedding and head rows, by token id.
    weights: dict[str, Tensor] = field(default_factory=dict)  # Whole parameters by name, such as a reward head.
    magnitudes: dict[str, Tensor] = field(default_factory=dict)  # DoRA's, [out]: for every factor, or for none.
    gains: dict[str, Tensor] = field(default_factory=dict)  # What `measure` makes of them on one base.
    # A file's config, if it has target_parameters. Its factors are then as stored, until `for_model` places them.
    unplaced: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor], config: dict[str, Any]) -> "Adapter":
        """From tensors named as in a PEFT file, or as a PeftModel names its parameters."""
        adapter = cls(unplaced=config if config.get("target_parameters") else {})
        named = {_plain_name(name): tensor for name, tensor in tensors.items()}
        for name, tensor in named.items():
            if name.endswith(".lora_A.weight"):
                module = name.removesuffix(".lora_A.weight")
                up = named[f"{module}.lora_B.weight"].float()
                scale = 1 if adapter.unplaced else _scale(config, module, rank=up.shape[-1])
                adapter.factors[module] = (tensor.float(), up * scale)
            elif name.endswith(_ROWS):
                module, ids = name.removesuffix(_ROWS), config["trainable_token_indices"]
                if isinstance(ids, dict):
                    ids = next(value for key, value in ids.items() if module.endswith(key))
                adapter.rows[module] = dict(zip(ids, tensor, strict=True))
            elif name.endswith((MAGNITUDES, f"{MAGNITUDES}.weight")):
                adapter.magnitudes[name.rpartition(MAGNITUDES)[0]] = tensor.float().flatten()
            elif not name.endswith(".lora_B.weight"):
                adapter.weights[name] = tensor
        for module, (_, up) in adapter.factors.items():
            if len(adapter.magnitudes.get(module, ())) != len(up) * bool(config.get("use_dora")):
                raise ValueError(f"the magnitudes of {module} do not go with use_dora={config.get('use_dora')}")
        return adapter

    @classmethod
    def read(cls, source: str, revision: str | None = None) -> "Adapter":
        config_file, weights_file = (fetch(source, name, revision) for name in ("adapter_config.json", WEIGHTS_FILE))
        if config_file is None or weights_file is None:
            raise UserError(f"'{source}' has no {WEIGHTS_FILE}. Pickled weights are not loaded; convert them first.")
        try:
            config = json.loads(config_file.read_text(encoding="utf-8-sig"))
            adapter = cls.from_tensors(load_file(weights_file), config)
        except (OSError, SafetensorError, ValueError, KeyError, TypeError, StopIteration) as error:
            raise UserError(
                f"The adapter in '{source}' is damaged, or does not match its adapter_config.json ({error}). Restore "
                "or download it again."
            ) from None
        unusual = any(config.get(name) for name in _UNSUPPORTED) or any("lora_" in name for name in adapter.weights)
        # PiSSA and its kin change the base weights when PEFT loads them.
        changes_base = config.get("init_lora_weights", True) not in (True, False, "gaussian", "eva", "orthogonal")
        if config.get("peft_type") != "LORA" or unusual or changes_base or "lm_head" in adapter.factors:
            raise UserError(
                f"The adapter in '{source}' is not LoRA or DoRA on the inner linear layers, so it cannot stay under a "
                "new one. Merge it with peft's merge_and_unload, and start from the result."
            )
        return adapter

    def for_model(self, model: nn.Module) -> "Adapter":
        """Without the other task's head, and checked against the model's layers."""
        modules = dict(model.named_modules())

        def belongs(name: str) -> bool:
            return name.split(".")[0] not in _HEADS or name.split(".")[0] in modules

        kept = Adapter(*({k: v for k, v in part.items() if belongs(k)} for part in vars(self._placed(model)).values()))
        layers = {name: pair for name, pair in kept.factors.items() if pair[0].ndim == 2}
        for name in (*layers, *kept.rows, *(name.rpartition(".")[0] for name in kept.weights)):
            if name not in modules:
                raise UserError(f"The starting adapter changes '{name}', which its base model lacks. Check its base.")
        shapes = [
            *((name, [len(up), down.shape[1]], _features(modules[name])) for name, (down, up) in layers.items()),
            *(
                (name, [*up.shape[:2], down.shape[2]], parameter_targets.sides(model, name))
                for name, (down, up) in kept.factors.items()
                if name not in layers
            ),
            *((name, list(value.shape), _parameter_shape(model, name)) for name, value in kept.weights.items()),
        ]
        for name, needed, found in shapes:
            if needed != found:
                raise UserError(
                    f"The starting adapter needs '{name}' to have the shape {needed}, and in its base model that is "
                    f"{found}. Check base_model_name_or_path in its adapter_config.json."
                )
        for name, rows in kept.rows.items():
            count, width = full_shape(modules[name].weight)
            if max(rows) >= count or {len(row) for row in rows.values()} != {width}:
                raise UserError(
                    f"The starting adapter has rows that do not fit '{name}'. Check its base and its tokenizer."
                )
        return kept

    def _placed(self, model: nn.Module) -> "Adapter":
        if not (config := self.unplaced):
            return self
        targets = [name_in_whole(model, name) for name in config["target_parameters"]]
        factors = parameter_targets.from_wrappers(self.factors, targets, model)
        scaled = {name: (down, up * _scale(config, name, up.shape[-1])) for name, (down, up) in factors.items()}
        return replace(self, factors=parameter_targets.in_declared_order(scaled, model), unplaced={})

    def measure(self, model: nn.Module, from_main: bool = False) -> None:
        """Finds the gains on this base, which DoRA needs to stay frozen. Plain LoRA becomes the DoRA that equals it."""
        for name, factors in self.factors.items():
            if factors[0].ndim == 3:
                raise UserError(
                    f"The starting adapter changes {name}, and {DORA_WITH_EXPERTS}. Use lora.use_dora=false, or start "
                    "from its run's `alignment export`."
                )
            norms = row_norms(model.get_submodule(name), factors, from_main)
            gains = self.magnitudes.setdefault(name, norms) / norms
            self.gains[name] = gains.where(gains.abs() > TINY, TINY)

    def attach(self, model: nn.Module, merge: bool, dtype: torch.dtype = torch.float32) -> None:
        """Make `model` this adapter's policy: by adding into its weights, or by a frozen term beside them.

        The term is held in `dtype`, that of the arithmetic, since ZeRO and FSDP have no autocast to cast it down.
        """
        stacked = stacks(model)
        for name, (down, up) in self.factors.items():
            # Any other parameter is one that is never quantized, and PEFT too adds the update to its values.
            if down.ndim == 3 and (merge or name not in stacked):
                _add_to_parameter(model, name, down, up)
                continue
            layer = as_layer(model, name) if name in stacked else model.get_submodule(name)
            if merge:
                with editing(layer.weight):
                    weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
                    merged = (up @ down).to(weight.device).add_(weight)
                    if name in self.magnitudes:
                        merged *= (self.magnitudes[name].to(merged) / merged.norm(dim=1).clamp(min=TINY))[:, None]
                    weight.copy_(merged)
            else:
                # Buffers, not parameters: no optimizer, sharding or saved file ever sees them.
                device = torch.device("cpu") if layer.weight.is_meta else layer.weight.device
                layer.register_buffer("earlier_down", down.to(device, dtype), persistent=False)
                layer.register_buffer("earlier_up", up.to(device, dtype), persistent=False)
                if name in self.magnitudes:
                    layer.earlier_norms = self.magnitudes[name].abs().clamp(min=TINY)
                    if (excess := self.gains[name] - 1).any():  # Half precision would round a gain near 1 to 1.
                        layer.register_buffer("earlier_excess", excess.to(device, dtype), persistent=False)
                if name not in stacked:
                    layer.register_forward_hook(_add_earlier)
        self._untie(model)
        for name, value in self.weights.items():
            with editing(parameter := model.get_parameter(name)):
                parameter.copy_(value)
        for name, rows in self.rows.items():
            with editing(weight := model.get_submodule(name).weight):
                weight[list(rows)] = torch.stack(list(rows.values())).to(weight)

    def _untie(self, model: nn.Module) -> None:
        """PEFT trains a saved module as a copy, apart from the weight that it was tied to."""
        head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
        if head is None or head.weight is not embedding.weight:
            return
        tied = [value for name, value in self.weights.items() if model.get_parameter(name) is head.weight]
        if len(tied) == 1 or (tied and not torch.equal(*tied)):
            head.weight = nn.Parameter(head.weight.detach().clone())
            model.config.tie_word_embeddings = False

    def then(self, later: "Adapter", model: Any = None) -> "Adapter":
        """One adapter that does what this one and `later` do together.

        If either is DoRA, this one must have been measured. Plain LoRA after DoRA also needs `model`, which holds
        `later` on whole base weights. Adapters on experts need it for the order of its parameters.
        """
        factors, magnitudes = {**self.factors, **later.factors}, dict(self.magnitudes)
        for name, (later_down, later_up) in later.factors.items():
            gains = self.gains[name] if name in self.magnitudes else torch.ones(1)
            if name in self.factors:
                down, up = self.factors[name]
                factors[name] = (torch.cat([down, later_down], -2), torch.cat([up, later_up / gains[:, None]], -1))
            if later.magnitudes:
                magnitudes[name] = gains.sign() * later.magnitudes[name]
            elif self.magnitudes:
                magnitudes[name] = gains * row_norms(model.get_submodule(name).base_layer, factors[name])
        rows = {name: self.rows.get(name, {}) | later.rows.get(name, {}) for name in {**self.rows, **later.rows}}
        weights = {**self.weights, **later.weights}
        # PEFT cannot hold both a whole matrix and some of its rows.
        for name in [name for name in rows if f"{name}.weight" in weights]:
            weights[f"{name}.weight"] = matrix = weights[f"{name}.weight"].clone()
            for token, row in rows.pop(name).items():
                matrix[token] = row
        return Adapter(parameter_targets.in_declared_order(factors, model), rows, weights, magnitudes)

    def tensors(self) -> dict[str, Tensor]:
        """As a PEFT file holds them. Ranks are padded with zeros to one value, which every server accepts."""
        rank, tensors, padded = self._rank(), dict(self.weights), {}
        for name, (down, up) in self.factors.items():
            if self.magnitudes:
                tensors[name + MAGNITUDES] = magnitudes = self.magnitudes[name]
                # PEFT would divide by the norm of a row of zeros. With no magnitude, any other row comes to the same.
                up = up.masked_fill(magnitudes.abs()[:, None] <= TINY, 1)
            padded[name] = (F.pad(down, (0, 0, 0, rank - up.shape[-1])), F.pad(up, (0, rank - up.shape[-1])))
        for name, (down, up) in parameter_targets.to_wrappers(padded).items():
            tensors[f"{name}.lora_A.weight"], tensors[f"{name}.lora_B.weight"] = down, up
        for name, rows in self.rows.items():
            tensors[f"{name}{_ROWS}"] = torch.stack([row.float() for row in rows.values()])
        return {f"{_PREFIX}{name}": tensor.contiguous() for name, tensor in tensors.items()}

    def _rank(self) -> int:
        return max(up.shape[-1] for _, up in self.factors.values())

    def write(self, folder: Path, model: nn.Module, task: str, base: str, revision: str | None) -> None:
        rank, layers = self._rank(), [name for name, (down, _) in self.factors.items() if down.ndim == 2]
        whole = {name.rpartition(".")[0] for name in self.weights}
        outer = tuple(f"{name}." for name in whole)
        LoraConfig(
            task_type=task,
            base_model_name_or_path=base,
            revision=revision,
            inference_mode=True,
            r=rank,
            lora_alpha=rank,
            use_dora=bool(self.magnitudes),
            target_modules=shortest_targets(layers, model),
            target_parameters=sorted(self.factors.keys() - layers) or None,
            fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in model.modules()),
            modules_to_save=sorted(name for name in whole if not name.startswith(outer)) or None,
            trainable_token_indices={name: list(rows) for name, rows in self.rows.items()} or None,
        ).save_pretrained(str(folder))
        save_file(self.tensors(), folder / WEIGHTS_FILE, metadata={"format": "pt"})


def lora_targets(model: nn.Module, wanted: list[str] | None) -> list[str]:
    """The text model's linear layers, or the wanted ones: the rule of runs that have `Origin.predates_experts`."""
    idle = idle_weights(model)
    layers = [
        name
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | Conv1D) and name not in _HEADS and len(full_shape(layer.weight)) == 2
        if f"{name}.weight" not in idle
    ]
    if not layers:
        raise UserError("This model has no linear layers for LoRA, so no weight would train. Use method=full.")
    endings = sorted({name.rpartition(".")[2] for name in layers})
    for target in wanted or []:
        if not any(name == target or name.endswith(f".{target}") for name in layers):
            raise UserError(
                f"lora.targets has '{target}', which matches no layer. This model has: {', '.join(endings)}."
            )
    chosen = (name for name in layers if not wanted or any(f".{name}".endswith(f".{end}") for end in wanted))
    return shortest_targets(list(chosen), model)


def shortest_targets(names: list[str], model: nn.Module) -> list[str]:
    """Last parts such as `q_proj` where they select exactly `names`, else the full names.

    In a mixture of experts, PEFT would take last parts such as `down_proj` to mean the experts too.
    """
    endings = {name.rpartition(".")[2] for name in names}
    selected = {name for name, _ in model.named_modules() if name.rpartition(".")[2] in endings}
    return sorted(endings if selected == set(names) and not stacks(model) else names)


def _features(layer: Any) -> list[int]:
    """A linear layer's outputs and inputs, also where its weight is packed or split."""
    names = ("nf", "nx") if isinstance(layer, Conv1D) else ("out_features", "in_features")
    return [getattr(layer, name, 0) for name in names]


def _parameter_shape(model: nn.Module, name: str) -> list[int] | None:
    module, _, own = name.rpartition(".")
    parameter = getattr(model.get_submodule(module), own, None)
    return None if parameter is None else list(full_shape(parameter))


def _add_to_parameter(model: nn.Module, name: str, down: Tensor, up: Tensor) -> None:
    parameter, transposed = parameter_targets.weight_of(model, name)
    with editing(parameter):
        for expert, matrix in enumerate(parameter if parameter.ndim == 3 else parameter[None]):
            update = (up[expert] @ down[expert]).to(matrix.device)
            matrix.copy_((update.T if transposed else update).add_(matrix))


def _add_earlier(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return with_earlier(layer, inputs[0], output, layer.bias)


def with_earlier(layer: Any, inputs: Tensor, output: Tensor, bias: Tensor | None = None) -> Tensor:
    """What the frozen adapter on this layer, if it has one, makes of the base's output. `bias` is part of that."""
    if hasattr(layer, "earlier_down"):
        reduced = F.linear(inputs.to(layer.earlier_down.dtype), layer.earlier_down)
        output = output + F.linear(reduced, layer.earlier_up).to(output.dtype)
    return rescaled(output, output, bias, layer.earlier_excess) if hasattr(layer, "earlier_excess") else output


def rescaled(output: Tensor, product: Tensor, bias: Tensor | None, excess: Tensor) -> Tensor:
    """Adds what gains of 1 + `excess` add to a layer's `product`. They leave its bias alone."""
    return torch.addcmul(output, product if bias is None else product - bias.to(product.dtype), excess.to(output.dtype))


def _plain_name(name: str) -> str:
    """The wrappers before a factor stay, since they tell which parameter it belongs to."""
    for wrapper in (".default", ".modules_to_save", *[".base_layer"] * (".lora_" not in name)):
        name = name.replace(wrapper, "")
    return name.removeprefix(_PREFIX)


def _scale(config: dict[str, Any], module: str, rank: int) -> float:
    alphas = config.get("alpha_pattern") or {}
    alpha = alphas.get(get_pattern_key(alphas.keys(), module), config["lora_alpha"])
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)

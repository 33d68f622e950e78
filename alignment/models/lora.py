"""What a new adapter is put on, and the layer that adapts stacked experts."""

import math
from typing import Any

import torch
from peft import LoraConfig
from peft.tuners.tuners_utils import BaseTunerLayer, _check_lora_target_modules_mamba
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from alignment.errors import UserError
from alignment.models.adapters import lora_targets, shortest_targets
from alignment.models.dora import DoraLinear
from alignment.models.experts import Stack, as_layer, stacks
from alignment.models.grouped import Groups
from alignment.models.linears import grouped_linears, linear_layers, read_directly, routers
from alignment.models.parts import connectors, frozen_weights, trained_parts
from alignment.recipe.image_schema import CONNECTOR
from alignment.recipe.schema import Recipe
from alignment.recipe.targets import DORA_WITH_EXPERTS, adapted_weights, is_stack, without_experts


def adaptable_weights(model: PreTrainedModel) -> dict[str, bool]:
    """By name, the parameters that `lora.targets` may pick, and whether each is adapted when it picks none.

    A stack of experts, [experts, outputs, inputs] or its transpose, gets factors of the full rank for each expert.
    """
    frozen, head = frozen_weights(model), model.get_output_embeddings()
    routing, stacked = routers(model), stacks(model)
    barred = {"score", *read_directly(model), *(name.removesuffix(".weight") for name in frozen), *stacked}
    # A router that is a subclass returns more than its product.
    barred |= {name for name in routing if type(model.get_submodule(name)).__module__.startswith("transformers")}
    barred |= _refused_by_peft(model) | grouped_linears(model)
    heads = {*head.modules()} if head else set()
    linears = (name for name in linear_layers(model) if name not in barred and model.get_submodule(name) not in heads)
    reached = (name for name in stacked if name not in frozen)
    return {f"{name}.weight": name not in routing for name in linears} | dict.fromkeys(reached, True)


def whole_modules(model: PreTrainedModel) -> list[str]:
    """The connectors that are to train and have no linear layer to adapt. They train whole, beside the adapter."""
    joining = connectors(model) if CONNECTOR in trained_parts(model) else {}
    return [name for name, module in joining.items() if not linear_layers(module)]


def _refused_by_peft(model: PreTrainedModel) -> set[str]:
    found, config = set(), LoraConfig()
    for name in linear_layers(model):
        try:
            _check_lora_target_modules_mamba(config, model, name.rpartition(".")[2])
        except ValueError:
            found.add(name)
    return found


def new_adapter(
    recipe: Recipe, model: PreTrainedModel, new_ids: list[int], predates_experts: bool = False
) -> LoraConfig:
    """Also makes layers of the stacks that it adapts. `predates_experts` is the field of `Origin`."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    # PEFT extends the embedding's trainable rows to a tied head by itself.
    tables = [embedding] if head is None or head.weight is embedding.weight else [embedding, head]
    rows = {name: new_ids for name, layer in model.named_modules() if any(layer is table for table in tables)}
    config = LoraConfig(
        task_type="SEQ_CLS" if recipe.stage_spec.is_scorer else "CAUSAL_LM",
        r=recipe.lora.r,
        lora_alpha=recipe.lora.alpha,
        lora_dropout=recipe.lora.dropout,
        use_dora=recipe.lora.use_dora,
        use_rslora=recipe.lora.use_rslora,
        target_modules=lora_targets(model, recipe.lora.targets) if predates_experts else _targets(recipe, model),
        fan_in_fan_out=model.config.model_type == "gpt2" and not recipe.method_spec.bits,
        trainable_token_indices=rows if new_ids else None,
        modules_to_save=whole_modules(model) or None,
    )
    dora = {nn.Linear: DoraLinear, Conv1D: DoraLinear} if config.use_dora else {}
    config._register_custom_module({Stack: StackLora, **dora})
    return config


def _targets(recipe: Recipe, model: PreTrainedModel) -> list[str]:
    adaptable = adaptable_weights(model)
    if not adaptable and whole_modules(model):
        raise UserError(
            "This model's connector has no linear layer for LoRA, and nothing else is to train. Use method=freeze, "
            "which trains it whole."
        )
    chosen = adapted_weights(recipe, adaptable)
    if any(map(is_stack, chosen)) and any(hasattr(layer, "earlier_norms") for layer in model.modules()):
        raise UserError(
            f"The starting adapter is DoRA, and {DORA_WITH_EXPERTS}. Start from its run's `alignment export`, or use "
            f"{without_experts(adaptable)}."
        )
    for name in filter(is_stack, chosen):
        as_layer(model, name)
    return shortest_targets([name.removesuffix(".weight") for name in chosen], model)


class StackLora(nn.Module, BaseTunerLayer):
    """PEFT's own wrapper adds the update to a copy of the whole stack, and keeps that for the backward pass."""

    adapter_layer_names = ("lora_A", "lora_B")
    other_param_names = ("lora_dropout",)

    def __init__(self, base: Stack, name: str, config: LoraConfig, r: int, lora_alpha: float, **_: Any) -> None:
        super().__init__()
        self.base_layer, self._active_adapter = base, name
        self.merged_adapters: list[str] = []
        self.scale = lora_alpha / (math.sqrt(r) if config.use_rslora else r)
        # Each expert's factors start as PEFT starts those of a linear layer.
        bound = 1 / math.sqrt(base.in_features)
        down = torch.empty(base.count, r, base.in_features).uniform_(-bound, bound)
        up = torch.zeros(base.count, base.out_features, r)
        dtype = getattr(base, "compute_dtype", base.weight.dtype)
        self.lora_A, self.lora_B = (nn.ModuleDict({name: Stack(nn.Parameter(each.to(dtype)))}) for each in (down, up))
        self.lora_dropout = nn.ModuleDict({name: nn.Dropout(config.lora_dropout)})

    def forward(self, rows: Tensor, groups: Groups) -> Tensor:
        output = self.base_layer(rows, groups)
        if self.disable_adapters:
            return output
        [name] = self.active_adapters
        reduced = self.lora_A[name](self.lora_dropout[name](rows), groups)
        return self.lora_B[name](reduced * self.scale, groups, output)

"""Loads the starting policy: base weights, quantized or not, with any earlier adapter in place."""

import contextlib
import dataclasses
import gc
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from peft import LoraConfig
from safetensors import SafetensorError
from transformers import AutoConfig, GenerationConfig, PreTrainedModel
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from alignment.data.tokenizer import Chat
from alignment.errors import UserError
from alignment.hub import fetch
from alignment.models.adapters import WEIGHTS_FILE, Adapter
from alignment.models.architecture import attention_for, auto_class, name_in_whole, own_config, skeleton
from alignment.models.cross_attention import cross_attends, serve_text, table_size
from alignment.models.dropout import disable_dropout
from alignment.models.layers import device_map
from alignment.models.lora import new_adapter
from alignment.models.offload import offload
from alignment.models.parts import frozen_weights, note_changed, parts_of, train_parts
from alignment.models.quantizing import quantizing, settled
from alignment.models.reward_head import name_backbone
from alignment.models.sharded import editing, full_shape
from alignment.models.shared_prefix import obstacle
from alignment.models.speed import try_hub_kernels
from alignment.models.subset import freeze_the_rest, hold_in_two_dtypes
from alignment.models.weight_check import check_report, dry_run
from alignment.models.weight_files import locate_weights
from alignment.planning import evaluation, host
from alignment.planning.earlier_run import LORA_AFTER_DORA
from alignment.planning.methods import layers_per_card
from alignment.planning.plan import Plan
from alignment.recipe.origin import Origin
from alignment.recipe.quantization import base_quantization, stored_format
from alignment.recipe.schema import Recipe

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass
class Start:
    model: PreTrainedModel
    earlier: Adapter  # Frozen under the new adapter. Empty without one, or when it was merged for full fine-tuning.
    new_ids: list[int]  # Tokens whose embedding and head rows the starting weights do not know.
    plain_because: str | None  # Why the shared-prefix forward is off, if it is.
    predates_experts: bool = False  # The field of `Origin`.


def load_config(recipe: Recipe, origin: Origin) -> Any:
    with _explained(origin.base):
        config = AutoConfig.from_pretrained(
            origin.base, revision=origin.revision, trust_remote_code=recipe.model.trust_remote_code
        )
    # A run keeps the class that it began with.
    config.architectures = origin.config.get("architectures") or config.architectures
    return own_config(config)


def check_fit(recipe: Recipe, origin: Origin) -> None:
    """Hold the weights to their config without loading them. A quantized or ZeRO-3 load does not compare the two."""
    if stored_format(origin.config):
        return  # Its tensors are not the model's. The load itself compares their shapes.
    unset_hf_deepspeed_config()  # An earlier run in this process may have left ZeRO-3 to split every new model.
    auto, config = _auto_class(recipe, load_config(recipe, origin))
    with _explained(origin.base):
        model, report = dry_run(auto, config, origin, recipe.model.trust_remote_code)
    check_report(model, report, origin.base)


def plain_path_reason(recipe: Recipe, config: Any) -> str | None:
    return obstacle(config) if recipe.hw.share_prefixes else "hw.share_prefixes is false"


def load_start(recipe: Recipe, plan: Plan, origin: Origin, chat: Chat, training: bool = True) -> Start:
    """The result computes exactly what `origin` did, whatever method comes next."""
    config = load_config(recipe, origin)
    plain_because = plain_path_reason(recipe, config)
    quantization = base_quantization(recipe, origin, plan.precision)
    method = recipe.method_spec
    stays_quantized = method.bits is not None
    if quantization and not stays_quantized and plan.splits_weights and training:
        raise UserError(
            f"method={recipe.method} would dequantize the earlier run's base, which {plan.sharding} cannot do while "
            "it loads. Run `alignment export` on that run, and start from the result."
        )
    # Under DeepSpeed the fp32 copy of a trainable weight lives in the optimizer.
    fp32_weights = training and method.fp32_weights and plan.sharding not in ("zero2", "zero3")
    dtype = torch.float32 if fp32_weights else DTYPES[plan.precision]
    two_dtypes = fp32_weights and recipe.trains_subset and plan.precision != "fp32"
    if two_dtypes and config.dtype in DTYPES.values() and not (origin.adapter or quantization):
        dtype = config.dtype  # As stored, so that what trains is never rounded on its way to fp32.
    auto, config = _auto_class(recipe, config)
    options = _placement(plan, training)
    placed = None if training else _place_for_inference(recipe, plan, origin, quantization)
    if training and plan.sharding == "device_map":
        assert recipe.model.shape is not None
        options["device_map"] = _split_over_cards(config, recipe, layers_per_card(recipe.model.shape, plan.devices))
    elif (two_dtypes and options) or (placed and placed.offloaded):
        options["device_map"] = "cpu"
    elif placed and len(placed.layers_per_card) > 1:
        options["device_map"] = _split_over_cards(config, recipe, list(placed.layers_per_card))
    source, revision = locate_weights(origin.base, origin.revision)
    split = training and method.bits == 4 and plan.splits_weights
    through = _card(0) if placed and placed.offloaded else None
    rounding = quantizing(quantization, config, DTYPES[plan.precision], plan, split, through)
    with _explained(origin.base), rounding as quantized:
        model, report = auto.from_pretrained(
            source,
            revision=revision,
            config=config,
            dtype=DTYPES[quantization["precision"]] if quantization else dtype,
            attn_implementation=_attention(config, plan, fast=plain_because is None),
            use_safetensors=True,
            trust_remote_code=recipe.model.trust_remote_code,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # They are refused below, by name.
            use_kernels=False,
            **options | quantized,
        )
    check_report(model, report, origin.base)
    serve_text(name_backbone(model))
    _choose_parts(model, recipe)
    _settle_missing(model, set(report["missing_keys"]), recipe, origin)
    model = settled(model, quantization, dtype, stays_quantized)

    added = _grow_vocabulary(model, len(chat.tokenizer))
    earlier = _earlier_adapter(model, origin)
    trains_dora = training and recipe.lora.use_dora
    if recipe.uses_adapter and (earlier.magnitudes or trains_dora):
        if training and not trains_dora and plan.splits_weights:
            raise UserError(f"hw.sharding={plan.sharding} cannot run: {LORA_AFTER_DORA}.")
        earlier.measure(model, from_main=training and plan.sharding == "fsdp")
    earlier.attach(model, merge=not recipe.uses_adapter, dtype=DTYPES[plan.precision])
    known = {token for rows in earlier.rows.values() for token in rows}
    _take_generation_settings(model, origin)
    _set_special_tokens(model, chat)
    if not (training and recipe.train.dropout):
        disable_dropout(model)
    note_changed(model, [*earlier.weights, *(f"{name}.weight" for name in earlier.factors)])
    for name in frozen_weights(model):
        model.get_parameter(name).requires_grad_(False)
    if training and method.trains_chosen:
        freeze_the_rest(model, recipe)
    if two_dtypes:
        on_card = plan.device == "cuda" and plan.sharding != "fsdp"
        device = torch.device("cuda", torch.cuda.current_device()) if on_card else None
        hold_in_two_dtypes(model, DTYPES[plan.precision], device, wide_norms=plan.device == "cpu")
    # On the fast path the self-check chooses them. They would replace the forward passes of a device map's hooks.
    is_whole = plan.sharding != "device_map" and not (placed and (through or len(placed.layers_per_card) > 1))
    if plain_because and recipe.hw.share_prefixes and is_whole:
        try_hub_kernels(model, torch.device(plan.device))
    if placed and placed.offloaded:
        offload(model, [_card(number) for number in range(len(placed.layers_per_card))], placed.layers_per_card)
    return Start(
        model=model,
        earlier=earlier if recipe.uses_adapter else Adapter(),
        new_ids=sorted({*chat.new_ids, *(set(added) - known)}),
        plain_because=plain_because,
        predates_experts=origin.predates_experts,
    )


def load_unrounded(recipe: Recipe, plan: Plan, origin: Origin, chat: Chat) -> PreTrainedModel:
    """The starting model whole, in fp32 and on the host. One rank may call this alone, once training is over."""
    unset_hf_deepspeed_config()  # Or ZeRO-3 would wait for the others to split it.
    plain = dataclasses.replace(plan, device="cpu", sharding="none", attention="sdpa", precision="fp32")
    return load_start(recipe, plain, origin, chat, training=False).model


def release_memory() -> None:
    """Give the GPUs back what a dropped model held, so that another process or a new placement can have it."""
    gc.collect()
    torch.cuda.empty_cache()


def lora_config(recipe: Recipe, start: Start) -> LoraConfig | None:
    return new_adapter(recipe, start.model, start.new_ids, start.predates_experts) if recipe.uses_adapter else None


def _auto_class(recipe: Recipe, config: Any) -> tuple[Any, Any]:
    if scorer := recipe.stage_spec.is_scorer:
        config.num_labels = 1
    return auto_class(config, scorer, recipe.model.trust_remote_code), config


def _choose_parts(model: PreTrainedModel, recipe: Recipe) -> None:
    if recipe.images.train and (lacking := set(recipe.images.parts) - set(parts_of(model).values())):
        raise UserError(f"images.train names the {min(lacking)}, and this model has none. Remove it.")
    train_parts(model, recipe.images.parts)


def _earlier_adapter(model: PreTrainedModel, origin: Origin) -> Adapter:
    """It may have been trained on the language model of a multimodal checkpoint, loaded alone."""
    if not origin.adapter:
        return Adapter()
    parts = vars(Adapter.read(origin.adapter, origin.adapter_revision)).values()
    renamed = ({name_in_whole(model, name): value for name, value in part.items()} for part in parts)
    return Adapter(*renamed).for_model(model)


def _attention(config: Any, plan: Plan, fast: bool) -> str | None:
    """The kernel of the model's own forward pass. The shared-prefix forward brings its own."""
    if plan.attention == "flash_attention_2" and not fast:
        return plan.attention
    return attention_for(config)


def _placement(plan: Plan, training: bool) -> dict[str, Any]:
    if training and plan.splits_weights:
        return {}
    if plan.device == "cpu":
        return {"device_map": "cpu"}
    return {"device_map": {"": torch.cuda.current_device() if training else 0}}


def _place_for_inference(
    recipe: Recipe, plan: Plan, origin: Origin, quantization: dict[str, Any] | None
) -> evaluation.Placement | None:
    """By the memory that is free now, which a judge or the other side of a chat may have taken some of."""
    if plan.device == "cpu" or recipe.model.shape is None:
        return None
    file = origin.adapter and recipe.uses_adapter and fetch(origin.adapter, WEIGHTS_FILE, origin.adapter_revision)
    model = evaluation.footprint(recipe, plan.precision, quantization, file.stat().st_size / 4 if file else 0)

    def room_on(card: int) -> float:
        free, total = torch.cuda.mem_get_info(card)
        return free + torch.cuda.memory_reserved(card) - torch.cuda.memory_allocated(card) - recipe.hw.margin * total

    placed = evaluation.place(model, plan.devices, room_on)
    if placed is None or (placed.offloaded and model.weights > host.ram_gib() * host.GIB):
        raise torch.OutOfMemoryError(
            f"{model.weights / host.GIB:.0f} GiB of weights fit neither the free memory of the GPUs nor the host's RAM"
        )
    if placed.offloaded:
        print(
            f"note: {placed.offloaded} of {len(model.layers)} layers do not fit on the GPUs. They are copied from host "
            "RAM for every token, which is slow.",
            file=sys.stderr,
        )
    return placed


def _card(number: int) -> torch.device:
    return torch.device("cuda", number)


def _split_over_cards(config: Any, recipe: Recipe, layers: list[int]) -> dict[str, int]:
    return device_map(skeleton(config, recipe.stage_spec.is_scorer, recipe.model.trust_remote_code), layers)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


@contextlib.contextmanager
def _explained(base: str) -> Iterator[None]:
    """One message for a failure to load, and none of transformers' report on the head that we go on to check."""
    try:
        with _quietly():
            yield
    except (StrictDataclassError, AssertionError, KeyError) as error:
        reason = " ".join(str(error).split())
        raise UserError(
            f"Cannot load '{base}': its config.json describes no model that can be built ({reason}). Restore it."
        ) from None
    except (OSError, SafetensorError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        cure = (
            "Check that it is a whole model, with weights in safetensors; a folder's pickled weights are never loaded."
        )
        if "trust_remote_code" in str(error):
            reason, cure = (
                "it needs its repository's own Python code.",
                "Read it, then add model.trust_remote_code=true.",
            )
        raise UserError(f"Cannot load '{base}': {reason} {cure}") from None


def _settle_missing(model: PreTrainedModel, missing: set[str], recipe: Recipe, origin: Origin) -> None:
    if lacking := sorted(missing - {"score.weight"}):
        raise UserError(
            f"'{origin.base}' has no weights for {lacking[0]}, which would start random. {recipe.stage} needs a whole "
            "causal language model, with the config.json that it was saved with; a reward model is not one."
        )
    if missing:
        # Drawn here, so that the new head is the same however the rest was loaded.
        generator = torch.Generator().manual_seed(recipe.train.seed)
        with editing(weight := model.score.weight):
            weight.copy_(torch.randn(weight.shape, generator=generator) * 0.02)


def _grow_vocabulary(model: PreTrainedModel, size: int) -> range:
    """Give added tokens the mean row, which barely changes what the model predicts. Returns their ids."""
    table = model.get_input_embeddings()
    known = table_size(table) if cross_attends(model) else full_shape(table.weight)[0]
    if size > known:
        before = {name: full_shape(weight) for name, weight in model.named_parameters()}
        if not _resized(model, known, size):
            raise UserError(
                f"The tokenizer or template has {size - known} tokens that this {model.config.model_type} model lacks, "
                "and its vocabulary cannot grow. Use its own tokenizer, and a model.template without new markers, "
                "such as zephyr."
            )
        # Besides the embedding and the head, a model may have a table of inputs for each layer.
        for name, table in model.named_parameters():
            if len(shape := before.get(name, ())) == 2 and full_shape(table) != shape:
                with editing(table):
                    table[shape[0] :] = table[: shape[0]].mean(0, dtype=torch.float32)
    return range(known, size)


def _resized(model: PreTrainedModel, known: int, size: int) -> bool:
    if cross_attends(model):  # The ids of its second table begin where its first one ends.
        return False
    try:
        model.resize_token_embeddings(size, mean_resizing=False)
    except (AttributeError, NotImplementedError):
        return False
    # A table of indices, such as each token's experts, has no row that a new token could start from.
    return not any(each.ndim == 2 and len(each) == known and each.dtype == torch.long for each in model.buffers())


def _take_generation_settings(model: PreTrainedModel, origin: Origin) -> None:
    """An adapter's own win over its base's, and so pass on to the next stage and to an export."""
    file = None
    if origin.adapter and model.can_generate():
        with contextlib.suppress(UserError):  # An adapter that is in the cache must load without a network.
            file = fetch(origin.adapter, "generation_config.json", origin.adapter_revision, known=True)
    if file:
        try:
            model.generation_config = GenerationConfig.from_pretrained(file.parent)
        except (OSError, ValueError, TypeError) as error:
            raise UserError(f"Cannot use {file}: {str(error).strip().splitlines()[0]} Mend or remove it.") from None


@_quietly()  # Some configs warn of a pad id outside their text config, which older code still reads.
def _set_special_tokens(model: PreTrainedModel, chat: Chat) -> None:
    tokenizer = chat.tokenizer
    for config in (model.config, model.config.get_text_config()):
        config.pad_token_id, config.bos_token_id = tokenizer.pad_token_id, tokenizer.bos_token_id
        config.eos_token_id = tokenizer.eos_token_id
    if settings := getattr(model, "generation_config", None):
        settings.pad_token_id, settings.bos_token_id = tokenizer.pad_token_id, tokenizer.bos_token_id
        own = settings.eos_token_id if isinstance(settings.eos_token_id, list) else [settings.eos_token_id]
        settings.eos_token_id = list(dict.fromkeys(token for token in (*chat.stop_ids, *own) if token is not None))
    # An embedding's padding row gets no gradient, and the pad token is often also a turn marker.
    model.get_input_embeddings().padding_idx = None

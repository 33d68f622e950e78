"""From a recipe and one way of carrying it out, to the step whose memory is estimated."""

from dataclasses import dataclass, replace

from alignment.planning import earlier_run, image_memory, images, methods, settings, value
from alignment.planning.activations import CPU_HEAD_BLOCK
from alignment.planning.hardware import FLASH_CAPABILITY, Machine
from alignment.planning.settings import Strategy
from alignment.planning.step_sizes import Step
from alignment.recipe.schema import Recipe
from alignment.recipe.shape import anatomy_of
from alignment.specs import Rows

# Only the tokenizer could say whether the model knows these formats' markers. They are taken to be new.
_TEMPLATES_WITH_MARKERS = ("chatml", "chatml_bos", "llama3", "gemma")


@dataclass(frozen=True)
class Choice:
    strategy: Strategy
    checkpointing: bool
    micro_batch: int
    gathered_layers: int = 0  # Where an online stage samples from split weights.


def sequences_per_row(recipe: Recipe) -> int:
    if recipe.is_online:
        return recipe.online.samples_per_prompt
    return 2 if recipe.stage_spec.rows == Rows.PAIRS else 1


def accumulation(recipe: Recipe, machine: Machine, micro_batch: int, sharding: str = "ddp") -> int:
    return -(-recipe.train.global_batch // (micro_batch * machine.ranks(sharding)))


def optimizer_state(name: str, embedding: bool = False) -> float:
    """Bytes of state per trained parameter. A name that is not known is taken to cost what Adam does.

    Trainer has 8-bit optimizers keep an embedding table's state in fp32.
    """
    if name == "sgd":
        return 0
    moments = 1 if any(word in name for word in ("rmsprop", "lion", "adagrad", "adafactor")) else 2
    if "ademamix" in name:
        moments = 3
    return moments * (1 if "8bit" in name and not embedding else 4)


def optimizer_scratch(name: str, machine: Machine) -> float:
    """On a GPU, torch's unfused optimizers update all parameters at once, through one fp32 temporary."""
    return 4 if name in ("adamw_torch", "rmsprop", "adagrad") and not machine.is_cpu else 0


def quantization_of(recipe: Recipe) -> str | None:
    double = recipe.method_spec.bits == 4 and (earlier_run.quantization(recipe) or {}).get("double")
    return {None: None, 8: "int8", 4: "4bit_double" if double else "4bit"}[recipe.method_spec.bits]


def build_step(recipe: Recipe, machine: Machine, choice: Choice) -> Step:
    """The worst case: every sequence of a micro-batch is as long as allowed, and none shares a token with another."""
    assert recipe.model.shape is not None
    compute = 4 if settings.precision(recipe, machine) == "fp32" else 2
    deepspeed = choice.strategy.sharding.startswith("zero")
    shares, sdpa = settings.shares_prefixes(recipe), settings.attention(recipe, machine) == "sdpa"
    sharding, tunes_all = choice.strategy.sharding, recipe.method_spec.all_in_fp32 and not recipe.trains_subset
    capped = any(each.written_out for kind in anatomy_of(recipe.model.shape).kinds for each in kind.attention)
    # Of the fast path's kernels only the memory-efficient one does not, which serves older GPUs, fp32 and dropout.
    has_varlen = machine.reaches(FLASH_CAPABILITY) and compute == 2 and not recipe.train.dropout
    takes_grouped_keys = machine.is_cpu or capped or has_varlen
    step = Step(
        shape=recipe.model.shape,
        sequences=choice.micro_batch * sequences_per_row(recipe),
        length=recipe.train.max_length,
        compute=compute,
        weight=4 if tunes_all and not deepspeed else compute,
        quantization=quantization_of(recipe),
        packs_matrices=recipe.method_spec.bits == 4,
        sums_in_fp32=True,
        rank=recipe.lora.r if recipe.uses_adapter else 0,
        dora=recipe.uses_adapter and recipe.lora.use_dora,
        targets=earlier_run.targets(recipe),
        left_whole=earlier_run.left_whole(recipe),
        expands=earlier_run.expands(recipe),
        adapter=compute if deepspeed else 4,
        frozen_adapter=earlier_run.frozen_adapter_bytes(recipe, compute),
        adapter_dropout=recipe.lora.dropout > 0,
        token_rows=recipe.has_frozen_weights and recipe.model.template in _TEMPLATES_WITH_MARKERS,
        autocast=compute < 4 and not deepspeed,
        optimizer_state=optimizer_state(recipe.train.optimizer),
        embedding_state=optimizer_state(recipe.train.optimizer, embedding=True),
        optimizer_scratch=optimizer_scratch(recipe.train.optimizer, machine),
        accumulates=accumulation(recipe, machine, choice.micro_batch, sharding) > 1,
        checkpointing=choice.checkpointing,
        fused_layers=shares and sharding != "zero3",
        head="score" if recipe.stage_spec.is_scorer else "chunked" if shares and machine.is_cpu else "tiled",
        head_block=CPU_HEAD_BLOCK if machine.is_cpu else None,
        joins_rows=sdpa and shares and (machine.is_cpu or capped),
        repeats_keys=sdpa and not (shares and takes_grouped_keys),
        # transformers' own forward pass takes eager attention where scores have a soft cap or sinks.
        attention_matrix=sdpa and not shares and capped,
        sharding=sharding,
        world_size=machine.ranks(sharding),
        offload=choice.strategy.offload,
        bucket=recipe.model.shape.hidden_size**2,  # What transformers makes of `reduce_bucket_size: auto`.
        device=machine.device,
        parts=images.parts_of(recipe),
        subset=methods.frozen_language(recipe) if recipe.trains_subset else None,
    )
    if step.anatomy.crossing and step.head != "score":  # Such a model computes its own logits.
        step = replace(step, head="full")
    if critic := value.planned(recipe, sharding):
        own = replace(build_step(critic.recipe, machine, choice), sequences=step.sequences)
        fast = settings.shares_prefixes(critic.recipe)
        step = replace(step, value=own, value_shares_base=critic.shares_base, value_shares_prefixes=fast)
    step = replace(step, **methods.step_fields(recipe, compute, machine.world_size // step.world_size))
    if not (seen := images.largest(recipe)):
        return step
    # A token budget takes as many rows as fit, up to all of this rank's.
    most_rows = choice.micro_batch if recipe.hw.micro_batch else -(-recipe.train.global_batch // step.world_size)
    return image_memory.filled(replace(step, seen=seen), images.per_row(recipe), choice.micro_batch, most_rows)

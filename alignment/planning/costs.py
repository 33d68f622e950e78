"""What a plan costs besides device memory: host RAM, disk and time."""

import math

from alignment.planning import images
from alignment.planning.hardware import PROCESS_GIB, Machine
from alignment.planning.host import GIB
from alignment.planning.memory import Estimate
from alignment.planning.step_sizes import QUANTIZED_BYTES, Step
from alignment.recipe.schema import Recipe
from alignment.recipe.validation import extra_models

# The share of the arithmetic peak that a step is assumed to reach. Round figures, not measurements.
_UTILIZATION = {"cuda": 0.35, "cpu": 0.7}
_FP32_SHARE_OF_PEAK = 1 / 8  # Without tensor cores.
_SLOWDOWN_BY_BITS = {None: 1.0, 4: 1.3, 8: 2.0}
_OFFLOAD_SLOWDOWN = 2.0

# malloc keeps freed tensors' pages and cannot always reuse them. docs/memory.md has the measurements.
_HEAP_SLACK = 1.5


def host_ram_gib(step: Step, estimate: Estimate, machine: Machine) -> float:
    """The most that one node needs at a time. Weight files and checkpoints are mapped, and so are not counted."""
    processes = machine.devices * PROCESS_GIB
    if machine.is_cpu:
        churned = sum(estimate.terms[name] for name in ("activations", "head", "gradients"))
        training = machine.devices * (estimate.peak + estimate.offloaded + _HEAP_SLACK * churned)
        return processes + (training + (_model_bytes(step) if step.subset else 0)) / GIB
    # One rank gathers what is saved.
    staged = _model_bytes(step)
    if step.splits_on_load and step.offload:
        staged *= machine.devices  # Each rank makes its adapters whole beside the weights that they adapt.
    elif step.sharding == "fsdp" and not step.splits_on_load:
        # It shards a model that is first put together on the host.
        staged = max(staged, step.base_bytes + (step.value.base_bytes if step.value else 0))
    if step.expands and step.shards_weights and not step.quantization:
        staged = max(staged, machine.devices * step.base_bytes)  # transformers splits no checkpoint that it expands.
    earlier = step.frozen_adapter * 4 / step.compute  # Kept in fp32, to be saved with the new adapter.
    return processes + (machine.devices * (estimate.offloaded + _pinning_slack(step) + earlier) + staged) / GIB


def _pinning_slack(step: Step) -> float:
    """Each offloaded shard of a 4-bit matrix is pinned on its own, and torch rounds that up to a power of two."""
    if not (step.splits_on_load and step.offload):
        return 0
    each = QUANTIZED_BYTES[str(step.quantization)] / step.world_size
    shards = [(max(1.0, size * each), count) for size, count in step.quantized.items()]
    return sum(count * (2 ** math.ceil(math.log2(size)) - size) for size, count in shards)


def _model_bytes(step: Step) -> float:
    """What a run saves. Frozen weights are read again in fp32; those that trained in half precision stay in it."""
    if step.subset:
        return step.parameters * 4
    return (step.trainable if step.rank else step.parameters) * (
        step.trained if step.projection or step.perturbation else 4
    )


def checkpoint_gib(step: Step) -> float:
    """Trained weights in fp32 and their optimizer state. DeepSpeed adds its working copy and a plain one."""
    if step.projection or step.perturbation:
        return (step.trainable * step.trained + (step.projection.state if step.projection else 0)) / GIB
    copies = 2 * step.compute if step.uses_deepspeed else 0
    return step.trainable * (4 + step.optimizer_state + copies) / GIB + (
        checkpoint_gib(step.value) if step.value else 0
    )


def disk_gib(recipe: Recipe, step: Step, rows: int | None = None) -> float:
    """An old checkpoint is deleted only once the new one is whole, hence one more than are kept."""
    model = _model_bytes(step) + step.frozen_adapter * 4 / step.compute  # An earlier adapter is saved with the new one.
    return (recipe.train.keep_checkpoints + 1) * checkpoint_gib(step) + (1 + extra_models(recipe, rows)) * model / GIB


def steps(recipe: Recipe, rows: int | None) -> int | None:
    if recipe.train.max_steps:
        return recipe.train.max_steps
    return math.ceil(round(recipe.train.epochs * math.ceil(rows / recipe.train.global_batch), 9)) if rows else None


def step_seconds(recipe: Recipe, step: Step, passes: int, machine: Machine, image_count: float = 0) -> float | None:
    """Arithmetic over an assumed throughput, for rows of full length. Communication is not counted."""
    if machine.tflops is None or recipe.is_online:
        return None
    layers = step.anatomy.layers
    multiplied = step.anatomy.active_parameters + (0 if step.head == "score" else step.head_parameters)
    attention = sum(each.heads * each.width for layer in layers for each in layer.attention) * step.length
    # DoRA multiplies each adapted matrix again: by A for its norms, and by the dropped input if there is dropout.
    again = step.dora * step.depth * sum(each.size for each in step.adapted)
    forward = 2 * (multiplied + attention + again * step.adapter_dropout) * step.tokens * passes
    # In forward passes: the backward pass costs one for inputs and one more for weights that train.
    reached = 1 - step.lowest_layer / step.depth
    backward = reached * (1 + step.checkpointing) + (0 if step.rank else step.trainable / step.parameters)
    stage = recipe.stage_spec
    work = 1 + (1 if step.perturbation else backward) + stage.scores_mismatched
    reference_passes = stage.reference * (1 + stage.scores_mismatched) / max(1.0, recipe.train.epochs)
    rate = machine.tflops * 1e12 * _UTILIZATION[machine.device]
    if machine.is_cpu:
        rate /= machine.devices
    elif step.compute == 4:
        rate *= _FP32_SHARE_OF_PEAK
    slowdown = _SLOWDOWN_BY_BITS[recipe.method_spec.bits] * (_OFFLOAD_SLOWDOWN if step.offload else 1.0)
    norms = 2 * again * step.rank * passes * (1 + step.checkpointing)
    seeing = image_count * images.operations(recipe, step)
    return ((forward * (work + reference_passes) + norms) * slowdown + seeing) / rate

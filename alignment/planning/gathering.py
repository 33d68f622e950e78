"""The whole weights that an online stage holds while it samples from a model that ZeRO-3 or FSDP has split."""

from alignment.errors import UserError
from alignment.planning.host import GIB
from alignment.planning.step_sizes import Step
from alignment.recipe.schema import Recipe


def applies(recipe: Recipe, sharding: str) -> bool:
    return recipe.is_online and sharding in ("zero3", "fsdp") and not recipe.online.vllm


def pinned(recipe: Recipe) -> int | None:
    count = recipe.online.gathered_layers
    if count is not None and count < 0:
        raise UserError(f"online.gathered_layers is {count}. Set it to 0 or more, or leave it to the planner.")
    return count


def layer_bytes(step: Step) -> list[float]:
    """As they are gathered: 4-bit matrices packed, and all else in the compute dtype."""
    base = step.bytes_by_layer if step.quantization else [each * step.compute for each in step.parameters_by_layer]
    adapters = [each * step.compute * bool(step.rank) for each in step.trainable_by_layer[:-1]]
    return [sum(parts) for parts in zip(base, adapters, strict=True)]


def held_bytes(step: Step, gathered: int) -> float:
    """What is outside the layers, the first `gathered` layers, and one of the others."""
    layers = layer_bytes(step)
    # FSDP receives a layer into one buffer, and copies its weights out of that.
    arriving = max(layers) * (step.sharding == "fsdp")
    return step.outer_parameters * step.compute + sum(layers[:gathered]) + max(layers[gathered:], default=0) + arriving


def sent_bytes(step: Step) -> float:
    """While TRL sends weights to vLLM. Under ZeRO-3 it gathers a whole model with adapters, else a weight at a time."""
    largest = max(each.size for each in (*step.outer, *(each for kind in step.anatomy.kinds for each in kind.weights)))
    merging = 2 * largest * max(step.weight, step.trained)
    return merging + (held_bytes(step, step.depth) if step.sharding == "zero3" and step.rank else 0)


def vllm_obstacle(recipe: Recipe, sharding: str) -> str | None:
    if sharding not in ("zero3", "fsdp") or not recipe.online.vllm:
        return None
    if recipe.method_spec.bits == 4:
        return "TRL cannot send split 4-bit weights to vLLM; method=lora or online.vllm=false can run"
    if sharding == "fsdp" and recipe.uses_adapter and recipe.lora.use_dora:
        return "TRL cannot merge DoRA for vLLM under fsdp; zero3 or online.vllm=false can run"
    return None


def note(step: Step, gathered: int, tokens: int) -> str:
    """`tokens`: the length of the longest reply."""
    if gathered >= step.depth:
        return f"Sampling gathers the weights once a step, {held_bytes(step, gathered) / GIB:.1f} GiB on each device."
    streamed = sum(layer_bytes(step)[gathered:]) / GIB
    source = "host RAM" if step.offload else "the other devices"
    return (
        f"Sampling keeps {gathered} of {step.depth} layers whole, and gathers the rest from {source} for every token: "
        f"{streamed:.1f} GiB a token, or at least {streamed * tokens:,.0f} GiB for replies of {tokens} tokens. That is "
        "slow. A larger train.global_batch shares the cost among more replies, and online.vllm_url avoids it."
    )

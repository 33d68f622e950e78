"""What sampling, a reference and a reward model add to the plan of an online stage."""

import dataclasses
import math

from alignment.errors import UserError
from alignment.planning import activations, earlier_run, gathering, memory
from alignment.planning.hardware import Machine
from alignment.planning.host import GIB
from alignment.planning.memory import Estimate
from alignment.planning.step_sizes import Step
from alignment.recipe.rewards import STAND_IN, reward_parameters, rewards_of
from alignment.recipe.schema import Recipe
from alignment.recipe.shape import Shape, anatomy_of

# Prompts are sampled together as far as this much memory goes. More rows make each token cheaper.
_CARD_SHARE = 0.2
_CPU_BYTES = 2 * GIB
CPU_COPY_BYTES = 2 * GIB  # The most that sampling on a CPU takes for copies of the weights.
MOST_ROWS = {False: 256, True: 4096}  # By whether it is a GPU. More make a token no cheaper.
LOGIT_BYTES = 16  # Four copies in fp32, while a token is drawn.


def cache_room(device: str, capacity_gib: float) -> float:
    return _CPU_BYTES if device == "cpu" else _CARD_SHARE * capacity_gib * GIB


def prefill_tokens(on_gpu: bool) -> int:
    """What one pass over prompts computes, unless a single prompt has more."""
    return 8192 if on_gpu else 2048


def copied_bytes(step: Step) -> float:
    """The copies that a CPU samples from, of weights that are in fp32 and whole."""
    copies = step.device == "cpu" and step.compute == 4 and not step.quantization and not step.shards_weights
    return min(4 * step.shape.parameters, CPU_COPY_BYTES) * copies


def _keeps_states(shape: Shape) -> bool:
    """Whether a layer has no attention, or a convolution."""
    kinds = anatomy_of(shape).kinds
    return any(not kind.attention or any(len(w.sizes) == 3 and not w.is_stack for w in kind.weights) for kind in kinds)


def sampling_bytes(recipe: Recipe, width: int, length: int) -> float:
    """The most for one prompt's samples: their keys and values at `width` bytes, one layer's twice, and logits."""
    shape = recipe.model.shape
    assert shape is not None
    return recipe.online.samples_per_prompt * (cache_bytes(shape, width, length) + logit_bytes(shape))


def cache_bytes(shape: Shape, width: int, tokens: int) -> float:
    return tokens * (sum(_keys(shape, repeated=False)) + max(_keys(shape, repeated=True))) * width


def logit_bytes(shape: Shape) -> float:
    return LOGIT_BYTES * shape.vocab_size


def _keys(shape: Shape, repeated: bool) -> list[int]:
    """Elements of one token's keys and values in each layer. `repeated`: they are copied for each query head."""
    return [
        sum((each.heads if repeated else each.kv_heads) * (each.width + each.value_width) for each in layer.attention)
        for layer in anatomy_of(shape).layers
    ]


def estimate(
    recipe: Recipe, machine: Machine, step: Step, training: Estimate, shares: bool = True, gathered: int = 0
) -> Estimate:
    """`training` is that of samples which share nothing, and stands only where the forward pass is the plain one.

    `gathered`: the layers of split weights that stay whole while sampling.
    """
    moments = [
        while_training(recipe, machine, step, training, shares),
        _while_sampling(recipe, machine, step, gathered, shares),
    ]
    return max(moments, key=lambda each: each.peak)


def while_training(recipe: Recipe, machine: Machine, step: Step, training: Estimate, shares: bool) -> Estimate:
    if shares:
        training = _sharing(step, *longest(recipe), recipe.online.samples_per_prompt)
    return _with_residents(recipe, machine, step, training)


def _with_residents(recipe: Recipe, machine: Machine, step: Step, moment: Estimate) -> Estimate:
    """Adds what an online stage holds all through a step. The reference lies beside the weights that it copies."""
    online = recipe.online
    reference = step.trainable * step.trained / (step.world_size if step.shards_weights else 1) * bool(recipe.loss.beta)
    on_host = reference if step.shards_weights and step.offloads_state else 0
    resident = {
        "reference": reference - on_host,
        "reward": sum(reward_parameters(each.spec) or 0 for each in rewards_of(recipe)) * step.compute,
        "cache": online.vllm_memory * machine.capacity_gib * GIB if online.vllm and not online.vllm_url else 0,
    }
    return Estimate(moment.moment, moment.terms | resident, moment.offloaded + on_host)


def _while_sampling(recipe: Recipe, machine: Machine, step: Step, gathered: int, shares: bool) -> Estimate:
    idle = next(each for each in memory.moments(dataclasses.replace(step, length=1)) if each.moment != "loading")
    idle = _with_residents(recipe, machine, step, idle)
    terms = idle.terms | ({} if step.uses_deepspeed else {"gradients": 0})
    if step.shards_weights:
        whole = gathering.sent_bytes(step) if recipe.online.vllm else gathering.held_bytes(step, gathered)
        terms |= {"buffers": memory.communication(step), "gathered": whole}
    if not recipe.online.vllm:
        (prompt, new), share = longest(recipe), math.ceil(recipe.train.global_batch / machine.world_size)
        # Under autocast, rotary embeddings leave the keys as wide as the stream between layers.
        group = sampling_bytes(recipe, step.residual, prompt + new)
        if shares and machine.is_cpu:  # A GPU holds a prompt once only if its copies would not fit in the room.
            group -= (recipe.online.samples_per_prompt - 1) * cache_bytes(step.shape, step.residual, prompt)
        room = max(group, cache_room(machine.device, machine.capacity_gib))
        # Only the sampler sees how large a recurrent state is, and it keeps those within the room too.
        terms["cache"] = (room if _keeps_states(step.shape) else min(share * group, room)) + copied_bytes(step)
        read = min(share, max(1, prefill_tokens(not machine.is_cpu) // prompt))
        terms["activations"] = activations.layer_passing(dataclasses.replace(step, sequences=read, length=prompt))
    return Estimate("sampling", terms, idle.offloaded)


def group_tokens(recipe: Recipe) -> int:
    """The most that one prompt and its samples come to, with the prompt counted once."""
    prompt, new = longest(recipe)
    return prompt + recipe.online.samples_per_prompt * new


def longest(recipe: Recipe) -> tuple[int, int]:
    """The lengths of prompt and sample at which a group holds the most tokens."""
    train, new = recipe.train, recipe.online.max_new_tokens
    prompt = max(1, min(train.max_length - new, train.max_prompt_length or train.max_length))
    return prompt, min(new, train.max_length - prompt)


def _sharing(step: Step, prompt: int, new: int, group: int) -> Estimate:
    """A group computes its prompt once, but each sample keeps its own copy of the prompt's keys and last states."""
    shared = dataclasses.replace(step, length=new + math.ceil(prompt / group))
    shape, repeated = step.shape, step.sequences * (prompt + new) - shared.tokens
    keys = _keys(shape, step.repeats_keys)
    copies = repeated * (
        (max(keys) if step.checkpointing else sum(keys)) * step.compute + shape.hidden_size * step.residual
    )
    if step.value and step.value_shares_prefixes:  # Then its layers are like the policy's.
        shared = dataclasses.replace(shared, value=dataclasses.replace(step.value, length=shared.length))
    models = {"head": 1, "last layer": 1, "value model": 1 + step.value_shares_prefixes}
    moments = []
    for each in memory.moments(shared):
        held = copies * sum(count for word, count in models.items() if word in each.moment)
        moments.append(dataclasses.replace(each, terms=each.terms | {"activations": each.terms["activations"] + held}))
    return max(moments, key=lambda each: each.peak)


def obstacle(recipe: Recipe, machine: Machine, sharding: str) -> str | None:
    return gathering.vllm_obstacle(recipe, sharding)


def deviations(recipe: Recipe, machine: Machine) -> list[str]:
    if not recipe.online.vllm:
        return []
    _check_vllm(recipe, machine)
    return ["sampling: vLLM draws its own random numbers, so samples change with the hardware and after a resume"]


def _check_vllm(recipe: Recipe, machine: Machine) -> None:
    online, shape = recipe.online, recipe.model.shape
    assert shape is not None
    if machine.is_cpu:
        raise UserError("online.vllm=true needs a GPU. Leave it out, or name a GPU with hw=NAME.")
    if earlier_run.frozen_adapter_bytes(recipe):
        raise UserError(earlier_run.VLLM_AFTER_ADAPTER)
    weights = 2 * shape.parameters / recipe.trl.get("vllm_tensor_parallel_size", 1)
    needed = (weights + sampling_bytes(recipe, 2, recipe.train.max_length)) / GIB / machine.capacity_gib
    if not online.vllm_url and needed > online.vllm_memory:
        raised = f"Set online.vllm_memory={math.ceil(needed * 20) / 20:g} or more, or s" if needed < 0.9 else "S"
        raise UserError(
            f"vLLM's own copy of the model takes {needed:.0%} of a GPU, and online.vllm_memory gives it "
            f"{online.vllm_memory:.0%}. {raised}erve it on other GPUs with online.vllm_url."
        )


def notes(recipe: Recipe, machine: Machine) -> list[str]:
    online, prompts = recipe.online, recipe.train.global_batch
    updates = (
        f"in {online.epochs or 1} epoch(s) of {online.mini_batches or 1} update(s)" if online.updates > 1 else "once"
    )
    lines = [
        f"Batches count prompts: a step samples {prompts} x {online.samples_per_prompt} replies of up to "
        f"{longest(recipe)[1]} tokens, and trains on them {updates}."
    ]
    specs = [each.spec for each in rewards_of(recipe)]
    if STAND_IN in specs:
        which = "The reward" if len(specs) == 1 else "A reward that is out of reach or large"
        lines.append(f"{which} is a stand-in for this rehearsal: the share of letters in a reply.")
    if not specs:
        lines.append("Training needs online.reward. A reward model would add its weights to every device.")
    for spec in specs:
        if reward_parameters(spec) is None:
            lines.append(f"{spec} is out of reach, so the reward model's weights are not counted.")
    return lines

"""How many tokens a micro-batch may hold: in training, and where no backward pass follows."""

import dataclasses

from alignment.planning import activations, memory, online, settings
from alignment.planning.hardware import Machine
from alignment.planning.step_sizes import Step
from alignment.recipe.schema import Recipe

# More tokens in a micro-batch than this bring no speed, only risk. A GPU is kept busy by the size of the matrices,
# tokens x hidden size, so a narrow model takes more tokens: 16,384 at the width of a 7B model.
_CPU_TOKENS = 2048
_GPU_ELEMENTS = 2**26
_GPU_TOKENS = 65536
# On the fast path only the last hidden states are padded. This many slots a token stay within the memory estimate.
SLOTS_TO_A_TOKEN = 4


def most_tokens(recipe: Recipe, machine: Machine) -> int:
    assert recipe.model.shape is not None
    return _CPU_TOKENS if machine.is_cpu else min(_GPU_TOKENS, _GPU_ELEMENTS // recipe.model.shape.hidden_size)


def losses_across_rows(recipe: Recipe) -> list[str]:
    """Those whose value depends on which rows share a micro-batch."""
    return [name for name in recipe.loss_types if name in recipe.stage_spec.losses_across_rows]


def training_tokens(recipe: Recipe, step: Step) -> int | None:
    """What the memory was estimated for. None where a micro-batch has to be a fixed number of rows."""
    if recipe.hw.micro_batch or losses_across_rows(recipe) or (step.seen and not step.seen.within_budget):
        return None
    if recipe.is_online and settings.shares_prefixes(recipe):
        return step.sequences // recipe.online.samples_per_prompt * online.group_tokens(recipe)
    return step.tokens


def reference_tokens(recipe: Recipe, machine: Machine, step: Step) -> int | None:
    """As many as fit where training holds its activations, so that the plan's peak stands.

    None where the reference takes the training micro-batches, as it must with 8-bit layers, which round by the batch.
    """
    if not recipe.stage_spec.reference or recipe.method_spec.bits == 8 or not training_tokens(recipe, step):
        return None
    room = max(each.terms["activations"] + each.terms["head"] for each in memory.moments(step))

    def fits(sequences: int) -> bool:
        larger = dataclasses.replace(step, sequences=sequences)
        # Twice a layer's own, for the wider copies that an adapter which is not fused makes.
        layer = 2 * activations.layer_passing(larger)
        return max(layer, activations.head_scoring(larger) + SLOTS_TO_A_TOKEN * activations.layer_input(larger)) <= room

    most = 2 * max(most_tokens(recipe, machine), step.tokens) // step.length
    return step.length * next(filter(fits, range(most, step.sequences, -1)), step.sequences)

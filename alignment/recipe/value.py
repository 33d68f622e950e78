"""Where a separate value model starts. Nothing here loads weights."""

from alignment.errors import UserError
from alignment.recipe.rewards import Reward, names_function, rewards_of
from alignment.recipe.schema import Recipe


def is_separate(recipe: Recipe) -> bool:
    """A rehearsal's random policy has no reward model that reads its tokens, so it gets a head."""
    return recipe.stage_spec.learns_values and recipe.ppo.value != "head" and not recipe.smoke


def starts_as_the_reward(recipe: Recipe) -> bool:
    """Whether the value model's first scores are those of the whole reward, and not only of one of its parts."""
    return is_separate(recipe) and [each.weight for each in rewards_of(recipe) if each.weight] == [1]


def value_source(recipe: Recipe) -> Reward | None:
    """The first model among the rewards. None while no reward is named, as a plan allows."""
    rewards = rewards_of(recipe)
    models = [each for each in rewards if not names_function(each.spec)]
    if rewards and not models:
        raise UserError(
            "ppo.value=reward starts from a reward model, and online.reward names only functions. Add a run of "
            "`alignment reward` to it, or use ppo.value=head."
        )
    return next(iter(models), None)


def may_share_base(recipe: Recipe, sharding: str) -> bool:
    """Whether equal frozen weights of policy and value model are held once. FSDP and ZeRO-3 split each on its own."""
    return recipe.uses_adapter and sharding not in ("fsdp", "zero3")

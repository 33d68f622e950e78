"""PPO's separate value model, as the planner sees it. A value head is a few thousand weights, and is not counted."""

import contextlib
import functools
from dataclasses import dataclass, replace
from pathlib import Path

from alignment.errors import UserError
from alignment.planning import earlier_run
from alignment.recipe.origin import Origin, resolve_origin
from alignment.recipe.schema import Recipe
from alignment.recipe.shape import anatomy_of, shape_from_config
from alignment.recipe.value import is_separate, may_share_base, value_source


@dataclass(frozen=True)
class ValuePlan:
    recipe: Recipe  # A reward stage that would hold as much.
    shares_base: bool
    is_known: bool  # Otherwise it is taken to be a reward run that began from the policy, by the policy's method.


def planned(recipe: Recipe, sharding: str) -> ValuePlan | None:
    if not is_separate(recipe):
        return None
    reward, own = value_source(recipe), replace(recipe, stage="reward", output_dir=None)
    source = reward.spec if reward else None
    origin = source and (_reached if Path(source).expanduser().exists() else _reached_on_hub)(source)
    if not origin:
        return ValuePlan(own, may_share_base(recipe, sharding), is_known=False)
    try:
        shape = shape_from_config(origin.config)
    except UserError:
        raise UserError(
            f"ppo.value=reward cannot start from {source}, which is no causal model and so would see a reply's later "
            "tokens. Use ppo.value=head, or a run of `alignment reward` that began from this policy."
        ) from None
    assert recipe.model.shape is not None
    is_alike = anatomy_of(shape).layers == anatomy_of(recipe.model.shape).layers
    model = replace(recipe.model, path=str(Path(str(source)).expanduser()), shape=shape)
    own = replace(own, model=model, hw=replace(recipe.hw, share_prefixes=recipe.hw.share_prefixes and is_alike))
    rounds_alike = earlier_run.quantization(own) == earlier_run.quantization(recipe)
    is_same = origin.base == earlier_run.start(recipe).base and rounds_alike
    return ValuePlan(own, is_same and may_share_base(recipe, sharding), is_known=True)


def _reached(source: str) -> Origin | None:
    with contextlib.suppress(UserError):
        return resolve_origin(str(Path(source).expanduser()))
    return None


_reached_on_hub = functools.cache(_reached)  # The planner asks at every trial.


def notes(recipe: Recipe, sharding: str) -> list[str]:
    if not recipe.stage_spec.learns_values:
        return []
    if (value := planned(recipe, sharding)) is None:
        rehearsed = " in this rehearsal, whose tokens no reward model reads" * (recipe.ppo.value != "head")
        return [f"The value model is a head on the policy{rehearsed}."]
    base = "shares the policy's frozen base" if value.shares_base else "has a base of its own"
    assumed = "" if value.is_known else " Until that can be read, it is planned as one trained from this policy."
    return [f"The value model {base}, and starts as the reward model.{assumed}"]

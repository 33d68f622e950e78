"""What `online.reward` lists, the size of its models, and what a rehearsal uses. It runs no code of the user's."""

import contextlib
import dataclasses
import functools
import importlib.util
import json
import math
import pkgutil
import re
from collections import Counter
from pathlib import Path
from typing import Any

from alignment.errors import UserError, suggest
from alignment.recipe.anatomy import surveyed
from alignment.recipe.origin import resolve_origin
from alignment.recipe.schema import Recipe, listed

STAND_IN = f"{__name__}:stand_in"
_REHEARSED_PARAMETERS = 5e8  # A larger reward model would keep a rehearsal from running on any machine.
SHIPPED = {name: f"alignment.judging.shipped:{name}_reward" for name in ("answer", "format", "think_format")}
_WEIGHTED = re.compile(r"\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*\*\s*(.*)", re.DOTALL)
_KEYS = ("path", "weight", "label", "name")
_FORMS = "Write a list, with any weight in front, such as online.reward='[answer,0.2*format,runs/reward]'."


@dataclasses.dataclass(frozen=True)
class Reward:
    spec: str  # A shipped reward's name, a function, or a model.
    weight: float = 1.0  # With 0 it is only watched.
    label: str | None = None  # A classifier's good one.
    name: str = ""  # In `rewards/NAME/mean`. No two of a recipe's are the same.


def rewards_of(recipe: Recipe) -> list[Reward]:
    online = recipe.online
    rewards = rewards_in(online.reward)
    if online.reward_label:
        unlabelled = [each for each in rewards if not (each.label or names_function(each.spec))] or rewards
        if len(unlabelled) != 1 or unlabelled[0].label:
            raise UserError(
                "online.reward_label picks the label of one classifier. Add online.reward=ID_OR_DIR, or remove it. "
                "Among several, each takes its own: online.reward='[{path:ID,label:LABEL},...]'."
            )
        rewards[rewards.index(unlabelled[0])] = dataclasses.replace(unlabelled[0], label=online.reward_label)
    taken = Counter[str]()
    for place, reward in enumerate(rewards):
        name = wanted = reward.name or reward_name(reward.spec)
        while taken[name]:
            taken[wanted] += 1
            name = f"{wanted}_{taken[wanted]}"
        taken[name] += 1
        rewards[place] = dataclasses.replace(reward, name=name)
    return rewards


def rewards_in(value: Any) -> list[Reward]:
    """Of a value of `online.reward`, without the names and the label that the recipe gives them."""
    return [_read(entry) for entry in listed(value or None)]


def _read(entry: Any) -> Reward:
    if isinstance(entry, str) and entry.strip():
        weighted = _WEIGHTED.fullmatch(entry)
        return Reward(weighted[2], float(weighted[1])) if weighted else Reward(entry)
    if not isinstance(entry, dict) or not isinstance(entry.get("path"), str):
        raise UserError(f"online.reward has {entry!r:.80}, which names no reward. {_FORMS} See docs/rewards.md.")
    if stray := next((str(key) for key in entry if key not in _KEYS), None):
        raise UserError(f"An entry of online.reward has no key '{stray}'. {suggest(stray, _KEYS)}")
    weight, label, name = entry.get("weight", 1), entry.get("label"), entry.get("name")
    if type(weight) not in (int, float):
        raise UserError(f"The weight of {entry['path']} in online.reward is {weight!r}. Set it to a number.")
    if name is not None and not re.fullmatch(r"[\w.-]+", str(name)):
        raise UserError(f"online.reward has the name {name!r}. Use letters, digits, _, - and . only.")
    return Reward(entry["path"], float(weight), None if label is None else str(label), str(name or ""))


def check_rewards(recipe: Recipe) -> None:
    if isinstance(recipe.online.reward, dict):  # Layers would merge its keys, where a list replaces a list.
        raise UserError(f"online.reward is a mapping. {_FORMS}")
    rewards = rewards_of(recipe)
    for reward in rewards:
        if reward.spec.lower().startswith(("http://", "https://")):
            raise UserError(
                "online.reward cannot be an address. Call it from a function: online.reward=FILE.py:FUNCTION."
            )
        if not math.isfinite(reward.weight):
            raise UserError(f"The weight of {reward.spec} in online.reward is {reward.weight}. Set a finite one.")
        place = reward.spec.rpartition(":")[0] if names_function(reward.spec) else reward.spec
        if not reward.spec or (re.search(r"[,*{]", place) and not Path(place).expanduser().exists()):
            raise UserError(f"Cannot read '{reward.spec}' in online.reward. {_FORMS}")
    if rewards and not any(reward.weight for reward in rewards):
        raise UserError("Every weight in online.reward is 0, so nothing would be learned. Give one another weight.")


def respecified(value: Any, specs: list[str]) -> Any:
    """A value of `online.reward` that calls its rewards by these names, and is otherwise spelt as it was."""
    entries = [
        entry | {"path": spec} if isinstance(entry, dict) else entry.removesuffix(_read(entry).spec) + spec
        for entry, spec in zip(listed(value), specs, strict=True)
    ]
    return entries if isinstance(value, list) else entries[0]


def reward_name(spec: str) -> str:
    """For TRL's metric `rewards/NAME/mean`."""
    return spec.rpartition(":")[2] if names_function(spec) else Path(spec).name


def is_shipped(spec: str) -> bool:
    """A model or run in a folder of the same name goes first."""
    files = ("config.json", "adapter_config.json", "run.json")
    return spec in SHIPPED and not any(Path(spec, name).is_file() for name in files)


def stand_in(completions: list[str]) -> list[float]:
    """A reward that varies over any text: the share of letters."""
    return [sum(map(str.isalpha, text)) / (len(text) + 1) for text in completions]


def names_function(spec: str) -> bool:
    """Whether a reward or a judge is Python, the user's or ours, and not a model."""
    return is_shipped(spec) or re.fullmatch(r"(.+\.py|[\w.]+):\w+", spec) is not None or spec.endswith(".py")


def reward_parameters(reward: str) -> int | None:
    """0 for a function, and None for a model whose config.json is out of reach."""
    if names_function(reward):
        return 0
    path = Path(reward).expanduser()
    return _parameters(str(path)) if path.exists() else _parameters_on_hub(reward)


def _parameters(source: str) -> int | None:
    try:
        config = resolve_origin(source).config
        with contextlib.suppress(UserError):
            anatomy = surveyed(config)
            return sum(each.size for each in (*anatomy.inner, *anatomy.scorer_outer) if not each.tied)
        return _encoder_parameters(json.dumps(config))
    except UserError:
        return None


@functools.cache
def _encoder_parameters(config: str) -> int:
    return pkgutil.resolve_name("alignment.models.survey:encoder_parameters")(json.loads(config))


# The planner asks at every trial, and a Hub that cannot be reached is slow to say so.
_parameters_on_hub = functools.cache(_parameters)


def with_rehearsed_reward(recipe: Recipe, own_data: bool) -> Recipe:
    """Without vLLM, and with the stand-in for each reward that is not here and small. A function may need its data."""
    if not recipe.is_online:
        return recipe
    online = dataclasses.replace(recipe.online, vllm=False, vllm_url=None)
    rewards = rewards_of(recipe)
    kept = [each for each in rewards if _can_rehearse(each.spec, own_data)]
    if not kept:
        online = dataclasses.replace(online, reward=STAND_IN, reward_label=None)
    elif kept != rewards:
        entries = [
            {"path": each.spec, "weight": each.weight, "label": each.label}
            if each in kept
            else {"path": STAND_IN, "weight": each.weight}
            for each in rewards
        ]
        online = dataclasses.replace(online, reward=entries, reward_label=None)
    trl = {name: value for name, value in recipe.trl.items() if not name.startswith("vllm_")}
    return dataclasses.replace(recipe, online=online, trl=trl)


def _can_rehearse(reward: str, own_data: bool) -> bool:
    if is_shipped(reward):
        return own_data
    if Path(reward).expanduser().is_dir():
        return (reward_parameters(reward) or math.inf) < _REHEARSED_PARAMETERS
    place = reward.rpartition(":")[0]
    if not (place and own_data and names_function(reward)):
        return False
    if place.endswith(".py"):
        return Path(place).expanduser().is_file()
    return importlib.util.find_spec(place.partition(".")[0] or "_") is not None

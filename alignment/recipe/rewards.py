"""What `online.reward` names, as far as that can be told without running or loading it."""

import dataclasses
import importlib.util
import re
from pathlib import Path

from alignment.errors import UserError
from alignment.hub import fetch
from alignment.recipe.origin import Origin, resolve_origin
from alignment.recipe.schema import Recipe

STAND_IN = f"{__name__}:stand_in"
_REHEARSED_BYTES = 2**31  # A larger reward model would keep a rehearsal from running on any machine.


def stand_in(completions: list[str]) -> list[float]:
    """A reward for rehearsals, which varies over any text: the share of letters."""
    return [sum(map(str.isalpha, text)) / (len(text) + 1) for text in completions]


def is_function(reward: str) -> bool:
    return bool(re.fullmatch(r"(.+\.py|[\w.]+):[\w.]+", reward)) and not Path(reward).expanduser().is_dir()


def function_file(reward: str) -> Path:
    place = reward.rpartition(":")[0]
    if place.endswith(".py"):
        file = Path(place).expanduser()
    else:
        try:
            found = importlib.util.find_spec(place)
        except (ImportError, ValueError):
            found = None
        file = Path(found.origin) if found and found.origin else Path(*place.split(".")).with_suffix(".py")
    if not file.is_file():
        raise UserError(f"online.reward={reward}: there is no {place}. Give FILE.py:FUNCTION, by its path from here.")
    return file.resolve()


def model_origin(reward: str) -> Origin:
    path = Path(reward).expanduser()
    if not path.exists() and (reward.startswith((".", "/", "~", "runs/")) or reward.count("/") > 1):
        raise UserError(f"online.reward={reward}: there is no such folder. Give a reward run, or FILE.py:FUNCTION.")
    if path.is_file():
        raise UserError(f"online.reward={reward} is a file. Name a function in it, as in {reward}:FUNCTION.")
    try:
        return resolve_origin(str(path) if path.exists() else reward)
    except UserError as error:
        raise UserError(f"online.reward={reward}: {str(error).replace('model.path', 'online.reward')}") from None


def template_files(origin: Origin) -> list[Path]:
    """What decides the text that a reward model is shown."""
    source, revision = origin.tokenizer_source()
    names = ("chat_template.jinja", "tokenizer.json") if Path(source).is_dir() else ()
    return [file for name in names if (file := fetch(source, name, revision))]


def require_reward(recipe: Recipe) -> None:
    """Planning and preparing data need no reward. Training does."""
    if not recipe.is_online:
        return
    reward = recipe.online.reward
    if not reward:
        raise UserError(
            f"{recipe.stage} needs a reward. Add online.reward= with a reward run, a sequence classifier, or "
            "FILE.py:FUNCTION; smoke=true rehearses without one."
        )
    (function_file if is_function(reward) else model_origin)(reward)
    if recipe.online.vllm and importlib.util.find_spec("vllm") is None:
        raise UserError("online.vllm=true needs vLLM, which is not installed: pip install 'trl[vllm]', or leave it out.")


def with_rehearsed_reward(recipe: Recipe, own_data: bool) -> Recipe:
    """Without vLLM, and with the stand-in unless the reward is here and small. A function may need its own data."""
    if not recipe.is_online:
        return recipe
    online = dataclasses.replace(recipe.online, vllm=False, vllm_url=None)
    if not _can_rehearse(online.reward or "", own_data):
        online = dataclasses.replace(online, reward=STAND_IN, reward_label=None)
    trl = {name: value for name, value in recipe.trl.items() if not name.startswith("vllm_")}
    return dataclasses.replace(recipe, online=online, trl=trl)


def _can_rehearse(reward: str, own_data: bool) -> bool:
    try:
        if is_function(reward):
            return own_data and function_file(reward).is_file()
        if not reward or not Path(reward).expanduser().is_dir():
            return False
        base = Path(model_origin(reward).base)
    except UserError:
        return False
    return base.is_absolute() and sum(file.stat().st_size for file in base.glob("*.safetensors")) < _REHEARSED_BYTES

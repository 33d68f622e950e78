"""The front end's checks of `online.reward`: that there is one, and that a run keeps the one it began with."""

import ast
import contextlib
import importlib.util
import sys
from pathlib import Path

from alignment.checkpoints import last_whole
from alignment.errors import UserError
from alignment.files import file_hash
from alignment.judging.specs import check_scorer, find_network
from alignment.models.fingerprint import digest, fingerprint
from alignment.recipe.rewards import names_function
from alignment.recipe.rewards import reward_name as reward_name
from alignment.recipe.schema import Recipe
from alignment.runs import Run

_KEY = "online.reward"


def require_reward(recipe: Recipe) -> None:
    """Planning and preparing data need no reward. Training does."""
    if not recipe.is_online:
        return
    if not recipe.online.reward:
        raise UserError(
            f"{recipe.stage} needs a reward. Add {_KEY}= with a reward run, a sequence classifier, or "
            "FILE.py:FUNCTION; smoke=true rehearses without one."
        )
    if recipe.online.vllm and importlib.util.find_spec("vllm") is None:
        raise UserError("online.vllm=true needs vLLM, which is not here: pip install 'trl[vllm]', or leave it out.")
    check_scorer(recipe.online.reward, recipe.online.reward_label, _KEY)


def pin_reward(run: Run, recipe: Recipe) -> None:
    """Write the reward's identity into the run. It may change freely until something that it trained is saved."""
    spec, record = str(recipe.online.reward), run.record()
    now = {"spec": _absolute(spec), "fingerprint": _fingerprint(spec, recipe.online.reward_label)}
    if record.get("reward", now)["fingerprint"] != now["fingerprint"]:
        changed = f"The reward, {spec}, has changed since the run in '{run.folder}' began."
        if run.model.is_dir():
            raise UserError(f"{changed} That run has finished: choose another output_dir.")
        if checkpoint := last_whole(run.checkpoints)[0]:
            if not recipe.online.accept_changed_reward:
                raise UserError(
                    f"{changed} Restore it, choose another output_dir, or add online.accept_changed_reward=true to go "
                    "on with the new one."
                )
            deviation = f"reward: {spec} changed after step {checkpoint.step}"
            run.update(deviations=[*record.get("deviations", []), deviation])
    run.update(reward=now)


def _absolute(spec: str) -> str:
    place, mark, name = spec.rpartition(":") if names_function(spec) else (spec, "", "")
    path = Path(place).expanduser()
    is_local = place.endswith(".py") if mark else path.is_dir()
    return f"{path.resolve()}{mark}{name}" if is_local else spec


def _fingerprint(spec: str, label: str | None) -> str:
    if not names_function(spec):
        origin = find_network(spec, label, _KEY).origin
        folder = Path(origin.tokenizer_source()[0])
        texts = [*folder.glob("chat_template.jinja"), *folder.glob("tokenizer.json")] if folder.is_absolute() else []
        return digest([fingerprint(origin), [file_hash(file) for file in texts]])
    check_scorer(spec, label, _KEY)
    place = spec.rpartition(":")[0]
    file = Path(place if place.endswith(".py") else str(sys.modules[place].__file__)).expanduser().resolve()
    return digest(sorted(map(file_hash, _with_imports(file, set()))))


def _with_imports(file: Path, found: set[Path]) -> set[Path]:
    """A source file, and the files beside it that it imports."""
    found.add(file)
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for name in (getattr(node, "module", None) or "", *(alias.name for alias in node.names)):
                    beside = file.parent / f"{name.replace('.', '/')}.py"
                    if beside not in found and beside.is_file():
                        _with_imports(beside, found)
    return found

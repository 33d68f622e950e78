"""The front end's checks of `online.reward`: that there is one, that the data suits it, and that a run keeps it."""

import ast
import contextlib
import importlib.util
import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from alignment.checkpoints import last_whole
from alignment.data import gold
from alignment.data.reasoning import reasoning_and_answer
from alignment.errors import UserError
from alignment.files import file_hash
from alignment.judging.functions import FunctionScorer
from alignment.judging.judge import check_judge
from alignment.judging.prompts import Prompt
from alignment.judging.shipped import answer_reward, gold_value
from alignment.judging.specs import check_scorer, find_network
from alignment.models.fingerprint import digest, fingerprint
from alignment.recipe.rewards import Reward, is_shipped, names_function, rewards_of
from alignment.recipe.rewards import reward_name as reward_name
from alignment.recipe.schema import Recipe, listed
from alignment.runs import Run

_KEY = "online.reward"


def require_reward(recipe: Recipe) -> None:
    """Planning and preparing data need no reward. Training does."""
    if not recipe.is_online:
        return
    if not recipe.online.reward:
        raise UserError(
            f"{recipe.stage} needs a reward. Add {_KEY}= with `answer`, a reward run, a sequence classifier, or "
            "FILE.py:FUNCTION; smoke=true rehearses without one."
        )
    if recipe.online.vllm and importlib.util.find_spec("vllm") is None:
        raise UserError("online.vllm=true needs vLLM, which is not here: pip install 'trl[vllm]', or leave it out.")
    for reward in rewards_of(recipe):
        check_scorer(reward.spec, reward.label, _KEY, dict(recipe.commits))


def check_rows(recipe: Recipe, rows: Any) -> list[str]:
    """Refuses prepared prompts that lack what a reward function needs. Returns notes on those that lack it in part."""
    functions = [FunctionScorer(each.spec, _KEY) for each in rewards_of(recipe) if names_function(each.spec)]
    columns, notes = gold.column_names(rows["columns"]) if functions else [], []
    for scorer in functions:
        scorer.known_columns = columns
        scorer.check_arguments()
        if scorer.function is answer_reward and (lacking := _without_gold(rows)):
            if lacking == len(rows):
                cause = "no gold answer ends in one that it can check" if gold.STORED in columns else "no row has one"
                raise UserError(f"{scorer.name} compares replies with a gold answer, and {cause}. {gold.CURE}")
            notes.append(
                f"{lacking:,} of the {len(rows):,} training rows have no gold answer that {scorer.name} can check, so "
                "it does not apply to them."
            )
    return notes


def _without_gold(rows: Any) -> int:
    pairs = zip(rows["turns"], rows["columns"], strict=True)
    prompts = (Prompt((), json.loads(turns), json.loads(columns)) for turns, columns in pairs)
    return sum(not each.gold or gold_value(reasoning_and_answer(each.gold)[1], each.text) is None for each in prompts)


def pin_judge(run: Run, recipe: Recipe) -> None:
    """Write the commit of a judge on the Hub into the run, unless it has one already."""
    commits = run.record().get("commits", {})
    pinned = recipe.commits | commits
    check_judge(recipe.eval, commits=pinned)
    if pinned != commits:
        run.update(commits=pinned)


def pinned_rewards(run: Run, recipe: Recipe) -> list[Reward]:
    """The run knows where they lie, from whatever folder this is called. None at all, for a model without its run."""
    specs = listed(run.record().get("reward", {}).get("spec"))
    return [replace(reward, spec=spec) for reward, spec in zip(rewards_of(recipe), specs, strict=False)]


def pin_reward(run: Run, recipe: Recipe) -> None:
    """Write the reward's identity into the run. It may change freely until something that it trained is saved."""
    rewards, record = rewards_of(recipe), run.record()
    commits = recipe.commits | record.get("commits", {})
    specs, marks = [_absolute(each.spec) for each in rewards], [_fingerprint(each, commits) for each in rewards]
    now = {"spec": specs, "fingerprint": marks} if len(rewards) > 1 else {"spec": specs[0], "fingerprint": marks[0]}
    was = listed(record.get("reward", now)["fingerprint"])
    spec = " and ".join(each.spec for each, mark in zip(rewards, marks, strict=True) if mark not in was)
    spec = spec or "in its order"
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
    run.update(reward=now, commits=commits)


def _absolute(spec: str) -> str:
    if is_shipped(spec):
        return spec
    place, mark, name = spec.rpartition(":") if names_function(spec) else (spec, "", "")
    path = Path(place).expanduser()
    is_local = place.endswith(".py") if mark else path.is_dir()
    return f"{path.resolve()}{mark}{name}" if is_local else spec


def _fingerprint(reward: Reward, commits: dict[str, str]) -> str:
    spec, label = reward.spec, reward.label
    if is_shipped(spec):
        return spec
    if not names_function(spec):
        origin = find_network(spec, label, _KEY, commits).origin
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

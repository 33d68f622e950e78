"""`alignment compare`: what differs between runs, and how each did. Needs no torch."""

import json
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from alignment.errors import UserError
from alignment.files import file_hash
from alignment.planning.plan import Plan
from alignment.recipe.identity import experiment
from alignment.recipe.schema import Recipe
from alignment.results.findings import Findings, read_findings, reading
from alignment.runs import Run

_PLAN_KEYS = ("card", "devices", "nodes", "precision", "sharding", "offload", "micro_batch", "attention")
_SAMPLED = ("kl", "length", "repetition", "unstopped", "surprise", "reward", "judge_score", "win_rate")
_JUDGED = ("judge_score", "win_rate")


@dataclass
class _Entry:
    name: str
    run: Run
    record: dict[str, Any]
    recipe: Recipe
    plan: Plan | None
    found: Findings


def find_runs(folders: Sequence[str]) -> list[Run]:
    """Each folder is a run, or holds runs, as a sweep's output_dir does."""
    runs: dict[Path, Run] = {}
    for folder in (Path(text).expanduser() for text in folders):
        # A shell pattern such as `sweep/*` also matches the files beside the runs.
        if folder.is_file() and len(folders) > 1:
            continue
        if not folder.is_dir():
            raise UserError(f"There is no folder '{folder}'. Give runs, or a folder that holds them.")
        if not (found := _runs_in(folder, depth=2)):
            raise UserError(f"'{folder}' is not a run and holds none. Give a run's or a sweep's output_dir.")
        runs |= {run.folder: run for run in found}
    if not runs:
        raise UserError("Those are all files. Give runs, or a folder that holds them.")
    return list(runs.values())


def _runs_in(folder: Path, depth: int) -> list[Run]:
    if (run := Run(folder)).exists():
        return [run]
    inner = [path for path in folder.glob("[!.]*") if os.access(path, os.X_OK) and path.is_dir()] if depth else []
    return [run for path in sorted(inner, key=_by_value) for run in _runs_in(path, depth - 1)]


def _by_value(folder: Path) -> list[Any]:
    """So that lr=5e-7 comes before lr=1e-6, and r=8 before r=16."""
    parts = re.split(r"(\d+(?:\.\d+)?(?:e-\d+)?)", folder.name)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]


def compare(runs: Sequence[Run]) -> dict[str, Any]:
    """What `--json` prints."""
    parent = os.path.commonpath([run.folder.parent for run in runs])
    entries = [_entry(run, str(run.folder.relative_to(parent))) for run in runs]
    settings = [_settings(entry) for entry in entries]
    keys = _differing(settings)
    # Within one experiment the plan is all that sets runs apart. Otherwise only its rounding bears on a result.
    twins = len({json.dumps(each, sort_keys=True) for each in settings}) < len(entries)
    for entry, each in zip(entries, settings, strict=True):
        each |= {f"plan.{key}": getattr(entry.plan, key, None) for key in (_PLAN_KEYS if twins else ["precision"])}
    planned = [each for entry, each in zip(entries, settings, strict=True) if entry.plan]
    keys += [key for key in _differing(planned) if key.startswith("plan.")]
    keys += _changed_inputs(entries, settings, keys)
    return {
        "differing": keys,
        "runs": [
            _result(entry, {key: each.get(key) for key in keys}) for entry, each in zip(entries, settings, strict=True)
        ],
        "cautions": _cautions([entry for entry in entries if entry.found.figures]),
    }


def _entry(run: Run, name: str) -> _Entry:
    found = read_findings(run)
    with reading(run):
        return _Entry(name, run, run.record(), run.recipe(), Plan.of(run) if run.plan_file.is_file() else None, found)


def _settings(entry: _Entry) -> dict[str, Any]:
    return {
        key: int(value) if isinstance(value, float) and value.is_integer() else value
        for key, value in experiment(entry.recipe).items()
    }


def _differing(settings: list[dict[str, Any]]) -> list[str]:
    """A section that only some runs have, such as `lora`, is told by `method` or `stage`; it counts among those."""
    sections = [{key.partition(".")[0] for key in each} | {"trl"} for each in settings]

    def differs(key: str) -> bool:
        section, dot, _ = key.partition(".")
        values = [each.get(key) for each, own in zip(settings, sections, strict=True) if section in own or not dot]
        return any(value != values[0] for value in values)

    return list(filter(differs, dict.fromkeys(key for each in settings for key in each)))


def _changed_inputs(entries: list[_Entry], settings: list[dict[str, Any]], keys: list[str]) -> list[str]:
    """A file or a model may change under one name, which no key shows."""
    for entry, each in zip(entries, settings, strict=True):
        each |= {"data hash": entry.record["data"]["digest"][:8], "model hash": entry.record["weights"][:8]}
    causes = {
        "data hash": ("data.", "model.", "stage", "train.seed", "train.max_", "train.packing", "train.assistant_only"),
        "model hash": ("model.",),
    }
    return [
        name
        for name, told_by in causes.items()
        if len({each[name] for each in settings}) > 1 and not any(key.startswith(told_by) for key in keys)
    ]


def _result(entry: _Entry, settings: dict[str, Any]) -> dict[str, Any]:
    found = entry.found
    return {
        "name": entry.name,
        "folder": str(entry.run.folder),
        "stage": entry.recipe.stage,
        "experiment_id": entry.record["experiment_id"],
        "settings": settings,
        "status": found.status,
        "progress": found.progress,
        "error": entry.record.get("error") if found.status == "failed" else None,
        "last_loss": found.metrics[-1].get("loss") if found.metrics else None,
        "verdict": found.verdict,
        "reason": found.reason,
        "flags": found.flags,
        "rows": found.evaluation.get("rows", 0),
        "figures": {name: asdict(figure) for name, figure in found.figures.items()},
        "deviations": entry.record.get("deviations", []),
    }


def _held_out(entry: _Entry) -> tuple[Any, ...]:
    evaluation, file = entry.found.evaluation, entry.run.data / "eval.arrow"
    rows, own = evaluation.get("rows", 0), entry.record["data"]
    # The run's digest also covers its training rows. The seed picks the rows when they are not all scored.
    picked_by = entry.recipe.train.seed if rows < own["eval_rows"] else None
    return file_hash(file) if file.is_file() else own["digest"], rows, picked_by


def _sampling(entry: _Entry) -> tuple[Any, ...]:
    return tuple(entry.found.evaluation.get(key) for key in ("prompts", "max_new_tokens", "temperature"))


def _ranks_by_itself(entry: _Entry) -> bool:
    return entry.recipe.stage_spec.ranks_answers and not entry.recipe.stage_spec.reference


# What must agree, the figures that rest on it (None: all), and what is said when it does not.
_GROUNDS: list[tuple[Callable[[_Entry], Any], tuple[str, ...] | None, str]] = [
    (lambda entry: entry.recipe.stage, None, "The stages differ, and each has figures of its own"),
    (_held_out, None, "The held-out rows or their tokens differ, so no figure is comparable"),
    (
        lambda entry: entry.record["weights"],
        None,
        "The starting models differ, and verdicts, KL, win rates and DPO's and KTO's figures are relative to them",
    ),
    (
        lambda entry: entry.recipe.loss.beta if entry.recipe.stage_spec.ranks_answers else None,
        ("margin",),
        "A margin is scaled by loss.beta, so margins are not comparable",
    ),
    (
        lambda entry: entry.recipe.loss_types if _ranks_by_itself(entry) else None,
        ("accuracy", "margin"),
        "Each loss ranks answers by its own reward, so accuracies and margins are not comparable",
    ),
    (
        lambda entry: entry.found.evaluation.get("judge"),
        _JUDGED,
        "The judges differ, so their figures are not comparable",
    ),
    (lambda entry: entry.recipe.online.reward, ("reward",), "The rewards differ, so their scores are not comparable"),
    (_sampling, _SAMPLED, "Replies were sampled with other settings, so their figures are not comparable"),
]


def _cautions(entries: list[_Entry]) -> list[dict[str, Any]]:
    cautions = []
    for ground, figures, text in _GROUNDS:
        groups: dict[str, list[str]] = {}
        for entry in entries:
            if (figures is None or entry.found.figures.keys() & figures) and (value := ground(entry)) is not None:
                groups.setdefault(str(value), []).append(entry.name)
        if len(groups) > 1:
            cautions.append({"text": text, "groups": list(groups.values())})
    return cautions

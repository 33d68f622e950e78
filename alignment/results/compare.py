"""`alignment compare`: what differs between runs, and how each did. Needs no torch."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from alignment.errors import UserError
from alignment.planning.plan import Plan
from alignment.recipe.identity import experiment
from alignment.results.comparable import Entry, cautions, grounds_of
from alignment.results.findings import read_findings, reading
from alignment.results.ranking import check_observations, ranking
from alignment.runs import Run

_PLAN_KEYS = ("card", "devices", "nodes", "precision", "sharding", "offload", "micro_batch", "attention")
# The keys, or their beginnings, that decide which rows are held out and what their tokens are.
DECIDES_ROWS = (
    "data.", "model.", "stage", "train.seed", "train.max_length", "train.max_prompt_length", "train.packing",
    "train.assistant_only",
)  # fmt: skip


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


def compare(runs: Sequence[Run], by: str | None = None) -> dict[str, Any]:
    """What `--json` prints. `by` names the figure to rank by."""
    parent = os.path.commonpath([run.folder.parent for run in runs])
    entries, damaged = [], []
    for run in runs:
        name = str(run.folder.relative_to(parent))
        try:
            entries.append(_entry(run, name))
        except UserError as error:
            damaged.append({"name": name, "folder": str(run.folder), "error": str(error)})
    if not entries:
        raise UserError(damaged[0]["error"])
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
        "cautions": cautions([entry for entry in entries if entry.found.figures]),
        "ranking": ranking(entries, by),
        "damaged": damaged,
    }


def _entry(run: Run, name: str) -> Entry:
    """Reads all that will be needed of it, so that damage shows here."""
    found = read_findings(run)
    with reading(run):
        entry = Entry(name, run, run.record(), run.recipe(), Plan.of(run) if run.plan_file.is_file() else None, found)
        _result(entry, _settings(entry) | _hashes(entry))
        entry.grounds = grounds_of(entry)
        for name in entry.found.figures:
            check_observations(entry.observed(name))
        return entry


def _hashes(entry: Entry) -> dict[str, str]:
    return {"data hash": entry.record["data"]["digest"][:8], "model hash": entry.record["weights"][:8]}


def _settings(entry: Entry) -> dict[str, Any]:
    return {
        key: int(value) if isinstance(value, float) and value.is_integer() else value
        for key, value in experiment(entry.recipe).items()
    }


def _differing(settings: list[dict[str, Any]]) -> list[str]:
    """A section that only some runs have, such as `lora`, is told by `method` or `stage`; it counts among those."""
    sections = [{key.partition(".")[0] for key in each} | {"trl", "images"} for each in settings]

    def differs(key: str) -> bool:
        section, dot, _ = key.partition(".")
        values = [each.get(key) for each, own in zip(settings, sections, strict=True) if section in own or not dot]
        return any(value != values[0] for value in values)

    return list(filter(differs, dict.fromkeys(key for each in settings for key in each)))


def _changed_inputs(entries: list[Entry], settings: list[dict[str, Any]], keys: list[str]) -> list[str]:
    """A file or a model may change under one name, which no key shows."""
    for entry, each in zip(entries, settings, strict=True):
        each |= _hashes(entry)
    causes = {"data hash": DECIDES_ROWS, "model hash": ("model.",)}
    return [
        name
        for name, told_by in causes.items()
        if len({each[name] for each in settings}) > 1 and not any(key.startswith(told_by) for key in keys)
    ]


def _result(entry: Entry, settings: dict[str, Any]) -> dict[str, Any]:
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
        "benchmarks": {task: asdict(figure) for task, figure in found.benchmarks.items()},
        "deviations": entry.record.get("deviations", []),
    }

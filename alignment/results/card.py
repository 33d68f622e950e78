"""The model card of an exported model."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from alignment.recipe.identity import experiment
from alignment.runs import Run


def model_card(run: Run, drift: dict[str, Any]) -> str:
    record, recipe, origin = run.record(), run.recipe(), run.origin()
    header: dict[str, Any] = {
        "library_name": "transformers",
        "pipeline_tag": "text-classification" if recipe.stage == "reward" else "text-generation",
        "tags": ["alignment-recipes", "trl", recipe.stage],
    }
    if not Path(origin.base).is_absolute():
        header["base_model"] = origin.base
    data = {key: record["data"].get(key) for key in ("shape", "read", "kept", "dropped", "train_rows", "digest")}
    evaluation = json.loads(run.eval_file.read_text()) if run.eval_file.is_file() else {}
    # Sampled replies quote the user's data, which a card may be published without.
    results = {key: value for key, value in evaluation.items() if key != "replies"}
    sections = {
        "Stages": public_chain(run),
        "Recipe": {key: _public(value) for key, value in experiment(recipe).items()},
        "Data": data,
        "Deviations": record["deviations"] or "none",
        "Results on held-out rows": results if results.get("rows") else "not evaluated",
        "Drift of this export from the trained model": drift,
    }
    body = "".join(f"\n## {title}\n\n{_block(value)}" for title, value in sections.items())
    title = f"# A model trained with {recipe.stage}\n\nTrained and exported with alignment-recipes.\n"
    return f"---\n{yaml.safe_dump(header)}---\n\n{title}{body}"


def public_chain(run: Run) -> list[dict[str, Any]]:
    return [{**link, "from": _public(link["from"])} for link in run.record()["chain"]]


def _public(value: Any) -> Any:
    """Without the folders of the machine that trained it, and with counts as whole numbers."""
    if isinstance(value, str) and value.startswith("/"):
        return Path(value).name
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _block(value: Any) -> str:
    """Fenced by more backticks than it holds, so that names and paths stay text."""
    text = f"{value}\n" if isinstance(value, str) else yaml.safe_dump(value, sort_keys=False, allow_unicode=True)
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}yaml\n{text}{fence}\n"

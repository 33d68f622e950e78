"""The model card of an exported model. It may be published, so it holds no reply, local folder or endpoint."""

import functools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from jinja2.sandbox import SandboxedEnvironment

from alignment.data.template import Template
from alignment.recipe.identity import experiment
from alignment.recipe.rewards import respecified, rewards_of
from alignment.results.card_images import images_code, images_text
from alignment.results.display import counted, number, span, visible
from alignment.results.findings import Figure, Findings, measured_benchmarks, read_findings
from alignment.results.summaries import benchmark_scope, validation_text
from alignment.runs import Run

_LOCAL = ("/", "~/", "./", "../")
_PATH = re.compile(r"(?<![\w./:-])(?:~|\.{1,2})?/(?:[^\s/'\"]+/)+")
_URL = re.compile(r"https?://[^\s'\"]*[^\s'\".,;)]", re.IGNORECASE)


def model_card(
    run: Run,
    drift: dict[str, Any],
    tokenizer: Any = None,
    loading: tuple[str, dict[str, Any]] | None = None,
    vision: Any = None,
) -> str:
    """`loading` is the name of the Auto class that loads the model, and its options.

    `vision` is the `Vision` of a model that was trained on images.
    """
    record, recipe, origin, found = run.record(), run.recipe(), run.origin(), read_findings(run)
    scores, images = recipe.stage_spec.is_scorer, record["data"].get("images")
    header: dict[str, Any] = {
        "library_name": "transformers",
        "pipeline_tag": "text-classification" if scores else "image-text-to-text" if vision else "text-generation",
        "tags": ["alignment-recipes", "trl", recipe.stage],
    }
    if not Path(origin.base).is_absolute():
        header["base_model"] = origin.base
    settings = experiment(recipe)
    specs = [each.spec for each in rewards_of(recipe)]
    if specs:  # A weight may stand in front of a path.
        settings["online.reward"] = respecified(recipe.online.reward, _public(specs))
    paths = list(_paths([settings, specs, recipe.eval.judge, found.evaluation.get("judge"), str(run.folder)]))
    data = {key: record["data"].get(key) for key in ("shape", "read", "kept", "dropped", "train_rows", "digest")}
    selected = found.validation.get("selected_step")
    chosen = bool(found.validation.get("chose")) and record["chain"][-1].get("step", selected) == selected
    asking = images_code(recipe.images, scores, bool(vision.placeholder)) if vision else ""
    sections = {
        "Results on held-out rows": _results(found, paths, chosen),
        **({"Benchmarks": _benchmarks(found, paths)} if found.benchmarks else {}),
        **({"Images": images_text(recipe.images, images)} if vision else {}),
        **({"Loading": _loading(*loading, asking)} if loading else {}),
        **({"Chat template arguments": _serving(_public(args))} if (args := _template_args(tokenizer)) else {}),
        "Stages": _block(public_chain(run)),
        "Recipe": _block(_public(settings)),
        "Data": _block(data),
        "Deviations": _block([_scrubbed(line, paths) for line in record["deviations"]] or "none"),
        "Drift of this export from the trained model": _block(drift),
    }
    if published := record.get("published"):
        sections["The published run that it follows, and that run's own results"] = _block(
            {key: published.get(key) for key in ("id", "title", "source", "hardware")}
            | {"results": [{each["name"]: each["value"]} for each in published.get("results") or []]}
        )
    body = "".join(f"\n## {title}\n\n{text}" for title, text in sections.items())
    title = f"# A model trained with {recipe.stage}\n\nTrained and exported with alignment-recipes.\n"
    variants = {"DoRA": recipe.lora.use_dora, "rsLoRA": recipe.lora.use_rslora}
    if recipe.uses_adapter and (used := [name for name in variants if variants[name]]):
        header["tags"] += [name.lower() for name in used]
        title += f"Its last stage trained an adapter with {' and '.join(used)}, which is merged into these weights.\n"
    return f"---\n{yaml.safe_dump(header)}---\n\n{title}{body}"


def public_chain(run: Run) -> list[dict[str, Any]]:
    return [{**link, "from": _public(link["from"])} for link in run.record()["chain"]]


def _loading(auto: str, options: dict[str, Any], asking: str) -> str:
    """`asking` is the code that shows it an image."""
    arguments = "".join(f", {name}={value!r}" for name, value in options.items())
    imports = f"from transformers import {auto}"
    if asking:
        imports, asking = f"from PIL import Image, ImageOps\n{imports}, AutoProcessor", f"\n{asking}"
    code = _block(f"{imports}\n\nmodel = {auto}.from_pretrained(folder{arguments}){asking}", "python")
    if options.get("trust_remote_code"):
        return f"transformers has no class of its own for this model, so it runs the Python in this folder.\n\n{code}"
    return code


def _template_args(tokenizer: Any) -> dict[str, Any]:
    """Read from the template, which also holds those that an earlier stage set."""
    lines = Template(tokenizer).defaults if tokenizer else {}
    return {name: getattr(SandboxedEnvironment().from_string(line).module, name) for name, line in lines.items()}


def _serving(args: dict[str, Any]) -> str:
    as_json = json.dumps(args, ensure_ascii=False)
    return "\n".join(
        [
            "The model was trained with these arguments, which are its chat template's defaults. Some servers set "
            "their own, so pass them too. In transformers:\n",
            _block(f"tokenizer.apply_chat_template(messages, add_generation_prompt=True, **{args!r})", "python"),
            "In the body of a request to vLLM, SGLang or llama.cpp:\n",
            _block(f'{{"chat_template_kwargs": {as_json}}}', "json"),
        ]
    )


def _results(found: Findings, paths: list[str], chosen: bool) -> str:
    """`chosen`: validation picked this very model."""
    judge = found.evaluation.get("judge") or ""
    plain = functools.partial(_plain, paths=paths, judge=judge)
    if not (found.verdict or found.figures):
        return "Not evaluated.\n"
    evaluation, parts = found.evaluation, []
    if found.verdict:
        parts.append(
            f"**Verdict: {found.verdict}**, against the model that it started from. {plain(found.brief_reason)}"
        )
    if evaluation.get("measured"):
        parts.append(plain(evaluation["measured"]))
    if remarks := [*found.flags, *(evaluation.get("notes") or [])]:
        parts.append("\n".join(f"- {plain(line)}" for line in remarks))
    if found.figures:
        judged = f" The judge was {plain(judge)}." if judge else ""
        rows = [["Figure", "Value (95% interval)", "Before", "Change (95% interval)"], ["---"] * 4]
        rows += [[plain(figure.label), *_cells(figure)] for figure in found.figures.values()]
        parts.append(f"From {counted(evaluation.get('rows', 0), 'row')}.{judged}")
        parts.append(_table(rows))
    if chosen:
        parts.append(plain(validation_text(found.validation, marked=False)))
    return "\n\n".join(parts) + "\n"


def _benchmarks(found: Findings, paths: list[str]) -> str:
    rows = [["Benchmark", "Score (95% interval)", "Before", "Change (95% interval)"], ["---"] * 4]
    for task, each in measured_benchmarks(found.evaluation).items():
        name = f"{each['label']}, {each['metric']}{' in %' * bool(each['unit'])} ({benchmark_scope(each)})"
        rows.append([_plain(name, paths, each["judge"] or ""), *_cells(found.benchmarks[task])])
    return _table(rows) + "\n"


def _table(rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _plain(text: str, paths: list[str], judge: str) -> str:
    # An endpoint is named "MODEL at HOST".
    text = text.replace(judge, re.sub(r" at [\w.:-]+$", "", judge))
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", " ".join(visible(_scrubbed(text, paths)).split()))


def _cells(figure: Figure) -> list[str]:
    value = number(figure.value) + (f" ({span(figure.interval)})" if figure.interval else "")
    if figure.before is None:
        return [value, "", ""]
    change = number(figure.difference, True, figure.before) + (
        f" ({span(figure.change, True)})" if figure.change else ""
    )
    return [value, number(figure.before), change]


def _paths(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _paths(inner)
    elif isinstance(value, str) and value.startswith(_LOCAL) and Path(value).name:
        yield value


def _scrubbed(text: str, paths: list[str]) -> str:
    """A sentence with only the last part of each path. Known paths go first, since they may hold spaces."""
    text = _URL.sub("(URL left out)", text)
    for path in sorted(paths, key=len, reverse=True):
        text = text.replace(path, Path(path).name)
    return _PATH.sub("", text)


def _public(value: Any) -> Any:
    """Without the folders and servers of the machine that trained it, and with counts as whole numbers."""
    if isinstance(value, dict):
        return {key: _public(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_public, value))
    if isinstance(value, str):
        return Path(value).name if value.startswith(_LOCAL) else _URL.sub("(URL left out)", value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _block(value: Any, language: str = "yaml") -> str:
    """Fenced by more backticks than it holds, so that names and paths stay text."""
    text = f"{value}\n" if isinstance(value, str) else yaml.safe_dump(value, sort_keys=False, allow_unicode=True)
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{text}{fence}\n"

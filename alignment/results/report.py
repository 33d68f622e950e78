"""report.html: one file that needs no network and no JavaScript. Reads the run directory only, and needs no torch."""

import functools
import re
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from alignment.errors import UserError
from alignment.files import write_atomically
from alignment.planning.plan import Plan
from alignment.results import charts, display
from alignment.results.findings import other_evaluations, read_findings, reading
from alignment.results.summaries import benchmark_scope, beside_published, validation_text
from alignment.results.thumbnails import thumbnails
from alignment.runs import Run

MOST_REPLIES = 100


def write_report(run: Run, file: Path | None = None) -> Path:
    """For a run in any status. `file` defaults to the run's own report.html."""
    page, file = report_html(run), file or run.report_file
    try:
        write_atomically(file, page)
    except OSError as error:
        raise UserError(
            f"Cannot write {file}: {error.strerror}. `alignment report RUN --output FILE` writes it elsewhere."
        ) from None
    return file


def report_html(run: Run) -> str:
    found = read_findings(run)
    with reading(run):
        record, recipe, recipe_text = run.record(), run.recipe(), run.recipe_file.read_text(encoding="utf-8")
        plan = Plan.of(run) if run.plan_file.is_file() else None
    replies = found.evaluation.get("all_replies") or found.evaluation.get("replies") or []
    return _template().render(
        name=run.folder.name,
        model=Path(str(recipe.model.path)).name if recipe.model.name == "custom" else recipe.model.name,
        record=record,
        recipe=recipe,
        recipe_text=recipe_text,
        plan=plan,
        found=found,
        evaluation=found.evaluation,
        replies=replies,
        thumbnails=thumbnails(run, replies[:MOST_REPLIES]),
        others=other_evaluations(run),
        most_replies=MOST_REPLIES,
        curves=charts.curves(found.metrics),
        validated=charts.validation_curves(found.metrics, found.validation),
        beside=beside_published(found.evaluation),
        steps_a_point=charts.steps_a_point(found.metrics),
        calibration=charts.calibration(found.evaluation.get("calibration") or []),
    )


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("page")),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["gauge"] = charts.gauge
    environment.filters |= {
        "number": display.number,
        "span": display.span,
        "score": display.score,
        "points": display.points,
        "scope": benchmark_scope,
        "validation_text": validation_text,
        "breakable": _breakable,
        "counted": display.counted,
        "without_secrets": display.without_secrets,
        "commas": "{:,}".format,
        "percent": "{:.1%}".format,
        "gib": _gib,
        "sentence": lambda text: text[:1].upper() + text[1:],
        "prose": _prose,
    }
    return environment.get_template("report.html.jinja")


def _as_text(value: Any) -> Any:
    return display.visible(value) if type(value) is str else value


def _prose(text: str) -> Markup:
    """One of our own messages, in which backticks mark a command."""
    parts = display.visible(text).split("`")
    if len(parts) % 2 == 0:
        parts = ["`".join(parts)]
    return Markup().join(Markup("<code>{}</code>").format(part) if at % 2 else part for at, part in enumerate(parts))


def _breakable(name: str) -> Markup:
    """A metric's name may break after an underscore or a comma."""
    return Markup("<wbr>").join(re.split(r"(?<=[_,])", display.visible(name)))


def _gib(size: float) -> str:
    return f"{size * 1024:.0f} MiB" if 0 < size < 0.1 else f"{size:.2f} GiB"

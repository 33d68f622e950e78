"""Holds the planner's memory model against published runs, traces of our own step, and real runs on CPU."""

import argparse
import contextlib
import json
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from alignment.console import quiet_libraries  # noqa: E402
from alignment.errors import RunFailed, UserError  # noqa: E402
from scripts.memory_check import cases, published  # noqa: E402

DEFAULT_OBSERVATIONS = ROOT.parent / "shared" / "facts" / "memory-observations.yaml"
PARTS = ("observations", "traces", "cpu", "sharded", "current", "images")
MEDIAN_LIMIT, WORST_LIMIT, FITS_SHARE, OWN_LIMIT = 0.05, 0.15, 0.8, 0.10

Results = list[dict[str, Any]]


def _each(compare: Callable[[cases.Case], dict[str, Any]], chosen: Iterable[cases.Case]) -> Results:
    results = []
    for case in chosen:
        print(f"... {case.id}", file=sys.stderr, flush=True)
        results.append(compare(case))
    return results


def check(parts: list[str], observations: Path) -> dict[str, Any]:
    report: dict[str, Any] = {}
    if "observations" in parts:
        report["observations"] = published.compare(observations)
        report["summary"] = published.summarize(report["observations"])
    # These import torch, which the first part does without.
    for part, chosen in (("traces", cases.TRACED), ("current", cases.CURRENT), ("images", cases.IMAGES)):
        if part in parts:
            quiet_libraries()
            from scripts.memory_check import traced

            report[part] = _each(traced.compare, chosen)
    for part, chosen in (("cpu", cases.MEASURED), ("sharded", cases.SHARDED)):
        if part in parts:
            quiet_libraries()
            from scripts.memory_check import measured

            with tempfile.TemporaryDirectory() as folder:
                report[part] = _each(measured.Bench(Path(folder)).compare, chosen)
    return report | {"misses": misses(report)}


def misses(report: dict[str, Any]) -> list[str]:
    """The targets that are not met."""
    found = []
    if summary := report.get("summary"):
        for name, limit in (("median_error", MEDIAN_LIMIT), ("worst_error", WORST_LIMIT)):
            if (summary[name] or 0) > limit:
                found.append(f"{name} is {summary[name]:.1%}, above {limit:.0%}")
        found += [f"{name} ran out of memory and is called a fit" for name in summary["known_ooms_called_fits"]]
        if summary["fits_called_fits"] < FITS_SHARE * summary["fits"]:
            found.append(f"only {summary['fits_called_fits']} of {summary['fits']} fits are called fits")
    for part in PARTS[1:]:
        wrong = [each for each in report.get(part, []) if abs(each["error"]) > OWN_LIMIT]
        found += [f"{each['id']} is off by {each['error']:+.1%}" for each in wrong]
    return found


def as_text(report: dict[str, Any]) -> str:
    lines = []
    for part in (part for part in PARTS if part in report):
        width = max((len(each["id"]) for each in report[part]), default=0) + 2
        lines += ["", f"{part:<{width}}predicted_gib  observed_gib    error"]
        lines += [f"{each['id']:<{width}}{_figures(each)}" for each in report[part]]
    if "summary" in report:
        lines += ["", *(f"{name}: {value}" for name, value in report["summary"].items())]
    lines += ["", *([f"MISSED: {miss}" for miss in report["misses"]] or ["Every target is met."])]
    return "\n".join(lines[1:])


def _figures(result: dict[str, Any]) -> str:
    if result.get("out_of_scope"):
        return f"out of scope: {result['out_of_scope']}"
    predicted, observed = result["predicted_gib"], result["observed_gib"]
    text = f"{predicted:13.2f}" + (f"{observed:14.2f}{predicted / observed - 1:+9.1%}" if observed else " " * 23)
    if "outcome" in result:
        text += f"  predicted_fits={result['predicted_fits']} outcome={result['outcome']} grade={result['grade']}"
        text += f" metric={result['metric']}" if observed else ""
    return text


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("observations", nargs="?", type=Path, help="published figures; docs/memory.md has the format")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--part",
        action="append",
        choices=PARTS,
        help="run this part; may be repeated. Default: the observations alone when a file is named, "
        "else all but `sharded`, `current` and `images`, which take longest",
    )
    args = parser.parse_args()
    parts = args.part or list(PARTS[:1] if args.observations else PARTS[:3])
    if not (args.part or args.observations or DEFAULT_OBSERVATIONS.exists()):
        print("No file of observations is named, so published runs are not compared.", file=sys.stderr)
        parts.remove("observations")
    try:
        with contextlib.redirect_stdout(sys.stderr):
            report = check(parts, args.observations or DEFAULT_OBSERVATIONS)
    except (UserError, RunFailed) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    print(json.dumps(report) if args.json else as_text(report))
    return 1 if report["misses"] else 0


if __name__ == "__main__":
    sys.exit(main())

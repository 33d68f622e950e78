"""Writes the tables of docs/selftest.md from the result files in docs/selftests/."""

import json
from pathlib import Path
from typing import Any

from alignment.selftest.display import counts, size, times

DOCS = Path(__file__).resolve().parents[1] / "docs"
PAGE, RESULTS = DOCS / "selftest.md", DOCS / "selftests"
BEGIN, END = "<!-- Written by scripts/selftest_table.py. -->\n", "<!-- End of the tables. -->\n"


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def _figures(record: dict[str, Any], kind: str) -> list[dict[str, Any]]:
    """Of the checks of one kind that gave any. One that fell back to a safer path did not measure the product."""
    own = [check["figures"] for check in record["checks"] if check["name"].startswith(f"{kind}/")]
    return [each for each in own if (proof := each.get("self_check")) and proof["path"] == proof["planned"]]


def _machine_row(name: str, record: dict[str, Any]) -> list[str]:
    gpus = record["machine"]["gpus"]
    ratios = [figures["ratio"] for figures in _figures(record, "memory")]
    return [
        f"[{name}](selftests/{name}.json)",
        f"{len(gpus)} x {gpus[0]['name']}" if gpus else "CPU, at tiny sizes",
        record["packages"]["torch"],
        record["date"],
        counts(record),
        f"{record['seconds']:.0f}",
        f"{min(ratios):.0%} to {max(ratios):.0%}" if ratios else "",
    ]


def _speed_row(name: str, figures: dict[str, Any]) -> list[str]:
    ours = figures["ours"]
    return [
        name,
        f"{size(figures['parameters'])}, {figures['method']}, {figures['precision']}",
        f"{ours['rows_per_second']:.1f}",
        *(times(figures[column]) if figures[column] else "did not run" for column in ("tuned", "defaults")),
        f"{ours['share_of_matmul_peak']:.0%} of {figures['matmul_peak_tflops']:.0f} TFLOP/s",
    ]


def written(folder: Path = RESULTS) -> str:
    records = {file.stem: json.loads(file.read_text()) for file in sorted(folder.glob("*.json"))}
    header = ["File", "Machine", "torch", "Date", "Checks", "Seconds", "Peak memory against plan"]
    text = _table(header, [_machine_row(name, record) for name, record in records.items()])
    on_gpus = {name: record for name, record in records.items() if record["machine"]["gpus"]}
    if not on_gpus:
        return f"**No GPU has run the self-test yet.**\n\n{text}"
    rows = [_speed_row(name, figures) for name, record in on_gpus.items() for figures in _figures(record, "speed")]
    header = ["File", "DPO of", "Pairs per second", "Against tuned TRL", "Against TRL's defaults", "Of matmul peak"]
    return f"{text}\n{_table(header, rows)}"


def current_page() -> str:
    before, _, rest = PAGE.read_text().partition(BEGIN)
    return before + BEGIN + written() + END + rest.partition(END)[2]


if __name__ == "__main__":
    PAGE.write_text(current_page())

"""Rewrites the table of model x stage x GPU in docs/hardware.md. With --check, says whether it is current."""

import argparse
import dataclasses
import functools
import sys
from pathlib import Path
from unittest import mock

from alignment.planning import hardware, host
from alignment.planning.planner import choose
from alignment.recipe.compose import DEFAULT_MODEL, Request
from alignment.recipe.groups import Groups
from alignment.recipe.hardware_schema import Hardware
from alignment.recipe.schema import ONLINE_STAGES, STAGES, Recipe

PAGE = Path(__file__).resolve().parents[1] / "docs" / "hardware.md"
BEGIN, END = "<!-- Written by scripts/hardware_table.py. -->\n", "<!-- End of the written part. -->\n"
_LETTERS = {"full": "F", "lora": "L", "qlora": "Q"}


@functools.cache
def _recipe(stage: str, model: str, method: str | None) -> Recipe:
    return Request(stage, [f"model={model}", "hw=cpu"]).compose(method)


def _cell(stage: str, model: str, card: Hardware) -> str:
    def letter(devices: int) -> str:
        hw = dataclasses.replace(card, devices=devices)
        _, plan = choose(lambda method: dataclasses.replace(_recipe(stage, model, method), hw=hw))
        return "-" if not plan.fits else _LETTERS[plan.method] + ("°" if plan.offload else "")

    return f"{letter(1)} / {letter(8)}"


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def written() -> str:
    cards = hardware.shipped_cards()
    models = [name for name in Groups(()).choices("model") if name != DEFAULT_MODEL]
    models.sort(key=lambda name: (_recipe("sft", name, None).model.shape.parameters, name))  # type: ignore[union-attr]
    # The table is for the standard install, whatever this machine has.
    with mock.patch.object(host, "is_installed", lambda package: package == "deepspeed"):
        rows = [
            [model, stage, str(_recipe(stage, model, None).train.max_length), *(_cell(stage, model, c) for c in cards)]
            for model in models
            for stage in STAGES
            if stage not in (*ONLINE_STAGES, "orpo", "simpo")
        ]
    capacities = ["GiB", "", "", *(f"{card.memory_gib:.1f}" for card in cards)]
    return _table(["Model", "Stage", "Length", *(card.name for card in cards)], [capacities, *rows])


def current_page() -> str:
    before, _, rest = PAGE.read_text().partition(BEGIN)
    return before + BEGIN + written() + END + rest.partition(END)[2]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="change nothing; exit 1 when the table is out of date")
    check = parser.parse_args().check
    page = current_page()
    if not check:
        PAGE.write_text(page)
    elif page != PAGE.read_text():
        print("docs/hardware.md is out of date. Run `python scripts/hardware_table.py`.", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())

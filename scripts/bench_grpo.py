"""Times our GRPO steps beside stock TRL's without vLLM, on the same model, prompts and lengths of replies.

    python scripts/bench_grpo.py DATA_FILE --rows 4 [--columns ours,tuned] [key=value ...]

ours: as shipped. defaults: TRL's micro-batch and padding. tuned: TRL at its best settings with `generate`.
continuous: tuned, with transformers' continuous batching. level: tuned, with our process settings too.
Each measurement is a fresh process, and the columns take turns. docs/performance.md has results.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from alignment.console import quiet_libraries
from alignment.recipe.rewards import STAND_IN

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from scripts.bench_speed import measure, open_sample  # noqa: E402

COLUMNS = ("ours", "tuned", "continuous", "level", "defaults")
SETTINGS = [f"online.reward={STAND_IN}", "train.global_batch=4", "online.max_new_tokens=128", "eval.enabled=false"]


def compare(args: argparse.Namespace, folder: Path) -> dict[str, Any]:
    run = open_sample(args, folder, SETTINGS)
    results: dict[str, list[Any]] = {column: [] for column in dict.fromkeys(["ours", *args.columns.split(",")])}
    for repeat in range(args.repeats):
        for column, runs in results.items():
            size = args.defaults_micro_batch if column == "defaults" else args.tuned_micro_batch
            runs.append(result := measure(run, column, size, module="grpo"))
            if result is None:
                sys.exit(f"The {column} column ran out of memory. Lower its micro-batch, or leave it out.")
            first = results["ours"][0]
            if (result["samples"], result["trained"]) != (first["samples"], first["trained"]):
                sys.exit(f"The {column} column had other prompts, lengths or trained parameters than ours.")
            (run.folder / "samples.json").write_text(json.dumps(first["samples"]))
            print(f"{column}, run {repeat + 1}: {result['steps'][args.cpu_time]:.1f} s", flush=True)
    samples = [sample for step in first["samples"] for sample in step]
    table = {column: summarise(runs, args.cpu_time) for column, runs in results.items()}
    lengths = {"prompts": [len(prompt) for prompt, _ in samples], "replies": [length for _, length in samples]}
    for name, each in lengths.items():
        print(f"Tokens of {name}: {min(each)} to {max(each)}, {statistics.mean(each):.0f} on average.")
    return {"lengths": lengths, "columns": table}


def summarise(runs: list[Any], cpu_time: bool) -> dict[str, Any]:
    """Median seconds for one step."""
    steps, sampling = ([run[name][cpu_time] / len(run["samples"]) for run in runs] for name in ("steps", "sampling"))
    rest = [whole - part for whole, part in zip(steps, sampling, strict=True)]
    seconds = dict(zip(("step", "sampling", "training"), map(statistics.median, (steps, sampling, rest)), strict=True))
    return {"seconds": seconds, "range": [min(steps), max(steps)], "peak_gib": max(run["peak_gib"] for run in runs)}


def show(table: dict[str, Any]) -> None:
    print("\n| Column | Step, s (against ours) | Sampling | Reference and training | Range of a step | Peak GiB |")
    print("|---|---|---|---|---|---|")
    for column, row in table.items():
        cells = [f"{each:.1f} ({each / table['ours']['seconds'][part]:.2f})" for part, each in row["seconds"].items()]
        low, high = row["range"]
        print(f"| {column} | {' | '.join(cells)} | {low:.1f} to {high:.1f} | {row['peak_gib']:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a JSON Lines file that has prompts")
    parser.add_argument("overrides", nargs="*", help="recipe keys, such as online.max_new_tokens=256")
    parser.add_argument("--rows", type=int, default=4, help="prompts in all steps, a multiple of train.global_batch")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--columns", default=",".join(COLUMNS))
    parser.add_argument("--tuned-micro-batch", type=int, default=1, help="in samples")
    parser.add_argument("--defaults-micro-batch", type=int, default=8, help="for when TRL's own 8 does not fit")
    parser.add_argument("--cpu-time", action="store_true", help="count processor time, for one thread on a busy CPU")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    parser.set_defaults(stage="grpo")
    args = parser.parse_intermixed_args()
    if unknown := [name for name in args.columns.split(",") if name not in COLUMNS]:
        parser.error(f"there is no column '{unknown[0]}'. Choose from: {', '.join(COLUMNS)}.")
    quiet_libraries()
    with tempfile.TemporaryDirectory() as scratch:
        figures = compare(args, Path(scratch))
    show(figures["columns"])
    if args.json:
        args.json.write_text(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()

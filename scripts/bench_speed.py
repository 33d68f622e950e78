"""Times our training beside stock TRL's, on the same model, rows, precision and checkpointing.

    python scripts/bench_speed.py dpo DATA_FILE --rows 32 [--columns ours,tuned] [--shapes gemma3] [key=value ...]

ours: as shipped, with the planner's token budgets, the self-check and the reference pass.
defaults: TRL as it comes. tuned: TRL at its best settings. level: tuned, with our process settings too.
Each measurement is a fresh process with empty caches, and the columns take turns. docs/performance.md has results.
"""

import argparse
import itertools
import json
import math
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from alignment.console import quiet_libraries
from alignment.recipe.compose import Request
from alignment.running import jobs
from alignment.runs import Run

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from scripts.speed_bench.shapes import SHAPES, write_shape  # noqa: E402

COLUMNS = ("ours", "tuned", "level", "defaults")
# transformers' batched_mm would keep a copy of an expert for every token that it is sent.
EXPERTS = ("grouped_mm", "eager")
SETTINGS = [
    "model.path=HuggingFaceTB/SmolLM2-135M-Instruct", "method=lora", "hw.devices=1", "hw.checkpointing=false",
    "train.global_batch=8", "train.max_length=1024", "train.warmup_ratio=0", "train.lr=1e-4", "data.eval_fraction=0",
    "train.save_minutes=null",
]  # fmt: skip


def open_sample(args: argparse.Namespace, folder: Path, model: list[str]) -> Run:
    lines = [line for line in args.data.read_text(encoding="utf-8").split("\n") if line.strip()]
    # KTO makes two rows of each pair.
    count = args.rows // 2 if args.stage == "kto" else args.rows
    sample = folder / "sample.jsonl"
    sample.write_text("\n".join(random.Random(args.seed).sample(lines, count)), encoding="utf-8")
    overrides = [*SETTINGS, *model, f"data.path={sample}", f"output_dir={folder / 'run'}", *args.overrides]
    run, recipe, plan = jobs.decide(Request(args.stage, overrides))
    with jobs.open_run(run, recipe, plan):
        return run


def measure(
    run: Run, column: str, micro_batch: int, experts: str | None = None, module: str = "measure"
) -> dict[str, Any] | None:
    """By that module of scripts/speed_bench. None when it would not fit in memory."""
    with tempfile.TemporaryDirectory() as scratch:
        copy = Run(shutil.copytree(run.folder, Path(scratch, "run")))
        hub = os.environ.get("HF_HOME") or Path(
            os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "huggingface"
        )
        variables = {**os.environ, "XDG_CACHE_HOME": scratch, "HF_HOME": str(hub), "HF_DATASETS_CACHE": scratch}
        # torch reads this when it loads. Stock TRL runs with OpenMP's own value.
        if column not in ("ours", "level"):
            variables["GOMP_SPINCOUNT"] = "300000"
        command = [sys.executable, "-m", f"scripts.speed_bench.{module}", str(copy.folder), column, str(micro_batch)]
        command += [experts] if experts else []
        log = Path(scratch, "log")
        with (
            log.open("w") as output,
            subprocess.Popen(command, env=variables, cwd=ROOT, stdout=output, stderr=output) as child,
        ):
            while child.poll() is None:
                if psutil.virtual_memory().available < 1 << 30:
                    child.kill()
                    return None
                time.sleep(0.25)
        if "OutOfMemory" in log.read_text():
            return None
        if child.returncode:
            sys.exit(f"The {column} column failed:\n{log.read_text()[-3000:]}")
        return json.loads((copy.folder / "measured.json").read_text())


def needed_work(run: Run) -> tuple[int, float]:
    from alignment.selftest import meter

    return meter.needed_work(run)


def matmul_peak(plan: dict[str, Any]) -> float:
    from alignment.selftest import meter

    return meter.matmul_peak(plan["device"], plan["precision"])


def our_setting(plan: dict[str, Any], runs: list[Any]) -> dict[str, Any]:
    """How our column ran. Its time and its tokens include the self-check's."""
    checks = [run["self_check"] for run in runs if run]
    return {
        **{name: plan[name] for name in ("micro_batch", "micro_batch_tokens", "reference_tokens", "checkpointing")},
        "planned": sorted({check["planned"] for check in checks}),
        "paths": sorted({check["path"] for check in checks}),
        "self_check_seconds": statistics.median([check["seconds"] for check in checks] or [0.0]),
    }


def setting_text(setting: dict[str, Any]) -> str:
    tokens, reference = setting["micro_batch_tokens"], setting["reference_tokens"]
    size = f"filled to {tokens:,} tokens" if tokens else f"of {setting['micro_batch']} row(s)"
    text = f"Ours: {' or '.join(setting['paths'])}; micro-batches {size}"
    text += f", and the reference's to {reference:,}" if reference else ""
    text += f". Its time includes {setting['self_check_seconds']:.1f} s of self-check."
    return text + ("" if setting["paths"] == setting["planned"] else " It FELL BACK from its planned path.")


def summarise(results: dict[str, list[Any]], rows: int, needed: tuple[int, float], peak: float) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for column, runs in results.items():
        if None in runs:
            table[column] = None
            continue
        seconds = [run["seconds"] / rows for run in runs]
        table[column] = {
            "seconds_per_example": statistics.median(seconds),
            "range": [min(seconds), max(seconds)],
            "peak_gib": max(run["peak_gib"] for run in runs),
            "tokens_computed": runs[0]["tokens"],
            "tokens_needed": needed[0],
            "share_of_matmul_peak": needed[1] / (statistics.median(seconds) * rows) / peak,
            "losses": runs[0]["losses"],
        }
    return table


def show(table: dict[str, Any]) -> None:
    print("\n| Column | s/example (range) | Time against ours | Peak GiB | Tokens computed/needed | Of matmul peak |")
    print("|---|---|---|---|---|---|")
    for column, row in table.items():
        if row is None:
            print(f"| {column} | out of memory | | | | |")
            continue
        seconds, (low, high) = row["seconds_per_example"], row["range"]
        ratio = f"{seconds / table['ours']['seconds_per_example']:.2f}" if table.get("ours") else ""
        tokens = row["tokens_computed"] / row["tokens_needed"]
        print(
            f"| {column} | {seconds:.2f} ({low:.2f} to {high:.2f}) | {ratio} | {row['peak_gib']:.2f} | {tokens:.2f} "
            f"| {row['share_of_matmul_peak']:.0%} |"
        )


def search(run: Run, sizes: list[int], has_experts: bool) -> tuple[int, str | None]:
    """TRL's fastest micro-batch and implementation of experts, from one run of each pair."""
    seconds = {}
    for setting in itertools.product(sizes, EXPERTS if has_experts else [None]):
        result = measure(run, "tuned", *setting)
        seconds[setting] = result["seconds"] if result else math.inf
        print(f"tuned, {tuning_text(*setting)}: {seconds[setting]:.1f} s", flush=True)
    return min(seconds, key=seconds.__getitem__)


def tuning_text(micro_batch: int, experts: str | None) -> str:
    return f"micro-batch {micro_batch}" + (f", {experts} experts" if experts else "")


def compare(args: argparse.Namespace, folder: Path, shape: str | None) -> dict[str, Any]:
    if shape:
        print(f"\n{shape}: {write_shape(shape, folder / shape):,} parameters", flush=True)
    run = open_sample(args, folder, [f"model.path={folder / shape}"] if shape else [])
    plan, least = json.loads(run.plan_file.read_text()), 2 if args.stage == "kto" else 1
    size, experts = (SHAPES[shape].micro_batch, SHAPES[shape].experts) if shape else (1, None)
    size = max(least, args.tuned_micro_batch or (size if plan["device"] == "cpu" else plan["micro_batch"]))
    tuning = (size, args.tuned_experts or experts)
    if args.search:
        sizes = [2**power for power in range(plan["global_batch"].bit_length()) if 2**power >= least]
        tuning = search(run, sizes, has_experts=bool(tuning[1]))
    results: dict[str, list[Any]] = {column: [] for column in args.columns.split(",")}
    for repeat in range(args.repeats):
        for column, runs in results.items():
            if None not in runs:
                runs.append(measure(run, column, *(args.defaults_micro_batch,) if column == "defaults" else tuning))
                outcome = f"{runs[-1]['seconds']:.1f} s" if runs[-1] else "out of memory"
                print(f"{column}, run {repeat + 1}: {outcome}", flush=True)
    if len(trained := {each["trained"] for runs in results.values() for each in runs if each}) > 1:
        print(f"The columns train DIFFERENT numbers of parameters: {sorted(trained)}.")
    peak = matmul_peak(plan)
    table = summarise(results, run.record()["data"]["train_rows"], needed_work(run), peak)
    print(f"\nMatmul peak: {peak / 1e9:,.0f} GFLOP/s in {plan['precision']} on {plan['card']}.")
    setting = our_setting(plan, results["ours"]) if table.get("ours") else None
    if setting:
        print(setting_text(setting))
    print(f"Tuned TRL: {tuning_text(*tuning)}.")
    show(table)
    return {"matmul_peak_flops": peak, "ours": setting, "tuned": tuning_text(*tuning), "columns": table}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stage", choices=["sft", "reward", "dpo", "kto", "orpo", "simpo"])
    parser.add_argument("data", type=Path, help="a JSON Lines file of pairs")
    parser.add_argument("overrides", nargs="*", help="recipe keys, such as hw.checkpointing=true")
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--columns", default=",".join(COLUMNS))
    parser.add_argument("--tuned-micro-batch", type=int, help="default: TRL's least on a CPU, the plan's on a GPU")
    parser.add_argument("--tuned-experts", choices=EXPERTS, help="default: the shape's best, or transformers' choice")
    parser.add_argument("--search", action="store_true", help="try every value of those two first, and take the best")
    parser.add_argument("--shapes", help=f"random models in place of model.path: {','.join(SHAPES)}")
    parser.add_argument("--defaults-micro-batch", type=int, default=8, help="for when TRL's own 8 does not fit")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    args = parser.parse_intermixed_args()
    quiet_libraries()
    shapes, figures = args.shapes.split(",") if args.shapes else [], {}
    if unknown := [name for name in shapes if name not in SHAPES]:
        parser.error(f"there is no shape '{unknown[0]}'. Choose from: {', '.join(SHAPES)}.")
    for shape in shapes or [None]:
        with tempfile.TemporaryDirectory() as scratch:
            figures[shape] = compare(args, Path(scratch), shape)
    if args.json:
        args.json.write_text(json.dumps(figures.get(None, figures), indent=2))


if __name__ == "__main__":
    main()

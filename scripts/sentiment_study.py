"""The DPO paper's controlled-sentiment experiment, at a size for a CPU, through the `alignment` command.

    python scripts/sentiment_study.py SENTENCES.txt [OUT] [--only dpo-0.2,kto] [--plot FILE] [key=value ...]

SENTENCES has a sentence a line; a leading 0 or 1, as in SST-2, is ignored. A model learns the sentences and continues
their first words, a classifier ranks the continuations, and each stage then learns from those pairs. Whatever is
finished in OUT is kept, so the same command resumes. docs/study.md has results.
"""

import argparse
import json
import math
import random
import re
import resource
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

from alignment.runs import Run
from alignment.specs import STAGES

PREFIX_WORDS, NEW_TOKENS = 3, 24
BETAS = (0.05, 0.2, 1.0)
TUNING = ["method=lora", "train.global_batch=16", "train.schedule=linear", "train.lr=1e-3"]
# Samples have room to end by themselves, and one that does not loses about what a positive one gains.
ONLINE = ["train.max_steps=30", "online.max_new_tokens=32", "online.unstopped_penalty=4"]
PPO = ["train.global_batch=64", "online.epochs=2", "online.mini_batches=2"]  # As many samples as RLOO draws.
ALIGNING = {
    **{f"dpo-{beta:g}": ["dpo", f"loss.beta={beta}"] for beta in BETAS},
    "kto": ["kto", "loss.beta=0.05", "train.global_batch=32"],
    "rloo": ["rloo", "loss.beta=0.05", *ONLINE],
    **{f"ppo-{beta:g}": ["ppo", f"loss.beta={beta}", *ONLINE, *PPO] for beta in BETAS[:2]},
}
STYLES = {"dpo": ("C0", "o"), "kto": ("C1", "s"), "rloo": ("C2", "^"), "ppo": ("C3", "D")}


def write_inputs(args: argparse.Namespace) -> None:
    """No held-out prefix opens a sentence or a pair that anything trains on."""
    try:
        lines = [line.strip() for line in args.sentences.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    except (OSError, UnicodeError) as error:
        sys.exit(f"Cannot read {args.sentences} as UTF-8 text: {error}")
    labelled = [line[1:].strip() for line in lines if re.match(r"[01]\s", line)]
    if len(labelled) > len(lines) / 2:
        if strays := len(lines) - len(labelled):
            print(f"Leaving out {strays} lines that lack the others' label.", file=sys.stderr)
        lines = labelled
    random.Random(0).shuffle(lines)
    opening = {line: " ".join(line.split()[:PREFIX_WORDS]) for line in lines if len(line.split()) > PREFIX_WORDS}
    prefixes = list({prefix.lower(): prefix for prefix in opening.values()}.values())
    if len(prefixes) < args.held_out + args.prefixes:
        sys.exit(f"{args.sentences} has {len(prefixes)} different openings. Lower --prefixes or --held-out.")
    held, trained = prefixes[: args.held_out], prefixes[args.held_out :][: args.prefixes]
    unseen = {prefix.lower() for prefix in held}
    sentences = [line for line, prefix in opening.items() if prefix.lower() not in unseen][: args.sft_sentences]
    files = {"sentences": ("text", sentences), "prefixes": ("prompt", trained), "held_prefixes": ("prompt", held)}
    args.out.mkdir(parents=True, exist_ok=True)
    for name, (column, texts) in files.items():
        file, content = args.out / f"{name}.jsonl", "".join(json.dumps({column: text}) + "\n" for text in texts)
        if file.exists() and file.read_text() != content:
            sys.exit(f"{args.out} holds a study of other sentences or sizes. Choose another folder.")
        file.write_text(content)


def alignment(*words: object, cost: Path | None = None) -> None:
    """`cost` is a file that gets a line with the command's processor time in seconds."""
    command = [str(word) for word in words]
    print(f"\n$ alignment {shlex.join(command)}", flush=True)
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    status = subprocess.run([sys.executable, "-m", "alignment", *command], check=False).returncode
    if cost:
        with cost.open("a") as file:
            print(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, file=file)
    if status:
        sys.exit(status)


def run_study(args: argparse.Namespace) -> None:
    out = args.out
    common = ["train.max_length=128", "eval.skills=false", *args.overrides]
    start = f"model.path={out / 'sft'}"

    def train(name: str, stage: str, *keys: str) -> None:
        """It is evaluated by a command of its own, so that the cost is that of training alone."""
        run = Run(out / name)
        if name != "sft" and args.only and name not in args.only.split(","):
            return
        if not (run.exists() and run.record()["status"] == "finished"):
            alone = ["eval.enabled=false", "train.eval_steps=0", f"output_dir={run.folder}"]
            alignment(stage, *keys, *common, *alone, cost=out / f"{name}.seconds")
        if not run.eval_file.exists():
            alignment("eval", run.folder)

    sentences = [f"data.path={out / 'sentences.jsonl'}", "model.template=raw"]
    train("sft", "sft", f"model.path={args.model}", *sentences, "method=full", "train.global_batch=32", "train.lr=2e-4")
    for source, file in (("prefixes", out / "pairs.jsonl"), ("held_prefixes", out / "held_pairs.jsonl")):
        if not file.exists():
            sampling = ["--judge", args.judge, "--max-new-tokens", NEW_TOKENS, "--keep-unfinished"]
            alignment("pairs", file, start, f"data.path={out / source}.jsonl", *sampling, *common)
    pairs = [start, f"data.path={out / 'pairs.jsonl'}", f"data.eval_path={out / 'held_pairs.jsonl'}", *TUNING]
    train("reward", "reward", *pairs)
    # Twice the sampled length, so that a model that has forgotten to stop shows it.
    judged = [f"eval.judge={args.judge}", f"eval.prompts={args.held_out}", f"eval.max_new_tokens={2 * NEW_TOKENS}"]
    judged += ["eval.temperature=1"]  # The reward is plotted against the KL of the same samples.
    for name, (stage, *keys) in ALIGNING.items():
        reward = [f"online.reward={out / 'reward'}"] if STAGES[stage].is_online else []
        train(name, stage, *pairs, *judged, *keys, *reward)


def gather(out: Path) -> dict[str, Any]:
    """The figures of the runs that have been evaluated."""
    evaluations = {
        name: json.loads(file.read_text())
        for name in ("reward", *ALIGNING)
        if (file := Run(out / name).eval_file).is_file()
    }
    reward = evaluations.pop("reward", None)
    runs = {}
    for name, result in evaluations.items():
        if "judge_error" in result:
            sys.exit(f"The judge failed on {name}: {result['judge_error']} Then run `alignment eval {out / name}`.")
        replies = result["all_replies"]
        positive = {
            side: sum(reply[f"score_{side}"] > 0.5 for reply in replies) / len(replies) for side in ("before", "after")
        }
        runs[name] = {
            "positive": positive,
            "prompts": len(replies),
            "cost": cost_of(out, name),
            **{key: result[key] for key in ("figures", "flags", "verdict")},
        }
    return {
        "reward_model": reward and reward["figures"],
        "reward_cost": reward and cost_of(out, "reward"),
        "runs": runs,
    }


def cost_of(out: Path, name: str) -> dict[str, float]:
    """Of all the commands that trained a run. Its time is not a number if it was trained without this record."""
    file = out / f"{name}.seconds"
    seconds = sum(map(float, file.read_text().split())) if file.exists() else math.nan
    return {"minutes": seconds / 60, "gib": json.loads(Run(out / name).plan_file.read_text())["measured_peak_gib"]}


def label(name: str) -> str:
    stage, _, beta = name.partition("-")
    return f"{stage.upper()}, beta {beta}" if beta else stage.upper()


def show(results: dict[str, Any]) -> None:
    columns = ("Run", "Positive share", "KL, nats", "Length", "Repetition", "Not stopping", "Verdict", "Minutes", "GiB")
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for name, run in results["runs"].items():
        figures = run["figures"]
        (low, high), kl = figures["kl"]["interval"], figures["kl"]["value"]
        cells = [
            label(name),
            "{before:.3f} to {after:.3f}".format(**run["positive"]),
            f"{kl:.1f} ({low:.1f} to {high:.1f})",
            "{before:.0f} to {value:.0f}".format(**figures["length"]),
            *("{before:.1%} to {value:.1%}".format(**figures[key]) for key in ("repetition", "unstopped")),
            " ".join([run["verdict"], *run["flags"]]),
            *(f"{run['cost'][key]:.1f}" for key in ("minutes", "gib")),
        ]
        print(f"| {' | '.join(cells)} |")
    if figures := results["reward_model"]:
        accuracy, longer = figures["accuracy"], figures["longer_accuracy"]["value"]
        print(
            "\nThe reward model ranks {:.3f} ({:.3f} to {:.3f}) of held-out pairs as the classifier does; picking the "
            "longer one, {:.3f}. It took {minutes:.1f} minutes.".format(
                accuracy["value"], *accuracy["interval"], longer, **results["reward_cost"]
            )
        )


def plot(runs: dict[str, Any], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    start = sum(run["figures"]["judge_score"]["before"] for run in runs.values()) / len(runs)
    points = {name: (run["figures"]["kl"], run["figures"]["judge_score"]) for name, run in runs.items()}
    for stage, (colour, _) in STYLES.items():
        own = sorted((kl["value"], score["value"]) for name, (kl, score) in points.items() if name.startswith(stage))
        if len(own) > 1:
            axes.plot(*zip(*own, strict=True), color=colour, linewidth=1)
    axes.plot(0, start, "o", color="0.3")
    axes.annotate("SFT", (0, start), (7, -4), textcoords="offset points")
    for name, (kl, score) in points.items():
        colour, marker = STYLES[name.partition("-")[0]]
        across, up = ([[abs(end - each["value"])] for end in each["interval"]] for each in (kl, score))
        stage, _, beta = name.partition("-")
        legend = None if stage.upper() in axes.get_legend_handles_labels()[1] else stage.upper()
        axes.errorbar(kl["value"], score["value"], up, across, marker, color=colour, elinewidth=0.7, label=legend)
        if beta:
            # DPO's points are the upper ones.
            offset, side = ((-4, 9), "right") if stage == "dpo" else ((4, -15), "left")
            style = {"textcoords": "offset points", "ha": side, "fontsize": "small", "color": colour}
            axes.annotate(f"beta {beta}", (kl["value"], score["value"]), offset, **style)
    axes.legend(loc="lower right", frameon=False)
    axes.set(xlabel="KL from the SFT model, nats a continuation", ylabel="Reward: mean probability of positive")
    axes.margins(0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sentences", type=Path)
    parser.add_argument(
        "rest", nargs="*", metavar="OUT, key=value", help="default runs/sentiment; keys reach every command"
    )
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--judge", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    parser.add_argument("--sft-sentences", type=int, default=2000, metavar="N")
    parser.add_argument("--prefixes", type=int, default=1000, metavar="N", help="each gives one pair to train on")
    parser.add_argument("--held-out", type=int, default=200, metavar="N")
    parser.add_argument("--only", metavar="RUNS", help=f"some of: reward,{','.join(ALIGNING)}")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="default: OUT/reward_against_kl.png")
    args = parser.parse_intermixed_args()
    args.overrides = [word for word in args.rest if "=" in word]
    args.out = Path(next((word for word in args.rest if "=" not in word), "runs/sentiment"))
    if unknown := set(args.only.split(",") if args.only else []) - {"reward", *ALIGNING}:
        parser.error(f"there is no run {unknown.pop()}; choose from reward,{','.join(ALIGNING)}")
    write_inputs(args)
    run_study(args)
    results = gather(args.out)
    (args.out / "results.json").write_text(json.dumps(results, indent=2))
    show(results)
    if results["runs"]:
        plot(results["runs"], file := args.plot or args.out / "reward_against_kl.png")
        print(f"Plot: {file}")


if __name__ == "__main__":
    main()

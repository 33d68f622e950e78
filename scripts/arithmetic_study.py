"""GRPO with the shipped `answer` reward on generated arithmetic, and what its gain consists of.

    python scripts/arithmetic_study.py runs/arithmetic [key=value ...]

The overrides go to `alignment grpo`. The same command goes on where a stopped one ended.
"""

import argparse
import itertools
import json
import random
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

SHORT, LONG = 24, 128  # Tokens that a reply may take: in training, and in the second evaluation.
SETTINGS = (
    "model.path=HuggingFaceTB/SmolLM2-135M-Instruct online.reward=answer method=lora lora.r=16 loss.beta=0 "
    f"train.lr=5e-4 train.max_steps=30 train.global_batch=8 online.max_new_tokens={SHORT} train.max_length=256 "
    "train.eval_steps=0 eval.temperature=0 eval.skills=false"
)


def problems(held_out: int, seed: int = 0) -> tuple[dict[str, int], dict[str, int]]:
    """Questions with their answers, to train on and to hold out. a + b and b + a count as one problem."""
    generator = random.Random(seed)
    sums = [(pair, "+", sum(pair)) for pair in itertools.combinations_with_replacement(range(2, 41), 2)]
    products = [((a, b), "*", a * b) for a, b in itertools.combinations_with_replacement(range(2, 13), 2)]
    every = [
        ("What is {} {sign} {}?".format(*generator.sample(pair, 2), sign=sign), result)
        for pair, sign, result in sums + products
    ]
    generator.shuffle(every)
    return dict(every[held_out:]), dict(every[:held_out])


def write_messages(file: Path, answers: dict[str, int]) -> None:
    rows = (
        {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": str(answer)}]}
        for question, answer in answers.items()
    )
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def evaluation(kept: Path, run: Path, *words: str) -> dict[str, Any]:
    """Runs a command that writes the run's eval.json, and keeps a copy, since the next one replaces it."""
    if not kept.exists():
        print(f"\n$ alignment {shlex.join(words)}", flush=True)
        if status := subprocess.run([sys.executable, "-m", "alignment", *words], check=False).returncode:
            sys.exit(status)
        kept.write_bytes((run / "eval.json").read_bytes())
    return json.loads(kept.read_bytes())


def table(result: dict[str, Any], answers: dict[str, int]) -> str:
    """The second line does not use the reward's own reading of a reply."""
    replies, reward = result["all_replies"], result["figures"]["reward"]

    def share(holds: Any) -> str:
        return " to ".join(
            f"{sum(holds(each, when) for each in replies) / len(replies):.1%}" for when in ("before", "after")
        )

    def mentions(reply: dict[str, Any], when: str) -> bool:
        return str(answers[reply["prompt"]]) in re.findall(r"\d+", reply[when])

    low, high = (100 * end for end in reward["change"])
    return (
        f"Up to {result['max_new_tokens']} tokens, on {len(replies)} held-out problems:\n"
        f"  accuracy: {reward['before']:.1%} to {reward['value']:.1%} (a gain of {low:.1f} to {high:.1f} points)\n"
        f"  the right number appears anywhere: {share(mentions)}\n"
        f"  the reply ends: {share(lambda reply, when: reply[f'stopped_{when}'])}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--held-out", type=int, default=200, choices=range(20, 501), metavar="N")
    args = parser.parse_intermixed_args()
    out, run = args.out, args.out / "grpo"
    out.mkdir(parents=True, exist_ok=True)
    trained, held = problems(args.held_out)
    write_messages(out / "train.jsonl", trained)
    write_messages(out / "held_out.jsonl", held)
    data = [f"data.path={out / 'train.jsonl'}", f"data.eval_path={out / 'held_out.jsonl'}", f"eval.prompts={len(held)}"]
    short = evaluation(out / "short.json", run, "grpo", *SETTINGS.split(), *data, f"output_dir={run}", *args.overrides)
    long = evaluation(out / "long.json", run, "eval", str(run), f"eval.max_new_tokens={LONG}")
    print(f"\n{table(short, held)}\n{table(long, held)}")


if __name__ == "__main__":
    main()

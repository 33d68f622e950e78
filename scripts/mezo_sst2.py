"""MeZO on SST-2, put as a prompt with a one-word answer: accuracy before and after, and memory against inference.

    python scripts/mezo_sst2.py sst2_train.txt sst2_dev.txt OUT [key=value ...]

Each line of the files is 0 or 1, a space and a sentence. The prompt and the two words are those of the MeZO paper.
docs/performance.md has results.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from alignment.console import quiet_libraries  # noqa: E402
from alignment.errors import UserError  # noqa: E402
from alignment.runs import Run  # noqa: E402

PROMPT, WORDS = "{} It was", (" terrible", " great")
SETTINGS = [
    "model.path=HuggingFaceTB/SmolLM2-135M", "model.template=raw", "method=mezo", "hw.devices=1",
    "train.global_batch=8", "train.max_length=96", "train.max_steps=500", "train.lr=3e-5", "data.eval_fraction=0",
    "eval.enabled=false",
]  # fmt: skip
_SENTENCES_PER_PASS = 16


def read(file: Path) -> list[tuple[str, int]]:
    """Prompts and labels."""
    try:
        lines = file.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot read {file} as UTF-8 text: {error}") from None
    rows = []
    for number, words in enumerate((line.split() for line in lines), 1):
        if words and (words[0] not in ("0", "1") or len(words) < 2):
            raise UserError(f"Line {number} of {file} is not 0 or 1, a space and a sentence.")
        if words:
            rows.append((PROMPT.format(" ".join(words[1:])), int(words[0])))
    if len({label for _, label in rows}) < 2:
        raise UserError(f"{file} needs sentences of both labels.")
    return rows


def margins(policy: Any, prompts: list[str]) -> np.ndarray:
    """How much likelier the positive word is than the negative one, in log-probability."""
    from alignment.data.tokenizer import adds_bos
    from alignment.models.scoring import Answer

    tokenizer = policy.chat.tokenizer
    start = [tokenizer.bos_token_id] * adds_bos(tokenizer)
    words = [tokenizer.encode(word, add_special_tokens=False) for word in WORDS]
    encoded = [start + tokenizer.encode(prompt, add_special_tokens=False) for prompt in prompts]
    answers, size = [Answer.after(ids, word) for ids in encoded for word in words], 2 * _SENTENCES_PER_PASS
    scores = np.concatenate([policy.score(answers[first : first + size]) for first in range(0, len(answers), size)])
    policy.unload()
    return scores[1::2] - scores[0::2]


def figures(scores: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """The last two ignore any bias towards one word: the median needs no labels, and AUC no threshold."""
    gaps = scores[labels == 1, None] - scores[labels == 0]
    return {
        "accuracy": float(((scores > 0) == labels).mean()),
        "called positive": float((scores > 0).mean()),
        "accuracy, split at the median": float(((scores > np.median(scores)) == labels).mean()),
        "AUC": float((np.sign(gaps).mean() + 1) / 2),
    }


def accuracy(run: Run, dev: list[tuple[str, int]]) -> dict[str, Any]:
    from alignment.models.tuning import tune_process
    from alignment.results.policy import Policy

    policies = {"before": Policy.starting(run), "after": Policy.trained(run)}
    tune_process(policies["after"].plan.device)
    labels = np.array([label for _, label in dev])
    scores = {when: margins(policy, [prompt for prompt, _ in dev]) for when, policy in policies.items()}
    gained = ((scores["after"] > 0) == labels).astype(float) - ((scores["before"] > 0) == labels)
    half = 1.96 * gained.std(ddof=1) / len(gained) ** 0.5
    rise = {"sentences": len(dev), "rise": gained.mean(), "interval": [gained.mean() - half, gained.mean() + half]}
    return {when: figures(values, labels) for when, values in scores.items()} | rise


def memory(run: Run) -> dict[str, Any]:
    def measured(mode: str) -> Any:
        command = [sys.executable, "-m", "scripts.memory_check.forward", str(run.folder), mode]
        done = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True)
        return json.loads(done.stdout.splitlines()[-1])

    return {mode: measured(mode) for mode in ("inference", "mezo")}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train", type=Path)
    parser.add_argument("dev", type=Path)
    parser.add_argument("out", type=Path, help="folder for the rows, the run and results.json; the same one resumes")
    parser.add_argument("overrides", nargs="*", help="further recipe keys")
    parser.add_argument("--no-memory", action="store_true", help="leave out the memory, which needs Linux and hw=cpu")
    args = parser.parse_intermixed_args()
    try:
        train, dev = read(args.train), read(args.dev)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    out = args.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    rows, run = out / "train.jsonl", Run(out / "run")
    rows.write_text("".join(json.dumps({"prompt": text, "completion": WORDS[label]}) + "\n" for text, label in train))
    overrides = [*SETTINGS, f"data.path={rows}", f"output_dir={run.folder}", *args.overrides]
    if status := subprocess.run([sys.executable, "-m", "alignment", "sft", *overrides], check=False).returncode:
        return status
    quiet_libraries()
    results = accuracy(run, dev)
    print("\n| | Before | After |\n|---|---|---|")
    for name, before in results["before"].items():
        print(f"| {name} | {before:.3f} | {results['after'][name]:.3f} |")
    low, high = results["interval"]
    print(f"\nOn {len(dev)} sentences, accuracy changes by {results['rise']:+.3f} (95%: {low:+.3f} to {high:+.3f}).")
    if not args.no_memory:
        results["memory"] = peaks = memory(run)
        for name, plain in peaks["inference"].items():
            ours = peaks["mezo"][name]
            print(f"Peak, {name}: inference {plain:.3f} GiB, MeZO {ours:.3f} GiB ({ours / plain - 1:+.1%}).")
    (out / "results.json").write_text(json.dumps(results, indent=2) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())

"""Time the preparation of preference pairs, beside TRL's own preparation of the same file.

    python scripts/bench_data.py [--pairs 20000 200000] [--tokenizer ID] [--no-trl]

Each figure comes from a fresh process with empty caches. The clock starts after imports and the tokenizer's
loading, and stops when the ids are on disk. Peak memory is the whole process's, imports included.
"""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

WORDS = """the of and to in is that for it as with was on be by at this have from or one had not but what all were when
we there can an your which their said if do will each about how up out them then she many some so these would other
into has more her two like him see time could no make than first been its who now people my made over"""


def write_pairs(path: Path, count: int) -> None:
    """Conversational pairs of seeded random words: 10 to 30 in the prompt, and 30 to 60 in each answer."""
    chance, words = random.Random(0), WORDS.split()

    def turn(role: str, fewest: int, most: int) -> list[dict[str, str]]:
        return [{"role": role, "content": " ".join(chance.choices(words, k=chance.randint(fewest, most)))}]

    with path.open("w") as file:
        for _ in range(count):
            answers = {side: turn("assistant", 30, 60) for side in ("chosen", "rejected")}
            file.write(json.dumps({"prompt": turn("user", 10, 30), **answers}) + "\n")


def ours(path: Path, source: str) -> Callable[[], int]:
    import datasets  # noqa: F401  Imported before the clock starts, as it is for TRL.

    from alignment.data.prepare import prepare
    from alignment.data.tokenizer import load_chat
    from alignment.recipe.data_schema import Data
    from alignment.recipe.schema import Recipe

    recipe = Recipe(stage="dpo", data=Data(path=str(path)))
    chat = load_chat(recipe, source)
    return lambda: prepare(recipe, chat).summary["kept"]


def trl(path: Path, source: str) -> Callable[[], int]:
    """TRL prepares data when its trainer is built, which takes no time of its own on a tiny model."""
    from datasets import Dataset
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
    from trl import DPOConfig, DPOTrainer

    tokenizer = AutoTokenizer.from_pretrained(source)
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model, reference = (LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **shape)) for _ in range(2))
    config = DPOConfig(os.environ["XDG_CACHE_HOME"], use_cpu=True, bf16=False, max_length=1024, report_to=[])

    def run() -> int:
        pairs = Dataset.from_json(str(path), cache_dir=os.environ["XDG_CACHE_HOME"])
        trainer = DPOTrainer(model, reference, args=config, train_dataset=pairs, processing_class=tokenizer)
        return len(trainer.train_dataset)

    return run


def measure(run: Callable[[], int]) -> dict[str, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    kept = run()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    return {"kept": kept, "wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu, "peak": peak}


def in_fresh_process(tool: str, path: Path, source: str) -> dict[str, float]:
    from huggingface_hub.constants import HF_HOME

    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"XDG_CACHE_HOME": cache, "HF_HOME": HF_HOME, "HF_HUB_DISABLE_TELEMETRY": "1"}
        command = [sys.executable, __file__, "--tokenizer", source, "--measure", tool, str(path)]
        output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(output.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pairs", type=int, nargs="+", default=[20_000, 200_000])
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--no-trl", action="store_true", help="leave out TRL, which runs on the largest size only")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        tool, path = options.measure
        print(json.dumps(measure({"alignment": ours, "trl": trl}[tool](Path(path), options.tokenizer))))
        return

    print(f"{'':<10}{'pairs':>9}{'kept':>9}{'wall s':>9}{'CPU s':>9}{'peak GiB':>10}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for count in sorted(options.pairs):
            path = Path(folder) / "pairs.jsonl"
            write_pairs(path, count)
            for tool in ["alignment", "trl"] if count == max(options.pairs) and not options.no_trl else ["alignment"]:
                got = in_fresh_process(tool, path, options.tokenizer)
                figures = f"{got['kept']:>9,}{got['wall']:>9.1f}{got['cpu']:>9.1f}{got['peak']:>10.2f}"
                print(f"{tool:<10}{count:>9,}{figures}", flush=True)


if __name__ == "__main__":
    main()

"""DPO on drawn images, where only the image says which answer is the preferred one.

    python scripts/image_study.py runs/images [--part learning|speed] [key=value ...]

learning: trains, scores the held-out pairs with their own images and with shuffled ones, exports the model, and asks
the export about new images in plain transformers. The same command goes on where a stopped one ended.
speed: times the same training beside tuned stock TRL's, each in a fresh process with empty caches.
"""

import argparse
import itertools
import json
import random
import sys
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from alignment.console import quiet_libraries
from alignment.recipe.compose import Request
from alignment.running import jobs

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from scripts.arithmetic_study import evaluation  # noqa: E402
from scripts.bench_speed import measure  # noqa: E402

COLOURS = {"red": (215, 30, 30), "green": (30, 160, 50), "blue": (30, 60, 215), "yellow": (240, 215, 20)}
QUESTION = "What colour is the shape?"
SETTINGS = (
    "model.path=HuggingFaceTB/SmolVLM-256M-Instruct images.processor.do_image_splitting=false "
    "images.processor.size.longest_edge=512 method=lora lora.r=16 train.lr=3e-4 train.epochs=1 train.global_batch=4 "
    "train.warmup_ratio=0 train.max_length=256 train.eval_steps=0 train.save_minutes=null hw.devices=1 "
    "hw.checkpointing=false eval.skills=false eval.prompts=4 eval.max_new_tokens=12 eval.temperature=0"
)


def drawn(colour: str, draws: random.Random, side: int = 128) -> Image.Image:
    """One shape of that colour, of any kind, size and place, on a pale ground."""
    picture = Image.new("RGB", (side, side), (draws.randint(215, 255),) * 3)
    radius = draws.randint(side // 6, side // 3)
    centre = [draws.randint(radius, side - radius) for _ in range(2)]
    shade = tuple(min(255, max(0, level + draws.randint(-20, 20))) for level in COLOURS[colour])
    ImageDraw.Draw(picture).regular_polygon((*centre, radius), draws.choice([3, 4, 6, 40]), draws.randrange(90), shade)
    return picture


def pairs(folder: Path, name: str, count: int) -> list[dict[str, str]]:
    """For each pair that prefers one colour to another there is one that prefers the reverse, so text tells nothing."""
    draws, rows = random.Random(name), []
    both_ways = (order for two in itertools.combinations(COLOURS, 2) for order in (two, two[::-1]))
    for number, (right, wrong) in zip(range(count), itertools.cycle(both_ways), strict=False):
        drawn(right, draws).save(folder / (image := f"{name}-{number}.png"))
        rows.append({"image": image, "prompt": QUESTION, "chosen": f"It is {right}.", "rejected": f"It is {wrong}."})
    return rows


def write_data(folder: Path, count: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    files = {name: pairs(folder, name, count) for name in ("train", "held_out")}
    others = random.Random(0).sample(files["held_out"], count)
    files["shuffled"] = [row | {"image": other["image"]} for row, other in zip(files["held_out"], others, strict=True)]
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def plain_answers(folder: Path) -> dict[str, str]:
    """What the export says of a new image of each colour, with nothing but transformers."""
    from transformers import AutoModelForImageTextToText, AutoProcessor

    model, processor = AutoModelForImageTextToText.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
    answers, draws = {}, random.Random("new")
    for colour in COLOURS:
        parts = [{"type": "image", "image": drawn(colour, draws)}, {"type": "text", "text": QUESTION}]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template([{"role": "user", "content": parts}], **options)
        ids = model.generate(**inputs, max_new_tokens=12, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        answers[colour] = processor.decode(ids, skip_special_tokens=True).strip()
    return answers


def learning(out: Path, settings: list[str]) -> dict[str, Any]:
    import alignment

    run, export = out / "dpo", out / "export"
    results = {"own images": evaluation(out / "own.json", run, "dpo", *settings, f"output_dir={run}")}
    shuffled = out / "data" / "shuffled.jsonl"
    results["shuffled images"] = alignment.evaluate(run, f"data.path={shuffled}", "eval.samples=0")
    if not export.exists():
        alignment.export(run, export)
    accuracy = {name: result["figures"]["accuracy"] for name, result in results.items()}
    return {"held-out accuracy": accuracy, "the export's answers": plain_answers(export)}


def speed(out: Path, settings: list[str]) -> dict[str, Any]:
    run, recipe, plan = jobs.decide(Request("dpo", [*settings, f"output_dir={out / 'timed'}"]))
    with jobs.open_run(run, recipe, plan):
        pass
    columns = {}
    for column in ("ours", "tuned"):
        columns[column] = measure(run, column, 1) or sys.exit(f"The {column} column ran out of memory.")
        print(column, json.dumps(columns[column]), flush=True)
    ratios = {name: columns["tuned"][name] / columns["ours"][name] for name in ("cpu_seconds", "seconds", "peak_gib")}
    return columns | {"tuned TRL against ours": ratios}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--part", choices=["learning", "speed"], help="default: both")
    parser.add_argument("--pairs", type=int, default=64, help="to train on, and as many to hold out")
    args = parser.parse_intermixed_args()
    quiet_libraries()
    out = args.out.resolve()
    write_data(data := out / "data", args.pairs)
    settings = [*SETTINGS.split(), f"data.path={data / 'train.jsonl'}", f"data.eval_path={data / 'held_out.jsonl'}"]
    for part in (learning, speed):
        if args.part in (None, part.__name__):
            text = json.dumps(part(out, [*settings, *args.overrides]), indent=2)
            (out / f"{part.__name__}.json").write_text(text)
            print(text)


if __name__ == "__main__":
    main()

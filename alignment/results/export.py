"""`alignment export`: a standalone model, with the whole adapter chain merged into the dequantized base."""

import dataclasses
import gc
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError

from alignment import signals
from alignment.data.image_marks import without_codes
from alignment.data.tokenizer import Chat
from alignment.errors import RunFailed, UserError
from alignment.files import building
from alignment.inputs import Inputs, stored_chat, stored_inputs
from alignment.judging.placement import inference_plan
from alignment.models.architecture import attention_for, auto_class
from alignment.models.cross_attention import cross_attends
from alignment.models.loading import DTYPES, load_start
from alignment.models.portable import find_sentencepiece, tokenizer_difference, write_tokenizer
from alignment.models.reward_head import RewardHead
from alignment.models.saving import rounded, write_full
from alignment.planning.host import ram_gib
from alignment.recipe.origin import CHAIN_FILE, Origin
from alignment.recipe.schema import Recipe
from alignment.recipe.trained_images import images_entry, trained_images
from alignment.results import reload
from alignment.results.card import model_card, public_chain
from alignment.results.image_probe import ImageProbe
from alignment.results.standalone import usage
from alignment.results.subject import Subject, Where, subject_at
from alignment.runs import Run

PROBE_ROWS, PROBE_TOKENS = 4, 256
# In fp32 the largest difference is judged. Once anything is rounded, single tokens stray far, so the mean is.
EXACT_TOLERANCE, ROUNDED_TOLERANCE = 1e-3, 0.1
_PROBES = (
    ("Why does ice float?", "Water expands as it freezes, so ice is less dense than the water around it."),
    ("What is 12 times 14?", "12 times 14 is 168."),
    ("Write a line of Python that adds up a list.", "total = sum(numbers)"),
    ("Say good morning in French.", "Bonjour ! That serves for the whole day, until the evening."),
)


def export(
    run: Where, destination: Path, dtype: str = "fp32", tolerance: float | None = None, settings: Sequence[str] = ()
) -> dict[str, Any]:
    """Returns the drift. `destination` appears only if the model reloads and is within the tolerance."""
    if dtype not in DTYPES:
        raise UserError(f"There is no dtype '{dtype}'. Choose from: {', '.join(DTYPES)}.")
    with signals.interrupting():
        return _export(subject_at(run, settings), destination, dtype, tolerance)


def _export(subject: Subject, destination: Path, dtype: str, tolerance: float | None) -> dict[str, Any]:
    run, recipe = subject.described(), subject.run.recipe()
    destination = destination.expanduser().resolve()
    parameters = recipe.model.shape.parameters if recipe.model.shape else 0
    _check_destination(destination, parameters * DTYPES[dtype].itemsize)
    if (needed := parameters * 4 / 2**30) > ram_gib():
        raise UserError(f"An export needs {needed:.0f} GiB of RAM, for the model in fp32. Run it on a larger machine.")
    chat, reward = stored_chat(run), recipe.stage_spec.is_scorer
    rows = _probe_rows(stored_inputs(run)) if subject.has_run else _own_rows(chat)
    # GPUs that trained an adapter seldom hold its base in fp32.
    origin, plan = subject.origin(), inference_plan("cpu", "fp32")

    model, images = load_start(recipe, plan, origin, chat, training=False).model.eval(), trained_images(origin)
    needs_image = cross_attends(model)  # Its own forward pass takes no text alone.
    rows, probe = [] if needs_image else rows, ImageProbe(recipe, chat) if images or needs_image else None
    expected = reload.outputs(model, rows, reward) + (probe.expected(model, reward) if probe else [])
    del model
    gc.collect()
    merging = dataclasses.replace(recipe, method="full")
    model = rounded(load_start(merging, plan, origin, chat, training=False).model, DTYPES[dtype])
    auto, options = _how_to_load(model, recipe)
    job = {"rows": rows, "reward": reward, "auto_class": auto, "trust_tokenizer": recipe.model.trust_remote_code}
    tokenizer = chat.tokenizer
    sentencepiece = find_sentencepiece(recipe, [origin, *([run.origin()] if subject.has_run else [])], tokenizer)
    chain = {"quantization": None, "runs": public_chain(run), "usage": usage(run)}
    chain |= images_entry(images and recipe.images)
    try:
        with building(destination) as folder, tempfile.TemporaryDirectory() as scratch:
            write_full(folder, model, {name: weight.detach() for name, weight in model.named_parameters()}, origin)
            write_tokenizer(folder, tokenizer, sentencepiece)
            (folder / CHAIN_FILE).write_text(json.dumps(chain, indent=2))
            del model
            gc.collect()
            job |= {"image": probe.job(folder, Path(scratch, "image.safetensors"))} if probe else {}
            found = _reloaded(folder, job | {"options": {"dtype": "float32", "trust_remote_code": False} | options})
            if found["missing"] or found["template"] != tokenizer.chat_template:
                lost = found["missing"][0] if found["missing"] else "its chat template"
                raise RunFailed(f"The export reloads without {lost}, so nothing was written. The model is intact.")
            if difference := tokenizer_difference(folder, tokenizer, recipe.model.trust_remote_code):
                raise RunFailed(f"Nothing was written: {difference}")
            drift = _drift(expected, found["outputs"], origin, dtype, tolerance)
            if subject.has_run:
                card = model_card(run, drift, tokenizer, (auto, options), chat.vision if images else None)
            else:
                card = _card_again(run, drift)
            (folder / "README.md").write_text(card, encoding="utf-8")
    except (OSError, SafetensorError) as error:
        raise RunFailed(f"Cannot write '{destination}' ({error}). Free some disk space, or choose another.") from None
    return drift


def _how_to_load(model: Any, recipe: Recipe) -> tuple[str, dict[str, Any]]:
    """The name of transformers' Auto class, and what its `from_pretrained` needs."""
    options: dict[str, Any] = {}
    if attention := attention_for(model.config):
        options["attn_implementation"] = attention
    if model.is_remote_code() or isinstance(model, RewardHead):
        options["trust_remote_code"] = True
    if recipe.stage_spec.is_scorer:
        return "AutoModelForSequenceClassification", options
    return auto_class(model.config, trust_remote_code=model.is_remote_code()).__name__, options


def drift_text(drift: dict[str, Any]) -> str:
    return (
        f"Drift from the trained model over {drift['outputs']} outputs: largest {drift['largest']:.2g}, "
        f"mean {drift['mean']:.2g} (tolerance {drift['tolerance']:g} on the {drift['judged']})."
    )


def _card_again(run: Run, drift: dict[str, Any]) -> str:
    """A model folder has no run to write one from, so it keeps the card that it has."""
    file = run.model / "README.md"
    earlier = file.read_text(encoding="utf-8", errors="replace") if file.is_file() else f"# {run.model.name}\n"
    return f"{earlier}\n## This copy\n\nIt was exported from that model's folder. {drift_text(drift)}\n"


def _check_destination(destination: Path, size: int) -> None:
    if destination.exists() and (destination.is_file() or any(destination.iterdir())):
        raise UserError(f"'{destination}' already exists. Give a new or empty folder.")
    free = shutil.disk_usage(next(folder for folder in destination.parents if folder.exists())).free
    if free < size:
        raise UserError(
            f"The export needs {size / 2**30:.1f} GiB, and '{destination}' has {free / 2**30:.1f} free. "
            "Choose another place, or --dtype bf16."
        )


def _probe_rows(inputs: Inputs) -> list[list[int]]:
    rows = inputs.data.train.select(range(min(PROBE_ROWS, len(inputs.data.train))))
    columns = ("input_ids", "prompt_ids", "chosen_ids", "completion_ids")
    return [without_codes(token for name in columns for token in row.get(name, []))[-PROBE_TOKENS:] for row in rows]


def _own_rows(chat: Chat) -> list[list[int]]:
    """For a model folder, which has no training rows."""
    exchanges = (
        [{"role": "user", "content": asked}, {"role": "assistant", "content": said}] for asked, said in _PROBES
    )
    return [chat.tokenizer.apply_chat_template(turns)["input_ids"][-PROBE_TOKENS:] for turns in exchanges]


def _reloaded(folder: Path, job: dict[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        exchange = Path(scratch, "exchange.json")
        exchange.write_text(json.dumps(job))
        command = [sys.executable, "-P", reload.__file__, str(folder), str(exchange)]
        done = subprocess.run(command, capture_output=True, text=True, check=False, preexec_fn=signals.die_with_parent)
        if done.returncode:
            reason = (done.stderr.strip().splitlines() or ["it was killed, perhaps for want of RAM"])[-1]
            raise RunFailed(f"The export does not reload, so nothing was written: {reason}")
        return json.loads(exchange.read_text())


def _drift(
    expected: list[float], found: list[float], origin: Origin, dtype: str, tolerance: float | None
) -> dict[str, Any]:
    differences = np.abs(np.array(found) - np.array(expected))
    # 8-bit layers also round their inputs, which no merged weight can repeat.
    exact = dtype == "fp32" and (origin.quantization or {}).get("bits") != 8
    drift: dict[str, Any] = {
        "outputs": len(differences),
        "largest": float(differences.max()),
        "mean": float(differences.mean()),
        "judged": "largest" if exact else "mean",
        "tolerance": (EXACT_TOLERANCE if exact else ROUNDED_TOLERANCE) if tolerance is None else tolerance,
    }
    if not drift[drift["judged"]] <= drift["tolerance"]:
        cure = "Accept it with --tolerance." if dtype == "fp32" else "Use --dtype fp32, or accept it with --tolerance."
        raise RunFailed(f"{drift_text(drift)} That is too far, so nothing was written. {cure}")
    return drift

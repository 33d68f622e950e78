"""The memory model against other people's published runs, modelling what those runs did."""

import dataclasses
import re
import statistics
from pathlib import Path
from typing import Any

import yaml

from alignment.errors import UserError
from alignment.planning import hardware
from alignment.planning.host import GIB
from alignment.planning.memory import estimate
from alignment.planning.step_sizes import Step
from alignment.recipe.shape import Shape

Observation = dict[str, Any]

_METHODS = ("full", "lora", "qlora")
_SEQUENCES_PER_ROW = {"sft": 1, "pre-training": 1, "continued pre-training": 1, "dpo": 2, "reward": 2}
_SHARDINGS = {"none": "none", "replicated": "ddp", "ddp": "ddp", "zero2": "zero2", "zero3": "zero3", "fsdp": "fsdp"}
_TARGETS: dict[str, tuple[str, ...]] = {name: (f"{name}_proj",) for name in ("q", "k", "v", "o", "gate", "up", "down")}
_TARGETS["mlp"] = ("gate_proj", "up_proj", "down_proj")
_METRICS = ("allocated", "active", "reserved", "nvidia-smi")  # Nearest to what is predicted first.
_PEFT_DEFAULT_ADAPTER: dict[str, Any] = {"r": 8, "targets": "q,v"}
_DEEPSPEED_DEFAULT_BUCKET = 5e8


class OutOfScope(Exception):
    """The run has a feature that the memory model has no term for, or lacks a setting that it needs."""


def compare(path: Path) -> list[dict[str, Any]]:
    """One result per observation in the file."""
    try:
        document = yaml.safe_load(path.read_text())
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read the observations in {path}: {error}") from None
    observations = document.get("observations") if isinstance(document, dict) else document
    if not isinstance(observations, list) or not all(isinstance(each, dict) and "id" in each for each in observations):
        raise UserError(f"{path} must hold a list under `observations`, each entry with an `id`. See docs/memory.md.")
    shapes = known_shapes()
    return [judge(each, shapes) for each in observations]


def known_shapes() -> dict[str, Shape]:
    shapes = {}
    for name, values in yaml.safe_load(Path(__file__).with_name("shapes.yaml").read_text()).items():
        for alias in (name, *values.pop("also", ())):
            shapes[_model_key(alias)] = Shape(**values)
    return shapes


def _model_key(name: str) -> str:
    """Mirrors, instruction-tuned variants and remarks in brackets do not change a model's dimensions."""
    return re.sub(r"-(instruct|chat|hf)\b", "", name.split("(")[0].rsplit("/")[-1].strip().lower())


def judge(seen: Observation, shapes: dict[str, Shape]) -> dict[str, Any]:
    peaks = [peak for peak in seen.get("peaks") or [] if peak.get("gib") is not None]
    peaks.sort(key=lambda peak: (*_METRICS, peak.get("metric")).index(peak.get("metric")))
    result = {
        "id": seen["id"],
        "grade": seen.get("grade"),
        "outcome": seen.get("outcome"),
        "all_settings_known": not seen.get("unknown"),
        "metric": peaks[0].get("metric") if peaks else None,
        "observed_gib": peaks[0]["gib"] if peaks else None,
        "predicted_gib": None,
        "predicted_fits": None,
        "out_of_scope": None,
    }
    try:
        step = as_step(seen, shapes)
    except OutOfScope as reason:
        return result | {"out_of_scope": str(reason)}
    predicted = estimate(step).peak / GIB
    budgets = _budgets_gib(seen, step)
    verdicts = {predicted <= budget for budget in budgets}
    if len(verdicts) > 1:
        # The card's size is not stated, and matters. It was at least as large as the peak that it showed.
        verdicts = {predicted <= budget for budget in _budgets_gib(seen, step, result["observed_gib"] or 0)}
    fits = verdicts.pop() if len(verdicts) == 1 else None
    return result | {"predicted_gib": round(predicted, 2), "predicted_fits": fits}


def _budgets_gib(seen: Observation, step: Step, at_least: float = 0) -> list[float]:
    """What the planner would allow on each shipped card that the run's card may have been."""
    name = re.sub(r"[^a-z0-9]", "", str(seen.get("gpu")).split(",")[0].lower())
    budgets = []
    for card in hardware.shipped_cards():
        short = card.name.replace("_", "")
        same = name in (short, f"{short}b", card.name.split("_")[0]) or re.fullmatch(rf"{short}\d+gb", name)
        if same and (card.memory_gib or 0) >= at_least:
            machine = hardware.resolve(dataclasses.replace(card, devices=step.world_size))
            budgets.append(machine.budget_gib(step.sharding))
    return budgets


def as_step(seen: Observation, shapes: dict[str, Shape]) -> Step:
    """Settings that a report leaves out take their library's default; those with no default put it out of scope."""
    _check_scope(seen)
    shape = shapes.get(_model_key(str(seen.get("model"))))
    if shape is None:
        raise OutOfScope(f"dimensions of the model are not known: {seen.get('model')}")
    stack, precision = str(seen.get("stack") or ""), str(seen.get("precision") or "")
    optimizer = str(seen.get("optimizer") or "adamw")
    sharding = _SHARDINGS[seen["sharding"].split()[0]]
    quantization = _quantization(seen)
    adapter = {} if seen["method"] == "full" else seen.get("lora") or _PEFT_DEFAULT_ADAPTER
    compute = 4 if precision.startswith("fp32") and "autocast" not in precision else 2
    uses_peft = "peft" in stack or "trl" in stack
    deepspeed = sharding.startswith("zero")
    weight = 4 if precision.startswith("fp32") and not deepspeed else 2
    # PEFT keeps adapters in fp32, except where sharding needs one dtype for all of a layer.
    fp32_adapters = "fp32 adapters" in precision or (uses_peft and sharding in ("none", "ddp"))
    adapter_bytes = 4 if fp32_adapters else weight
    # torch's optimizers keep their state in the parameter's dtype, and update all parameters at once.
    state = 4 if deepspeed or "32-bit" in optimizer else adapter_bytes if adapter else weight
    moments = 1 if "rmsprop" in optimizer else 2
    in_place = "-bit" in optimizer or "fused" in optimizer or deepspeed or "torchtune" in stack
    reentrant = "trl" in stack and not re.search(r"transformers ([5-9]|\d\d)", stack)
    return Step(
        shape=shape,
        sequences=seen["micro_batch"] * _SEQUENCES_PER_ROW[seen["stage"]],
        length=seen["seq_len"],
        compute=compute,
        weight=weight,
        quantization=quantization,
        rank=adapter.get("r", 0),
        targets=_targets(str(adapter.get("targets") or "all")),
        adapter=adapter_bytes,
        autocast="autocast" in precision or (uses_peft and "no fp32 copy" not in precision),
        optimizer_state=moments * (1 if "8-bit" in optimizer else state),
        optimizer_scratch=0 if in_place else state,
        accumulates=False,
        checkpointing=seen["grad_checkpointing"],
        head="score" if seen["stage"] == "reward" else "full",
        attention_matrix=seen.get("attention") == "eager" or (not seen.get("attention") and "(2023)" in stack),
        sharding=sharding,
        world_size=seen["gpus"],
        offload=seen["offload"] != "none",
        bucket=_DEEPSPEED_DEFAULT_BUCKET if deepspeed else 0,
        reference_copy="separate" in str(seen.get("reference")),
        # PEFT's preparation of a quantized model widens the norms, and with them the stream between layers.
        # TRL skips it for a sharded model.
        fp32_residual=bool(quantization) and uses_peft and sharding in ("none", "ddp"),
        # The first FSDP hangs a hook on the input of each frozen layer until the backward pass ends. Under reentrant
        # checkpointing, the default of transformers 4, that input is a leaf: it stays alive, with its gradient.
        keeps_layer_gradients=sharding == "fsdp" and bool(adapter) and seen["grad_checkpointing"] and reentrant,
    )


def _check_scope(seen: Observation) -> None:
    needed = ("stage", "method", "micro_batch", "seq_len", "grad_checkpointing", "sharding", "offload", "gpus")
    if seen.get("method") is not None and seen["method"] not in _METHODS:
        raise OutOfScope(f"method: {seen['method']}")
    if seen.get("extras"):
        raise OutOfScope(", ".join(seen["extras"]))
    if missing := [key for key in needed if seen.get(key) is None]:
        raise OutOfScope(f"not reported: {', '.join(missing)}")
    if seen["stage"] not in _SEQUENCES_PER_ROW:
        raise OutOfScope(f"stage: {seen['stage']}")
    if seen["sharding"].split()[0] not in _SHARDINGS or re.search("grad|hybrid", seen["sharding"]):
        raise OutOfScope(f"sharding: {seen['sharding']}")
    if "activation" in seen["offload"]:
        raise OutOfScope("activations offloaded to the host")
    optimizer = str(seen.get("optimizer") or "adamw")
    if "backward" in optimizer or not re.match("(paged |fused )?(adam|rmsprop)", optimizer):
        raise OutOfScope(f"optimizer: {optimizer}")


def _quantization(seen: Observation) -> str | None:
    text = str(seen.get("quantization") or ("4-bit" if seen["method"] == "qlora" else "none"))
    if text == "none":
        return None
    if re.match("int8|8-bit", text):
        return "int8"
    if re.match("nf4|fp4|4-bit", text):
        return "4bit_double" if "double" in text else "4bit"
    raise OutOfScope(f"quantization: {text}")


def _targets(text: str) -> tuple[str, ...] | None:
    if "all" in text:
        return None
    names = [name.strip().removesuffix("_proj") for name in text.split(",")]
    if not set(names) <= set(_TARGETS):
        raise OutOfScope(f"adapter targets: {text}")
    return tuple(target for name in names for target in _TARGETS[name])


def summarize(results: list[dict[str, Any]]) -> dict[str, Any]:
    in_scope = [each for each in results if not each["out_of_scope"]]
    graded = [each for each in in_scope if each["grade"] == "A" and each["metric"] == "allocated"]
    errors = [abs(each["predicted_gib"] / each["observed_gib"] - 1) for each in graded]
    fits = [each for each in in_scope if each["outcome"] == "fits" and each["predicted_fits"] is not None]
    failures = [each for each in in_scope if each["outcome"] == "oom"]
    missed = [each for each in failures if each["predicted_fits"]]
    return {
        "observations": len(results),
        "in_scope": len(in_scope),
        "grade_a_allocated": len(errors),
        "median_error": round(statistics.median(errors), 4) if errors else None,
        "worst_error": round(max(errors), 4) if errors else None,
        "fits": len(fits),
        "fits_called_fits": sum(each["predicted_fits"] for each in fits),
        "ooms": len(failures),
        "known_ooms_called_fits": [each["id"] for each in missed if each["all_settings_known"]],
        "uncertain_ooms_called_fits": [each["id"] for each in missed if not each["all_settings_known"]],
    }

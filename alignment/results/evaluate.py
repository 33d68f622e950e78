"""The closing evaluation: the saved model against the one that it started from, on held-out rows.

It runs in one process, in batches of its own, so its figures do not depend on how the
run was spread over devices.
"""

import itertools
import textwrap
from typing import Any

import numpy as np
import torch

from alignment.inputs import stored_inputs
from alignment.models.loading import DTYPES, release_memory
from alignment.models.scoring import Answer
from alignment.planning.plan import Plan
from alignment.recipe.origin import resolve_origin
from alignment.recipe.quantization import base_quantization
from alignment.recipe.schema import Recipe
from alignment.results.policy import Policy
from alignment.runs import Run, write_json
from alignment.training import ranks
from alignment.training.reference import reference_folder, reference_log_probs
from alignment.training.stages.sft import trained_mask
from alignment.training.trainer import Row

BATCH_TOKENS = 2048


def evaluate(run: Run, recipe: Recipe, plan: Plan) -> dict[str, Any]:
    """Writes eval.json and returns its content."""
    try:
        result = _measure(run, recipe, plan) if _fits_one_node(recipe, plan) else None
    except torch.OutOfMemoryError:
        result = None
    result = result or {"stage": recipe.stage, "rows": 0, "skipped": "the model does not fit on one node's cards"}
    write_json(run.eval_file, result)
    return result


def _fits_one_node(recipe: Recipe, plan: Plan) -> bool:
    """Training may have kept weights in host RAM or on other nodes. Scoring does neither."""
    if plan.device == "cpu" or recipe.model.shape is None:
        return True
    size = {"qlora": 0.7, "int8": 1.1}.get(recipe.method) or DTYPES[plan.precision].itemsize
    return recipe.model.shape.parameters * size / 2**30 < 0.85 * plan.capacity_gib * plan.devices


def _measure(run: Run, recipe: Recipe, plan: Plan) -> dict[str, Any]:
    inputs = stored_inputs(run)
    held = inputs.data.eval
    chosen = np.random.RandomState(recipe.train.seed).permutation(len(held))[: recipe.eval.rows]
    rows = [held[int(index)] for index in chosen]
    result: dict[str, Any] = {"stage": recipe.stage, "rows": len(rows)}
    if rows:
        answers = [answer for row in rows for answer in _answers(recipe.stage, row)]
        prompts = [] if recipe.stage == "reward" else _prompts(rows)[: recipe.eval.samples]
        after = Policy(recipe, plan, resolve_origin(str(run.model)), inputs.chat)
        scores = np.array([score for batch in _batches(answers) for score in after.score(batch)])
        replies = [after.reply(prompt) for prompt in prompts]
        del after
        release_memory()
        if recipe.stage == "reward":
            result |= _pair_figures(scores)
        else:
            before = Policy(recipe, plan, inputs.origin, inputs.chat)
            quantization = base_quantization(recipe, inputs.origin, plan.precision)
            folder = reference_folder(run.record()["weights"], quantization, len(inputs.chat.tokenizer), plan)
            with ranks.alone():
                known = reference_log_probs(lambda: _batches(answers), before.score, folder)
            result |= _figures(recipe, rows, answers, scores, np.array([known[answer.key] for answer in answers]))
            result["replies"] = [
                {"prompt": before.question(prompt), "before": before.reply(prompt), "after": reply}
                for prompt, reply in zip(prompts, replies, strict=True)
            ]
    return result


def _answers(stage: str, row: Row) -> list[Answer]:
    if stage != "sft":
        sides = ("completion_ids",) if stage == "kto" else ("chosen_ids", "rejected_ids")
        return [Answer.after(row["prompt_ids"], row[side]) for side in sides]
    edges = list(itertools.accumulate(row.get("seq_lengths", [])[:-1]))
    ids, weights = np.array(row["input_ids"], dtype=np.int64), np.array(trained_mask(row), dtype=np.float32)
    return [Answer(*document) for document in zip(np.split(ids, edges), np.split(weights, edges), strict=True)]


def _batches(answers: list[Answer]) -> list[list[Answer]]:
    """Two at a time at least, which keeps a pair together."""
    size = 2 * max(1, BATCH_TOKENS // (2 * max(len(answer.ids) for answer in answers)))
    return [answers[start : start + size] for start in range(0, len(answers), size)]


def _prompts(rows: list[Row]) -> list[tuple[int, ...]]:
    prompts = [row.get("prompt_ids") or row["input_ids"][: [*trained_mask(row), 1].index(1)] for row in rows]
    return list(dict.fromkeys(tuple(prompt) for prompt in prompts))


def _pair_figures(scores: np.ndarray) -> dict[str, float]:
    margins = scores[0::2] - scores[1::2]
    return {"accuracy": _share_positive(margins), "margin": float(margins.mean())}


def _share_positive(margins: np.ndarray) -> float:
    """A tie counts half, so that an unchanged model scores 0.5."""
    return float((np.sign(margins).mean() + 1) / 2)


def _figures(
    recipe: Recipe, rows: list[Row], answers: list[Answer], after: np.ndarray, before: np.ndarray
) -> dict[str, float]:
    if recipe.stage == "sft":
        tokens = sum(float(answer.weights.sum()) for answer in answers)
        return {"loss_before": float(-before.sum() / tokens), "loss": float(-after.sum() / tokens)}
    rewards = recipe.loss.beta * (after - before)
    if recipe.stage == "dpo":
        return _pair_figures(rewards)
    labels = np.array([row["label"] for row in rows])
    good, bad = rewards[labels], np.sort(rewards[~labels])
    if not (len(good) and len(bad)):
        return {}
    # The share of all pairs of a good and a bad answer in which the good one gains more.
    below = (np.searchsorted(bad, good, "left") + np.searchsorted(bad, good, "right")) / 2
    return {"accuracy": float(below.mean() / len(bad)), "margin": float(good.mean() - bad.mean())}


def evaluation_text(result: dict[str, Any]) -> str:
    if "skipped" in result:
        return f"There is no evaluation: {result['skipped']}."
    if not result["rows"]:
        return "No rows were held out, so there is no evaluation. data.eval_fraction holds some out."
    lines = []
    for sample in result.get("replies", []):
        asked = " ".join(sample["prompt"].split())
        lines.append(f"\nPrompt: {asked if len(asked) <= 100 else '...' + asked[-100:]}")
        lines += [f"  {when + ':':7} {textwrap.shorten(sample[when], 300)}" for when in ("before", "after")]
    figures = "they are all of one class, so there is no accuracy"
    if "loss" in result:
        figures = f"loss {result['loss_before']:.4f} before, {result['loss']:.4f} after"
    elif "accuracy" in result:
        figures = f"preference accuracy {result['accuracy']:.3f}, margin {result['margin']:.3g}"
    return "\n".join([*lines, f"\nOn {result['rows']} held-out rows: {figures}."])

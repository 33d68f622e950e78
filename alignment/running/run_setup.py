"""Makes a run directory ready for the workers: a new one, or one to resume. A refusal changes nothing in it."""

import dataclasses
import importlib.metadata
import shutil
from collections.abc import Sequence

from alignment import checkpoints
from alignment.data.image_store import copy_prepared
from alignment.data.lengths import counted_lengths
from alignment.data.prepare import open_prepared
from alignment.data.validation_rows import check_plan
from alignment.errors import UserError
from alignment.files import building, remove_folder, write_atomically
from alignment.inputs import Inputs
from alignment.planning.new_tokens import with_new_tokens
from alignment.planning.plan import Plan
from alignment.planning.timing import with_lengths
from alignment.recipe import published
from alignment.recipe.schema import Recipe
from alignment.recipe.typed import to_yaml
from alignment.running import given_rows
from alignment.running.input_paths import contents, places
from alignment.running.resuming import check_same_inputs as check_same_inputs
from alignment.running.resuming import check_same_recipe as check_same_recipe
from alignment.runs import Run, write_json

_PACKAGES = ("alignment-recipes", "torch", "transformers", "trl", "peft", "accelerate", "datasets", "bitsandbytes")
_DEEPSPEED = ("zero2", "zero3")


def create(run: Run, recipe: Recipe, plan: Plan, inputs: Inputs, deviations: Sequence[str] = ()) -> None:
    """`deviations` are those of the start, which hold whatever the plan."""
    check_plan(recipe, inputs.data)
    _check_disk(run, plan.disk_gib)
    if given_rows.were_given(recipe.data.path):
        given_rows.keep_private(run.folder)
    remove_folder(run.image_cache)  # The folder may have held a run of another model that took no step.
    with building(run.data) as folder:
        copy_prepared(inputs.data.folder, folder)
    with building(run.tokenizer) as folder:
        inputs.chat.tokenizer.save_pretrained(folder)
        if inputs.data.images is not None:
            inputs.chat.vision.save(folder)
    write_atomically(run.recipe_file, to_yaml(dataclasses.replace(recipe, commits=inputs.commits)))
    link = {"stage": recipe.stage, "method": recipe.method, "experiment_id": plan.experiment_id}
    base = inputs.origin.base_identity() if recipe.uses_adapter else None
    run.update(
        status="running",
        **link,
        packages={name: _version(name) for name in (*_PACKAGES, "deepspeed", "flash-attn")},
        data=inputs.data.summary,
        data_sources=inputs.data.folder.name,
        places=places(recipe),
        contents=contents(recipe),
        start_deviations=list(deviations),
        validation=None,  # The folder may have held another recipe's run that took no step.
        tokens={"stop_ids": inputs.chat.stop_ids, "new_ids": inputs.chat.new_ids},
        tokenizer_size=len(inputs.chat.tokenizer),
        origin=dataclasses.asdict(inputs.origin),
        commits=inputs.commits,
        weights=inputs.origin.identity(),
        chain=[*inputs.origin.chain, {**link, "from": recipe.model.path, **({"base": base} if base else {})}],
    )


def set_out(run: Run, recipe: Recipe, plan: Plan) -> None:
    """Choose where training begins, and write down how it will be carried out."""
    data = open_prepared(run.data)
    check_plan(recipe, data)
    checkpoint, passed_over = checkpoints.last_whole(run.checkpoints)
    for line in passed_over:
        print(line)
    if checkpoint:
        _check_portable(checkpoint, plan)
        _check_disk(run, plan.checkpoint_gib)
        print(f"Resuming from step {checkpoint.step} ({checkpoint.folder}).")
    elif run.metrics():
        print("There is no whole checkpoint, so training starts again from step 0.")
    run.clear_leftovers()
    record = run.record()
    # The recipe may name its inputs by other paths than it began with.
    plan = dataclasses.replace(
        plan, deviations=[*plan.deviations, *record.get("start_deviations", [])], experiment_id=record["experiment_id"]
    )
    earlier = record.get("deviations", []) if checkpoint else []
    deviations = list(dict.fromkeys([*earlier, *plan.deviations]))
    write_atomically(run.recipe_file, to_yaml(dataclasses.replace(recipe, commits=record.get("commits", {}))))
    plan = with_lengths(recipe, plan, counted_lengths(data.train, data.summary.get("images")))
    write_json(run.plan_file, with_new_tokens(recipe, plan, _new_ids(run, recipe)).to_dict())
    if recipe.published or record.get("published"):
        run.update(published=published.record(recipe))
    run.update(status="running", error=None, deviations=deviations, resumes_from=checkpoint and checkpoint.folder.name)


def _new_ids(run: Run, recipe: Recipe) -> list[int]:
    """With the tokenizer's tokens that the model has no row for, unless an earlier adapter has trained them."""
    assert recipe.model.shape is not None
    record, known = run.record(), run.origin().adapter and recipe.has_frozen_weights
    lacking = range(recipe.model.shape.vocab_size, 0 if known else record.get("tokenizer_size", 0))
    return sorted({*record["tokens"]["new_ids"], *lacking})


def can_resume(run: Run, plan: Plan) -> bool:
    checkpoint = checkpoints.newest(run.checkpoints)
    return checkpoint is None or _is_portable(checkpoint, plan)


def _is_portable(checkpoint: checkpoints.Checkpoint, plan: Plan) -> bool:
    same = (checkpoint.sharding, checkpoint.world_size) == (plan.sharding, plan.world_size)
    return same or not {checkpoint.sharding, plan.sharding} & set(_DEEPSPEED)


def _check_portable(checkpoint: checkpoints.Checkpoint, plan: Plan) -> None:
    was, now = (checkpoint.sharding, checkpoint.world_size), (plan.sharding, plan.world_size)
    if not _is_portable(checkpoint, plan):
        cure = "hw.sharding=none, ddp or fsdp"
        if checkpoint.sharding in _DEEPSPEED:
            cure = f"hw.sharding={checkpoint.sharding} on {checkpoint.world_size} device(s)"
        raise UserError(
            f"The checkpoint was written under {was[0]} on {was[1]} device(s), and this plan is {now[0]} on {now[1]}. "
            f"DeepSpeed's shards load only as they were saved. Resume with {cure}, or choose another output_dir."
        )


def _check_disk(run: Run, needed_gib: float) -> None:
    free = shutil.disk_usage(run.folder).free / 2**30
    if free < needed_gib:
        raise UserError(
            f"This run needs {needed_gib:.1f} GiB of disk for checkpoints and its model, and '{run.folder}' has "
            f"{free:.1f} GiB free. Free some, choose another output_dir, or set train.keep_checkpoints=1."
        )


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None

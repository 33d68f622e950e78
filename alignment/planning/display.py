"""A plan in words."""

from typing import Any

from alignment.planning.plan import Plan
from alignment.recipe.schema import Recipe


def plan_summary(recipe: Recipe, plan: Plan) -> str:
    """The few lines printed before training."""
    lines = [
        f"Plan: {_title(recipe, plan)}",
        f"  {_batch(plan)}",
        f"  {_execution(plan)}",
        f"  predicted peak {plan.peak_gib:.1f} GiB of {plan.capacity_gib:.1f} {_per(plan)}",
    ]
    if plan.images:
        lines.append(f"  images: {_images(plan.images)}")
    if plan.evaluation:
        lines.append(f"  evaluation {_evaluation(plan.evaluation)}")
    if plan.aims:
        lines += ["Published scores to aim for:", *(f"  {line}" for line in plan.aims)]
    lines += [f"Deviation: {line}" for line in plan.deviations]
    return "\n".join(lines + [f"Note: {line}" for line in plan.notes])


def plan_text(recipe: Recipe, plan: Plan) -> str:
    """All of it, for `alignment plan`."""
    verdict = "fits" if plan.fits else "does not fit; this is the leanest plan"
    overview = {
        "experiment": plan.experiment_id,
        "model": f"{recipe.model.path}, {plan.parameters:,} parameters",
        "trains": f"{plan.trainable_parameters:,} parameters, on up to {recipe.train.max_length} tokens a sequence",
        **({"images": _images(plan.images)} if plan.images else {}),
        "batch": _batch(plan),
        "execution": _execution(plan),
        "host RAM": f"{plan.host_ram_gib:.1f} GiB a node",
        "disk": _disk(plan),
        "steps": _steps(recipe, plan),
        "time": "no estimate, since sampling decides it" if recipe.is_online else _time(plan),
        "evaluation": _evaluation(plan.evaluation) if plan.evaluation else "none, since eval.enabled is false",
    }
    memory = {name: f"{size:7.2f}" for name, size in plan.memory_gib.items()}
    if recipe.stage_spec.reference:
        passes = f", {plan.reference_tokens:,} tokens at a time" if plan.reference_tokens else ""
        memory["reference"] += f"  scored before step 1{passes}; no second model is held"
    memory["peak"] = f"{plan.peak_gib:7.2f}"
    memory["usable"] = (
        f"{plan.budget_gib:7.2f}  of {plan.capacity_gib:.2f}, after the runtime and a {plan.margin:.0%} margin"
    )
    sections = [
        [f"{_title(recipe, plan)}: {verdict}", *_rows(overview)],
        [f"Memory {_per(plan)} in GiB, at its peak in the {plan.peak_moment}", *_rows(memory)],
        ["Deviations", *(f"  {line}" for line in plan.deviations or ["none"])],
    ]
    if plan.aims:
        sections.append(["Published scores to aim for", *(f"  {line}" for line in plan.aims)])
    if plan.reasons:
        sections.append(["Why not", *_rows(plan.reasons)])
    if plan.notes:
        sections.append(["Notes", *(f"  {line}" for line in plan.notes)])
    if plan.refusal:
        sections.append([plan.refusal])
    return "\n\n".join("\n".join(section) for section in sections)


def _rows(values: dict[str, str]) -> list[str]:
    width = max(map(len, values))
    return [f"  {name:<{width}}  {value}" for name, value in values.items()]


def _title(recipe: Recipe, plan: Plan) -> str:
    model = recipe.model.path if recipe.model.name == "custom" else recipe.model.name
    where = "cpu" if plan.device == "cpu" and plan.devices == 1 else f"{plan.devices} x {plan.card}"
    nodes = f"{plan.nodes} nodes of " if plan.nodes > 1 else ""
    return f"{recipe.stage} of {model}, method={plan.method}, on {nodes}{where}"


def _per(plan: Plan) -> str:
    return "per rank" if plan.device == "cpu" else "per GPU"


def _batch(plan: Plan) -> str:
    sharers = "ranks" if plan.sharding == "device_map" else "devices"
    exact = plan.micro_batch * plan.accumulation * plan.world_size == plan.global_batch
    filled = f" at full length; filled to {plan.micro_batch_tokens:,} tokens" if plan.micro_batch_tokens else ""
    return (
        f"global batch {plan.global_batch} {'=' if exact else 'within'} micro-batch {plan.micro_batch} "
        f"x accumulation {plan.accumulation} x {sharers} {plan.world_size}{filled}"
    )


def _execution(plan: Plan) -> str:
    parts = [
        f"sharding {plan.sharding}" + (" with offload" if plan.offload else ""),
        plan.precision,
        plan.attention,
        f"gradient checkpointing {'on' if plan.checkpointing else 'off'}",
        "shared prefixes" if plan.share_prefixes else "padded rows",
    ]
    return ", ".join(parts)


def _images(planned: dict[str, Any]) -> str:
    size = "{} x {} pixels".format(*planned["size"]) if planned["size"] else "the processor's limit"
    tokens = f"{'' if planned['exact'] else 'about '}{planned['tokens']:,} tokens"
    language = "the language model" if planned["whole_language"] else "part of the language model"
    *others, last = (language if part == "language" else f"the {part}" for part in planned["trains"])
    trains = f"{', '.join(others)} and {last} train" if others else f"{last} trains"
    cache = "nothing is cached"
    if each := planned["cache_mib_an_image"]:
        total = f", up to {planned['cache_gib']:,.2f} GiB in all" if planned["cache_gib"] else ""
        cache = f"the frozen tower's cache takes {each:.2f} MiB an image{total}, where the disk allows"
    return f"up to {planned['per_row']} a row, the largest {tokens} at {size}; {trains}; {cache}"


def _disk(plan: Plan) -> str:
    kept = f" with {plan.extra_models:,} kept model{'s' * (plan.extra_models > 1)}" if plan.extra_models else ""
    return f"{plan.checkpoint_gib:.2f} GiB a checkpoint, {plan.disk_gib:.2f} GiB at most{kept}, besides downloads"


def _evaluation(planned: dict[str, Any]) -> str:
    where, cards, ram = planned["placement"], planned["devices"], planned["host_ram_gib"]
    if where == "none":
        return (
            f"will be left out: {planned['weights_gib']:.0f} GiB of weights fit neither one node's GPUs nor its RAM; "
            "run `alignment eval` on a larger machine"
        )
    peak = f"{planned['peak_gib']:.1f} GiB"
    if where == "cpu":
        return f"on the CPU, one model at a time, in {peak}"
    on = f"on one GPU, in {peak}" if cards == 1 else f"with the layers spread over {cards} GPUs, in up to {peak} each"
    if where != "offload":
        return on
    return (
        f"{on}, with {planned['offloaded_layers']} of {planned['layers']} layers offloaded, in {ram:.0f} GiB of host "
        "RAM; replies are slow to sample, and eval.samples=0 eval.skills=false leaves them out"
    )


def _steps(recipe: Recipe, plan: Plan) -> str:
    if plan.steps is None:
        return f"one for every {plan.global_batch} rows; `alignment data` counts the rows"
    return f"{plan.steps:,}" if recipe.train.max_steps else f"about {plan.steps:,}"


def _time(plan: Plan) -> str:
    if plan.step_seconds is None:
        return "no estimate without the GPU's speed; set hw.tflops"
    total = f", {_duration(plan.total_seconds)} in all" if plan.total_seconds else ""
    total += f", {plan.gpu_hours:,g} GPU-hours" if plan.gpu_hours else ""
    basis = "if every row is of full length" if plan.lengths == "full" else "from the lengths of the data"
    return f"{_duration(plan.step_seconds)} a step{total} (a rough estimate, {basis})"


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 2 else f"{seconds:.1f} s"

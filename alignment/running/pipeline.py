"""`alignment pipeline`: a model's stages one after another, each a run that starts from the one before."""

import contextlib
import dataclasses
import hashlib
import json
import shlex
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from alignment.errors import UserError, suggest
from alignment.files import write_atomically
from alignment.paths import cache_dir
from alignment.planning.display import plan_summary
from alignment.planning.plan import Plan
from alignment.planning.planner import choose
from alignment.recipe import overrides, published
from alignment.recipe.compose import Request
from alignment.recipe.identity import experiment_id
from alignment.recipe.layering import DEFAULT_MODEL
from alignment.recipe.origin import Origin
from alignment.recipe.processors import coming_file, processor_of
from alignment.recipe.quantization import base_quantization
from alignment.recipe.rehearsal import has_local_data
from alignment.recipe.rewards import respecified, rewards_in
from alignment.recipe.schema import Recipe
from alignment.recipe.shape import config_of, sees_images
from alignment.recipe.typed import all_keys
from alignment.recipe.weights_identity import digest
from alignment.running import jobs, user_launcher
from alignment.running.sweeps import run_apart
from alignment.runs import Run
from alignment.specs import STAGES

# Later stages get these from the run before them.
_FIRST_ONLY = ("model.path", "model.revision", "model.tokenizer", "model.template", "model.shape")
_REWARD = "online.reward"


@dataclass
class Stage:
    request: Request
    fed: dict[str, str]  # The keys that name an earlier run, each with that run's stage.
    stand_ins: dict[str, Path]  # For those runs, while planning.
    fixed: list[str]  # What makes it compose before that run exists, and keeps a rehearsal's real plan real.
    has_own_folder: bool
    recipe: Recipe = field(default_factory=Recipe)
    rewards: Any = None  # online.reward as it was typed. It may call an earlier stage's run by that stage's name.

    def reading(self, folders: dict[str, Path]) -> Request:
        return self.request.adding(*(f"{key}={self._value(key, folders[stage])}" for key, stage in self.fed.items()))

    def _value(self, key: str, folder: Path) -> str:
        if key != _REWARD or not self.rewards:
            return str(folder)
        specs = [str(folder) if each.spec == self.fed[key] else each.spec for each in rewards_in(self.rewards)]
        return overrides.spelt(respecified(self.rewards, specs))

    def ahead(self) -> Request:
        return self.reading(self.stand_ins).adding(*self.fixed)


def train(request: Request) -> int:
    """Ends with the first stage that fails or is stopped. The same command goes on from it."""
    if user_launcher.is_launched():
        raise UserError("A pipeline starts its own ranks. Run it without a launcher, with hw.devices=N.")
    stages = lay_out(request)
    runs = requests(stages)
    if any(stage.recipe.hw.nodes > 1 and not stage.recipe.smoke for stage in stages.values()):
        raise UserError("A pipeline runs on one node. Add --plan for each stage's command, and start those on several.")
    _check(stages, runs)
    for number, (name, each) in enumerate(runs.items(), 1):
        print(f"\nStage {number} of {len(runs)}: {name}", flush=True)
        if status := run_apart(each):
            if status in (1, 2):
                print(f"The pipeline ended at {name}. Its finished stages are kept for the next try.")
            return status if status in (1, 2) else jobs.STOPPED
    print("\nThe pipeline has finished.")
    for name, each in runs.items():
        run = Run(_folder_of(each))
        verdict = run.verdict
        print(f"  {name}: {run.model}" + (f" ({verdict})" if verdict else ""))
    return 0


def preview(request: Request) -> int:
    stages = lay_out(request)
    runs, fits = requests(stages), True
    for name, stage in stages.items():
        with _at(name):
            recipe, plan = choose(jobs.with_images(stage.ahead()).compose)
        print(_summary(stage, recipe, plan) if plan.fits else f"{name} does not fit: {plan.refusal}")
        print(f"Command: {shlex.join(['alignment', *runs[name].arguments()])}\n")
        fits &= plan.fits
    return 0 if fits else 2


def download(request: Request) -> None:
    from alignment.running.download import conclude, download_stage

    stages, earlier_folders = lay_out(request), set[str]()
    for name, each in requests(stages).items():
        print(f"Stage {name}", flush=True)
        stage, judge = stages[name], stages[name].recipe.eval.judge
        own_judge = ["eval.judge"] if judge and str(Path(judge).resolve()) in earlier_folders else []
        with _at(name):
            download_stage(
                stage.recipe, Run(_folder_of(each)), [*stage.fed, *map(str, stage.stand_ins.values()), *own_judge]
            )
        earlier_folders.add(_folder_of(each))
    conclude()


def lay_out(request: Request) -> dict[str, Stage]:
    """Every stage, composed. `stages=[a,b]` chooses them, and `STAGE.key=value` reaches one alone."""
    typed = [(*_addressed(text), text) for text in request.overrides]
    wanted = [text.partition("=")[2] for owner, key, text in typed if (owner, key) == (None, "stages")]
    shared = [text for owner, key, text in typed if owner is None and key != "stages"]
    chain = _chosen(dataclasses.replace(request, overrides=shared).pipeline(), wanted[-1] if wanted else None)
    for owner, _, text in typed:
        if owner and owner not in chain:
            raise UserError(
                f"'{text}' is for {owner}, and the stages are {', '.join(chain)}. Remove it, or set stages."
            )
    stages: dict[str, Stage] = {}
    for name, run in chain.items():
        own = [text.replace(_key_of(text), key, 1) for owner, key, text in typed if owner == name]
        given = _keys(own) | _keys(shared) & {_REWARD}
        rewards = overrides.parse([text for text in shared + own if _addressed(text)[1] == _REWARD]).get(_REWARD)
        among = {each.spec for each in rewards_in(rewards)} & {each for each in stages if STAGES[each].is_scorer}
        fed = _feeders(name, list(stages), given - {_REWARD} if among else given)
        start = stages[fed["model.path"]].recipe if "model.path" in fed else None
        texts = [text for text in shared if _reaches(_addressed(text)[1], name, list(chain), start is not None)]
        if run:
            texts.append(f"published={run}")
        # A model.path would otherwise turn the default model's settings off.
        if start and start.model.name == DEFAULT_MODEL and "model" not in _keys(texts):
            texts.append(f"model={DEFAULT_MODEL}")
        each = dataclasses.replace(request, stage=name, overrides=texts + own)
        stand_ins = {earlier: _stand_in(stages[earlier].recipe) for earlier in fed.values()}
        stages[name] = stage = Stage(
            each, fed, stand_ins, _shape_of(start) if start else [], "output_dir" in _keys(own), rewards=rewards
        )
        with _at(name):
            stage.recipe = stage.ahead().compose()
    if len({stage.recipe.smoke for stage in stages.values()}) > 1:
        raise UserError("Only some stages are rehearsals. Give smoke=true to all of them, or to none.")
    return stages


def requests(stages: dict[str, Stage]) -> dict[str, Request]:
    """What each stage runs: in a folder of its name under output_dir, unless it has an output_dir of its own."""
    first = next(iter(stages.values())).recipe
    ids = "".join(experiment_id(stage.recipe) for stage in stages.values())
    tag = f"smoke-{time.strftime('%Y%m%d-%H%M%S')}" if first.smoke else hashlib.sha256(ids.encode()).hexdigest()[:8]
    model = Path(str(first.model.path)).name if first.model.name == "custom" else first.model.name
    folders: dict[str, Path] = {}
    runs = {}
    for name, stage in stages.items():
        root = Path(stage.recipe.output_dir or Path("runs", f"pipeline-{model}-{tag}")).expanduser().resolve()
        if Run(root).exists() and not stage.has_own_folder:
            raise UserError(f"'{root}' holds a single run. Choose another output_dir for the pipeline.")
        folder = root if stage.has_own_folder else root / name
        if folder in folders.values():
            raise UserError(f"Two stages would write to '{folder}'. Give each an output_dir of its own.")
        runs[name] = stage.reading(folders).adding(*(stage.fixed if first.smoke else []), f"output_dir={folder}")
        folders[name] = folder
    return runs


def _check(stages: dict[str, Stage], runs: dict[str, Request]) -> None:
    """Refuses now what a later stage would refuse only after the earlier ones had trained."""
    from alignment.data.sources import resolve
    from alignment.judging.rewarding import require_reward

    quantized: dict[str, dict | None] = {}
    summaries, earlier_folders = [], set[str]()
    for name, stage in stages.items():
        with _at(name):
            ahead = stage.ahead().adding(f"output_dir={_folder_of(runs[name])}")
            if (judge := stage.recipe.eval.judge) and str(Path(judge).resolve()) in earlier_folders:
                ahead = ahead.adding("eval.enabled=false")
            if not stage.recipe.smoke:
                require_reward(stage.recipe)
            recipe, plan = choose(ahead.compose) if stage.recipe.smoke else jobs.decide(ahead)[1:]
            earlier = quantized.get(stage.fed.get("model.path", ""))
            kept = base_quantization(recipe, Origin("", quantization=earlier))
            quantized[name] = kept if recipe.uses_adapter else None
            if not Run(_folder_of(runs[name])).has_progress() and (not recipe.smoke or has_local_data(recipe)):
                for source in recipe.data.mix or [recipe.data]:
                    resolve(source, recipe.commits)
        earlier_folders.add(_folder_of(runs[name]))
        summaries.append(_summary(stage, recipe, plan))
    print(f"Pipeline: {', then '.join(stages)}")
    if not recipe.smoke:
        print("\n".join(summaries))


def _summary(stage: Stage, recipe: Recipe, plan: Plan) -> str:
    own = tuple(f"{published.OVERRIDE}{key}=" for key in stage.fed)
    deviations = [line for line in plan.deviations if not line.startswith(own)]
    text = plan_summary(recipe, dataclasses.replace(plan, deviations=deviations))
    for earlier, folder in stage.stand_ins.items():
        text = text.replace(str(folder), f"the {earlier} run")
    return text


def _addressed(text: str) -> tuple[str | None, str]:
    """The stage that an override is for, if it is for one, and its key."""
    key = _key_of(text)
    stage, dot, rest = key.partition(".")
    # A stage may have a section of its own name, as `ppo.lam` is in.
    return (stage, key if key in all_keys() else rest) if dot and stage in STAGES else (None, key)


def _key_of(text: str) -> str:
    return text.partition("=")[0].lstrip("+~")


def _keys(texts: list[str]) -> set[str]:
    return {_addressed(text)[1] for text in texts}


def _reaches(key: str, stage: str, chain: list[str], follows: bool) -> bool:
    """Whether an override that names no stage is for this one."""
    if key.startswith("online.") and any(STAGES[name].is_online for name in chain):
        return STAGES[stage].is_online
    if key == "hub.push":
        return stage == chain[-1]
    return key != "published" and not (follows and key.startswith(_FIRST_ONLY))


def _chosen(chain: dict[str, str | None], wanted: str | None) -> dict[str, str | None]:
    names = list(chain) if wanted is None else [name.strip().lower() for name in wanted.strip("[]").split(",")]
    for name in names:
        if name not in STAGES:
            raise UserError(f"There is no stage '{name}'. {suggest(name, STAGES)}")
        if names.count(name) > 1:
            raise UserError(f"stages names {name} twice. Run it again afterwards, with model.path set to the last run.")
    if any(chain.values()) and names != [name for name in chain if name in names]:
        raise UserError(
            f"This published pipeline is {', then '.join(chain)}. Choose stages among those, in that order."
        )
    return {name: chain.get(name) for name in names}


def _feeders(name: str, earlier: list[str], given: set[str]) -> dict[str, str]:
    """A reward model is not a policy: the stage after it starts from the one before it."""
    policies = [stage for stage in earlier if not STAGES[stage].is_scorer]
    scorers = [stage for stage in earlier if stage not in policies]
    fed = {"model.path": policies[-1]} if policies else {}
    if STAGES[name].is_online and scorers:
        fed[_REWARD] = scorers[-1]
    return {key: stage for key, stage in fed.items() if key not in given}


def _stand_in(recipe: Recipe) -> Path:
    """What planning reads in place of a run that is yet to train. A reward model's size counts; a policy's is given."""
    shape = recipe.model.shape
    assert shape is not None
    folder = cache_dir("stand-ins") / f"{recipe.stage}-{shape.family}-{shape.parameters}"
    if recipe.stage_spec.is_scorer:
        config = config_of(shape) | {"id2label": {0: "score"}}
        config["architectures"] = [*config.get("architectures", []), "ForSequenceClassification"]
        _write(folder / "config.json", config)
    elif sees_images(shape) and not recipe.smoke:
        with contextlib.suppress(UserError):  # Text needs no processor.
            # The run will hold these settings, by which the next stage's images are counted.
            if (processor := processor_of(recipe)).source or processor.changes:
                coming = {name: getattr(processor, name) for name in ("settings", "source", "changes")}
                folder = folder.with_name(f"{folder.name}-{digest(coming)[:12]}")
                _write(coming_file(folder), coming)
    return folder


def _write(file: Path, values: dict[str, Any]) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, json.dumps(values))
    except OSError as error:
        raise UserError(f"Cannot write to {file.parent}: {error.strerror}. XDG_CACHE_HOME moves it.") from None


def _shape_of(recipe: Recipe) -> list[str]:
    assert recipe.model.shape is not None
    values = dataclasses.asdict(recipe.model.shape)
    pairs = (
        f"{key}:'{value}'" if isinstance(value, str) else f"{key}:{json.dumps(value)}" for key, value in values.items()
    )
    return [f"model.shape={{{','.join(pairs)}}}"]


def _folder_of(request: Request) -> str:
    return overrides.parse(request.overrides)["output_dir"]


@contextlib.contextmanager
def _at(stage: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"At the {stage} stage: {error}") from None

"""The files in recipes/published: what a published run set, and what is known about it."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from alignment.errors import UserError, suggest
from alignment.paths import shipped
from alignment.recipe.groups import Groups
from alignment.recipe.typed import all_keys
from alignment.specs import METHODS, STAGES


@dataclass
class Result:
    name: str
    value: float
    figure: str | None = None  # The figure of eval.json that measures the same thing.
    task: str | None = None  # The benchmark in `eval.tasks` that does. A share of right answers is given in percent.
    metrics: list[str] = field(default_factory=list)  # Those of the task whose mean it is. Default: its first.
    judge: str | None = None  # The model that judged it.
    method: str | None = None  # How its measurement differs from that task's, or what is not known about it.


@dataclass
class Overlay:
    title: str
    source: str
    recipe: dict[str, Any]  # Choices and dotted keys, as on the command line. `stage` and `method` are needed.
    hardware: str = "not stated"
    results: list[Result] = field(default_factory=list)
    ours: list[str] = field(default_factory=list)  # Keys whose value the source does not give.
    deviations: dict[str, str] = field(default_factory=dict)  # By topic. One named for a key ends with its override.
    after: list[str] = field(default_factory=list)  # The runs that come before it in its pipeline, first to last.
    stand_in: bool = False  # `model.path` only stands in for the output of those runs.
    notes: list[str] = field(default_factory=list)
    file: Path = Path()
    for_stages: dict[str, str] = field(default_factory=dict)  # The runs that its id means under other stages.

    @property
    def id(self) -> str:
        return self.file.stem

    @property
    def stage(self) -> str:
        return self.recipe["stage"]

    @property
    def name(self) -> str:
        """What `published` holds. A user's own overlay goes by its path, so a recipe can find it unaided."""
        return str(self.file) if self.config_dirs or not self.file.is_relative_to(shipped("recipes")) else self.id

    @property
    def config_dirs(self) -> tuple[str, ...]:
        folder = self.file.parent.parent
        return (str(folder),) if self.file.parent.name == "published" and folder != shipped("recipes") else ()


def load_overlay(groups: Groups, name: str) -> Overlay:
    """`name` is an id, or the path of a file."""
    is_path = name.endswith(".yaml")
    file = Path(name).expanduser().resolve() if is_path else groups.find(f"published/{name}")
    if is_path and file and not file.is_file():
        raise UserError(f"There is no file {file}. Put it back, or add published=null to run without it.")
    if file is None:
        raise UserError(f"There is no published={name}. {suggest(name, groups.choices('published'))}")
    group = file.parent.name
    values = Groups((str(file.parent.parent),)).load(group, file.stem).get(group, {})
    try:
        overlay = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Overlay), values))
    except OmegaConfBaseException as error:
        reason = str(error).splitlines()[0].rstrip(".")
        raise UserError(f"{file} is not a published run: {reason}. See docs/published.md.") from None
    assert isinstance(overlay, Overlay)
    for key, known in (("stage", STAGES), ("method", METHODS)):
        if overlay.recipe.get(key) not in known:
            raise UserError(f"{file} needs a `{key}` under `recipe`: one of {', '.join(known)}.")
    for key in overlay.ours:
        if key not in all_keys():
            raise UserError(f"{file} lists '{key}' under `ours`, which is not a key. {suggest(key, all_keys())}")
    return dataclasses.replace(overlay, file=file)


def chain(groups: Groups, name: str) -> list[Overlay]:
    """The published pipeline that ends with this run."""
    last = load_overlay(groups, name)
    beside = Groups(last.config_dirs)
    return [*(load_overlay(beside, earlier) for earlier in last.after), last]

"""What the user asked for: choices, recipe files and overrides, composed into one checked Recipe."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from alignment.errors import UserError, suggest
from alignment.recipe import overrides
from alignment.recipe.checks import check_recipe
from alignment.recipe.groups import GROUPS, Groups
from alignment.recipe.identity import flatten
from alignment.recipe.layering import Layer, Layers, sets_path, size_of
from alignment.recipe.origin import described_origin
from alignment.recipe.overlays import Overlay, chain, load_overlay
from alignment.recipe.schema import Recipe
from alignment.recipe.shape import Shape, completed, shape_from_config
from alignment.recipe.typed import merged, nested
from alignment.specs import AUTO, method_named

DEFAULT_PIPELINE = ("sft", "dpo")
_ROW_RULES = ("keep", "system", "overlong")


@dataclass
class Request:
    """What the user asked for. It composes once for each method that the planner considers."""

    stage: str
    overrides: list[str] = field(default_factory=list)
    config_dirs: tuple[str, ...] = ()
    recipe_file: str | None = None

    def compose(self, method: str | None = None) -> Recipe:
        recipe = self.unchecked(method)
        check_recipe(recipe)
        return recipe

    def unchecked(self, method: str | None = None) -> Recipe:
        """Typed, but perhaps lacking what only the user can give, such as a reward."""
        return self._composed(self._layers(), method)

    def sources(self, method: str) -> tuple[list[tuple[str, Path | None]], Layer]:
        """Each layer with its file, from weakest to strongest, and their values before references are resolved."""
        self._composed(layers := self._layers(), method)
        names = [name for each in layers.used for name in _with_includes(layers.groups, each)]
        found = [(name, layers.groups.find(name)) for name in names]
        found += [(f"published/{layers.overlay.id}", layers.overlay.file)] if layers.overlay else []
        found += [("recipe file", file) for file in self._user_files(layers.groups)[0]]
        return [*found, ("command line", None)], layers.values

    def launcher(self) -> Layer:
        """Hydra's launcher and its settings by dotted key, from the user's files and the command line."""
        first = overrides.sweep(self.without_launcher().overrides)[0]
        one = replace(self, overrides=[*first, *filter(overrides.is_hydras, self.overrides)])
        return one._user_layers(Groups(self.config_dirs))[1]

    def without_launcher(self) -> "Request":
        return replace(self, overrides=[text for text in self.overrides if not overrides.is_hydras(text)])

    def _composed(self, layers: Layers, method: str | None) -> Recipe:
        if layers.overlay and layers.overlay.stage != self.stage:
            raise UserError(_wrong_stage(layers.groups, layers.overlay, self.stage))
        if (stage := layers.chosen.get("stage", self.stage)) != self.stage:
            raise UserError(f"The recipe is for stage {stage}. Run `alignment {stage}` with it.")
        method = method or layers.chosen.get("method", AUTO)

        # The size's defaults depend on the model, which may be known only by its path, and MeZO's on `mezo.lora`.
        draft, model_size = layers.stacked(self.stage, method, None, method_named(method).is_adapter)
        shape = _shape_of(draft)
        size = layers.chosen.get("size") or model_size or size_of(layers.groups, shape.parameters)
        recipe, _ = layers.stacked(self.stage, method, size, draft.uses_adapter)
        recipe.model.shape = shape
        if shape.max_positions and "max_length" not in merged(*layers.user).get("train", {}):
            recipe.train.max_length = min(recipe.train.max_length, shape.max_positions)
        return recipe

    def pipeline(self) -> dict[str, str | None]:
        """The stages that lead to the chosen published run, each with its own; otherwise the model's stages."""
        layers = self._layers()
        if layers.overlay:
            return {each.stage: each.name for each in chain(layers.groups, layers.overlay.name)}
        model = layers.groups.load("model", layers.chosen["model"]) if "model" in layers.chosen else {}
        return dict.fromkeys(model.get("model", {}).get("pipeline") or DEFAULT_PIPELINE)

    def adding(self, *more: str) -> "Request":
        return replace(self, overrides=[*self.overrides, *more])

    def arguments(self) -> list[str]:
        """What follows `alignment` in a command that asks for this."""
        flags = [f"--config-dir={folder}" for folder in self.config_dirs]
        return [self.stage, *self.overrides, *flags, *([f"--recipe={self.recipe_file}"] if self.recipe_file else [])]

    def _layers(self) -> Layers:
        groups = Groups(self.config_dirs)
        layers = self._user_layers(groups)[0]
        # A recipe file may hold a launcher for its sweeps. One that is typed is meant for this command.
        if self != self.without_launcher():
            raise UserError("A launcher starts the runs of a sweep. Add --multirun, or use --slurm FILE for one run.")
        chosen, user = _split_choices(groups, layers)
        if "published" not in chosen:
            return Layers(groups, chosen, user)
        overlay = load_overlay(groups, chosen["published"])
        groups = Groups((*self.config_dirs, *overlay.config_dirs))
        if other := overlay.for_stages.get(self.stage):
            overlay = load_overlay(groups, other)
        own, (values,) = _split_choices(groups, [overlay.recipe])
        # What it says of its own model and data does not hold for the user's. How rows are treated does.
        if chosen.get("model", own.get("model")) != own.get("model"):
            values.pop("model", None)
        if chosen.get("data", None if sets_path(user, "data") else own.get("data", "")) != own.get("data", ""):
            own.pop("data", None)
            values["data"] = {key: value for key, value in values.get("data", {}).items() if key in _ROW_RULES}
        return Layers(groups, own | chosen, user, overlay, values)

    def _user_layers(self, groups: Groups) -> tuple[list[Layer], Layer]:
        """Their keys for the recipe, and apart from those the ones for Hydra."""
        files, typed = self._user_files(groups)
        layers = [*(layer for file in files for layer in groups.read_recipe(file)), typed]
        hydras = ({key: layer.pop(key) for key in list(layer) if overrides.is_hydras(str(key))} for layer in layers)
        launcher = flatten(merged(*map(nested, hydras)))
        for key in launcher:
            if key != overrides.LAUNCHER and not key.startswith("hydra.launcher."):
                raise UserError(
                    f"'{key}' is not read. Of Hydra's own settings only hydra/launcher and hydra.launcher.* are. A "
                    "run's folder is output_dir, and a sweep is --multirun key=a,b."
                )
        return layers, launcher

    def _user_files(self, groups: Groups) -> tuple[list[Path], Layer]:
        """The recipe files, and the rest of what was typed."""
        files = []
        if self.recipe_file:
            file = Path(self.recipe_file).expanduser()
            files.append(file if file.is_file() else groups.find(file.stem) or file)
        typed = overrides.parse(self.overrides)
        # Hydra's `+experiment=NAME`: a recipe file in a group of the user's own.
        for group in [key for key in typed if key not in (*GROUPS, overrides.LAUNCHER) and groups.choices(key)]:
            name = typed.pop(group)
            found = groups.find(f"{group}/{name}")
            if found is None:
                raise UserError(f"There is no {group}={name}. {suggest(str(name), groups.choices(group))}")
            files.append(found)
        return files, typed


def _with_includes(groups: Groups, name: str) -> list[str]:
    """A group's file after those that its `defaults` list names."""
    file = groups.find(name)
    included = [f"{name.partition('/')[0]}/{each}" for each in (groups.includes(file) if file else [])]
    return [*(inner for each in included for inner in _with_includes(groups, each)), name]


def _wrong_stage(groups: Groups, overlay: Overlay, stage: str) -> str:
    earlier = next((each for each in chain(groups, overlay.name) if each.stage == stage), None)
    return (
        f"published={overlay.id} is a run of {overlay.stage}, not of {stage}. Give it to `alignment {overlay.stage}`"
        + (f", or take published={earlier.id} for the {stage} run before it." if earlier else ".")
    )


def _split_choices(groups: Groups, layers: list[Layer]) -> tuple[dict[str, str], list[Layer]]:
    """Separate `group: choice` from values. A choice replaces what earlier layers said about its group."""
    chosen: dict[str, str] = {}
    values: list[Layer] = []
    for layer in layers:
        layer = {str(key).strip().lower(): value for key, value in layer.items()}
        if layer.get("published", "") is None:
            del layer["published"]
            chosen.pop("published", None)
        for group in GROUPS:
            if group in layer and not isinstance(layer[group], dict):
                chosen[group] = groups.spelled(group, layer.pop(group))
                for earlier in values:
                    earlier.pop(group, None)
        values.append(nested(layer))
    return chosen, values


def _shape_of(recipe: Recipe) -> Shape:
    model = recipe.model
    if model.shape:
        return completed(model.shape)
    if not model.path:
        raise UserError(f"model={model.name} names no weights. Add model.path=ID_OR_DIR.")
    origin = described_origin(model.path, model.revision)
    return shape_from_config(origin.config, (origin.base, origin.revision) if model.trust_remote_code else None)

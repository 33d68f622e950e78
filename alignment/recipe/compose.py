"""Layers the groups and the user's values into one checked Recipe.

From weakest to strongest: stage, size, method, data, model, hardware, the published run, the user's recipe file, the
command line. A group's file may hold `stages: {STAGE or all: ...}`, and `full:` and `adapter:` blocks, which apply
when they match. A `methods: {METHOD: ...}` block applies on top of every group's other values.
"""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from alignment.errors import UserError, suggest
from alignment.recipe import overrides
from alignment.recipe.checks import check_recipe
from alignment.recipe.groups import GROUPS, Groups
from alignment.recipe.origin import resolve_origin
from alignment.recipe.overlays import Overlay, chain, load_overlay
from alignment.recipe.schema import Recipe
from alignment.recipe.shape import shape_from_config
from alignment.recipe.typed import merged, nested, to_recipe
from alignment.specs import AUTO, METHODS, STAGES, method_named
from alignment.specs.registry import Registry

Layer = dict[str, Any]
DEFAULT_MODEL = "demo"
DEFAULT_PIPELINE = ("sft", "dpo")
# Facts about one particular model or data set, which must not carry over to another path.
_TIED_TO_PATH = {"model": ("shape", "revision", "tokenizer"), "data": ("revision",)}
_ROW_RULES = ("keep", "system", "overlong")
_COUNTS = (("train", "epochs", "max_steps"), ("train", "warmup_ratio", "warmup_steps"))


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
        layers = self._layers()
        if layers.overlay and layers.overlay.stage != self.stage:
            raise UserError(_wrong_stage(layers.groups, layers.overlay, self.stage))
        if (stage := layers.chosen.get("stage", self.stage)) != self.stage:
            raise UserError(f"The recipe is for stage {stage}. Run `alignment {stage}` with it.")
        method = method or layers.chosen.get("method", AUTO)

        # The size's defaults depend on the model, which may be known only by its path, and MeZO's on `mezo.lora`.
        draft, model_size = layers.stacked(self.stage, method, None, method_named(method).is_adapter)
        shape = draft.model.shape or shape_from_config(_origin_config(draft))
        size = layers.chosen.get("size") or model_size or _size_of(layers.groups, shape.parameters)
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

    def _layers(self) -> "_Layers":
        groups = Groups(self.config_dirs)
        chosen, user = _split_choices(groups, self._user_layers(groups))
        if "published" not in chosen:
            return _Layers(groups, chosen, user)
        overlay = load_overlay(groups, chosen["published"])
        groups = Groups((*self.config_dirs, *overlay.config_dirs))
        own, (values,) = _split_choices(groups, [overlay.recipe])
        # What it says of its own model and data does not hold for the user's. How rows are treated does.
        if chosen.get("model", own.get("model")) != own.get("model"):
            values.pop("model", None)
        if chosen.get("data", None if _sets_path(user, "data") else own.get("data", "")) != own.get("data", ""):
            own.pop("data", None)
            values["data"] = {key: value for key, value in values.get("data", {}).items() if key in _ROW_RULES}
        return _Layers(groups, own | chosen, user, overlay, values)

    def _user_layers(self, groups: Groups) -> list[Layer]:
        layers = []
        if self.recipe_file:
            file = Path(self.recipe_file).expanduser()
            layers += groups.read_recipe(file if file.is_file() else groups.find(file.stem) or file)
        typed = overrides.parse(self.overrides)
        # Hydra's `+experiment=NAME`: a recipe file in a group of the user's own.
        for group in [key for key in typed if key not in GROUPS and groups.choices(key)]:
            name = typed.pop(group)
            found = groups.find(f"{group}/{name}")
            if found is None:
                raise UserError(f"There is no {group}={name}. {suggest(str(name), groups.choices(group))}")
            layers += groups.read_recipe(found)
        return [*layers, typed]


@dataclass
class _Layers:
    groups: Groups
    chosen: dict[str, str]
    user: list[Layer]
    overlay: Overlay | None = None
    published: Layer = field(default_factory=dict)  # The overlay's values.

    def stacked(self, stage: str, method: str, size: str | None, adapter: bool) -> tuple[Recipe, str | None]:
        """The recipe, and its size if the files settle that."""
        groups, chosen, given = self.groups, self.chosen, [self.published, *self.user]

        def expand(layer: Layer) -> Layer:
            return _expand(layer, stage, method, "adapter" if adapter else "full")

        staged = merged({"loss": {"type": STAGES[stage].losses[0]}}, expand(_defaults(groups, STAGES, stage)))
        sized = expand(groups.load("size", size)) if size else {}
        sized.pop("max_parameters", None)
        model = expand(_model_layer(groups, chosen.get("model"), _sets_path(given, "model")))
        model_size, model_data, stage_data = model.pop("size", None), _pop_choice(model), _pop_choice(staged)
        data = chosen.get("data") or (None if _sets_path(given, "data") else model_data or stage_data)
        source = expand(data_layer(groups, data)) if data else {}
        published = _settled(expand(self.published))
        if self.overlay and _kind(method) != _kind(self.overlay.recipe["method"]):
            published.get("train", {}).pop("lr", None)
        hardware = _hardware_layer(groups, chosen.get("hw", "auto"))
        values = _settled(staged, sized, expand(_defaults(groups, METHODS, method)), source, model, hardware)
        user = [_settled(expand(layer)) for layer in self.user]
        values = _yielding(merged(values, published), merged(*user), bool(self.overlay))
        # A published rate may stand in the size's file, and holds whatever weights the user starts from.
        parameters = (values.get("model", {}).get("shape") or {}).get("parameters") if self.overlay else None
        for layer in user:
            values = _apply(values, layer)
        name = self.overlay.name if self.overlay else None
        values = merged(values, {"stage": stage, "method": method, "size": size or "", "published": name})
        recipe = to_recipe(values)
        if parameters:
            return recipe, model_size or _size_of(groups, parameters)
        return recipe, model_size if recipe.model.shape else None


def _kind(method: str) -> str:
    """Methods of one kind take the same learning rate."""
    spec = method_named(method)
    return "adapter" if spec.is_adapter else spec.name


def _defaults(groups: Groups, specs: Registry, name: str) -> Layer:
    """A stage's or a method's file, or what the spec of one that is not shipped gives in its place."""
    return groups.load(specs.kind, name) if groups.find(f"{specs.kind}/{name}") else nested(dict(specs[name].defaults))


def _wrong_stage(groups: Groups, overlay: Overlay, stage: str) -> str:
    earlier = next((each for each in chain(groups, overlay.name) if each.stage == stage), None)
    return (
        f"published={overlay.id} is a run of {overlay.stage}, not of {stage}. Give it to `alignment {overlay.stage}`"
        + (f", or take published={earlier.id} for the {stage} run before it." if earlier else ".")
    )


def _yielding(values: Layer, user: Layer, published: bool) -> Layer:
    """A count in a file gives way to the share that the user asks for, which it would otherwise silence."""
    for section, share, count in (*_COUNTS, *([("data", "eval_fraction", "eval_rows")] if published else [])):
        if isinstance(user.get(section), dict) and share in user[section]:
            values = merged(values, {section: {count: None}})
    return values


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


def _expand(layer: Layer, stage: str, method: str, tuning: str) -> Layer:
    """A layer with the blocks that match applied. What it says of this method stays apart, under `methods`."""
    layer = dict(layer)
    stages, methods = _blocks(layer, "stage", [*STAGES, "all"]), _blocks(layer, "method", list(METHODS))
    tunings = {name: layer.pop(name, None) for name in ("full", "adapter")}
    if methods.get(method):
        layer["methods"] = _settled(_expand(methods[method], stage, method, tuning))
    blocks = [stages.get("all"), stages.get(stage), tunings[tuning]]
    return merged(layer, *(_expand(block, stage, method, tuning) for block in blocks if block))


def _blocks(layer: Layer, kind: str, known: list[str]) -> Layer:
    blocks = layer.pop(f"{kind}s", None) or {}
    if not isinstance(blocks, dict) or not all(isinstance(block or {}, dict) for block in blocks.values()):
        raise UserError(f"`{kind}s` holds a block of keys for each {kind}, as in {kind}s.{known[0]}.train.lr=1e-5.")
    for name in blocks:
        if name not in known:
            raise UserError(f"There is no {kind} '{name}' under `{kind}s`. {suggest(str(name), known)}")
    return blocks


def _settled(*layers: Layer) -> Layer:
    """A method's own values go on top, since the rates of sizes and models were not chosen with it in mind."""
    values = merged(*layers)
    own = values.pop("methods", {})
    return merged(values, own)


def _sets_path(layers: list[Layer], group: str) -> bool:
    return any(layer.get(group, {}).get("path") for layer in layers)


def _pop_choice(layer: Layer) -> str | None:
    return layer.pop("data") if isinstance(layer.get("data"), str) else None


def _model_layer(groups: Groups, choice: str | None, has_path: bool) -> Layer:
    if choice is None and has_path:
        return {}
    layer = groups.load("model", choice or DEFAULT_MODEL)
    model = layer.setdefault("model", {})
    model["name"] = choice or DEFAULT_MODEL
    model.pop("pipeline", None)
    layer.update({key: model.pop(key) for key in ("size", "stages", "methods", "full", "adapter") if key in model})
    return layer


def data_layer(groups: Groups, choice: str) -> Layer:
    """Without `about`, which holds facts for the planner and no keys."""
    layer = groups.load("data", choice)
    layer.get("data", {}).pop("about", None)
    return layer


def _hardware_layer(groups: Groups, choice: str) -> Layer:
    if not groups.find(f"hw/{choice}"):
        raise UserError(
            f"There is no hw={choice}. {suggest(choice, groups.choices('hw'))} Any other NVIDIA GPU is detected when "
            "you leave `hw` out, or described as in hw.memory_gib=12 hw.compute_capability=8.6."
        )
    layer = groups.load("hw", choice)
    if strays := sorted(set(layer) - {"hw"}):
        raise UserError(
            f"hw/{choice}.yaml sets '{strays[0]}', but hardware may not change the recipe. Remove it there."
        )
    return merged(layer, {"hw": {"name": choice}})


def _apply(values: Layer, layer: Layer) -> Layer:
    for group, keys in _TIED_TO_PATH.items():
        path = layer.get(group, {}).get("path")
        if not isinstance(path, str):
            continue
        layer[group]["path"] = path = str(Path(path).expanduser()) if path.startswith("~") else path
        if path == values.get(group, {}).get("path"):
            continue
        # The template travels with the weights: an earlier run's own beats the one in the model's file.
        travels = group == "model" and any(Path(path, name).is_file() for name in ("run.json", "chain.json"))
        values = merged(values, {group: dict.fromkeys((*keys, "template") if travels else keys)})
    return merged(values, layer)


def _origin_config(recipe: Recipe) -> dict[str, Any]:
    if not recipe.model.path:
        raise UserError(f"model={recipe.model.name} names no weights. Add model.path=ID_OR_DIR.")
    return resolve_origin(recipe.model.path, recipe.model.revision).config


def _size_of(groups: Groups, parameters: int) -> str:
    limits = {name: groups.load("size", name).get("max_parameters", 0) for name in groups.choices("size")}
    return min((name for name in limits if parameters <= limits[name]), key=limits.__getitem__)

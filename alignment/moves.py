"""Where released modules and names are now. Their old import paths go on working through these two tables."""

import functools
import importlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from types import CodeType, MappingProxyType, ModuleType
from typing import Any

MODULES = {
    "alignment.by_hand": "alignment.running.user_launcher",
    "alignment.commands.using": "alignment.commands.run_results",
    "alignment.jobs": "alignment.running.jobs",
    "alignment.launch": "alignment.running.launch",
    "alignment.opening": "alignment.running.run_setup",
    "alignment.pipeline": "alignment.running.pipeline",
    "alignment.planning.start": "alignment.planning.earlier_run",
    "alignment.planning.step": "alignment.planning.step_sizes",
    "alignment.results.fit": "alignment.results.label_metrics",
    "alignment.results.later": "alignment.results.reevaluation",
    "alignment.slurm": "alignment.running.slurm",
    "alignment.sweeps": "alignment.running.sweeps",
    "alignment.worker": "alignment.running.worker",
}


_FIRST_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "opt", "gpt2")


def _at(module: str, name: str) -> Any:
    return getattr(importlib.import_module(f"alignment.{module}"), name)


def _each(registry: str, field: str) -> dict[str, Any]:
    """The specs that have this field set, with its value."""
    return {name: value for name, spec in _at("specs", registry).items() if (value := getattr(spec, field))}


# By module, the names that have left it. Each is now in another module, or is a table that the specs can still give.
NAMES: dict[str, dict[str, str | Callable[[], Any]]] = {
    "alignment.judging.endpoint": dict.fromkeys(("FIRST_WAIT", "KEY_VARIABLES", "LONGEST_WAIT"), "judging.completions"),
    "alignment.planning.methods": {
        "EXPERTS_REFUSAL": "methods.galore",
        "HALF_WEIGHT_METHODS": lambda: tuple(_each("METHODS", "half_weights")),
        "UPDATE_BLOCK": "methods.galore",
    },
    "alignment.planning.planner": {"AUTO_METHODS": lambda: tuple(_each("METHODS", "automatic"))},
    "alignment.planning.settings": {"SHARED_PREFIX_FAMILIES": lambda: _FIRST_FAMILIES},
    "alignment.planning.step_sizes": {"ALIASES": dict},  # Layers now go by their own names.
    "alignment.planning.weights": {"FAMILIES": lambda: _FIRST_FAMILIES},
    "alignment.recipe.compose": {"DEFAULT_MODEL": "recipe.layering", "data_layer": "recipe.layering"},
    "alignment.recipe.method_schema": {
        "GALORE_OPTIMIZERS": "methods.galore",
        "SVDS": "methods.galore",
        "check_method": "recipe.checks",
    },
    "alignment.recipe.online_schema": {"check_online": "recipe.checks"},
    "alignment.recipe.schema": {
        "ADAPTER_METHODS": lambda: tuple(_each("METHODS", "is_adapter")),
        "METHODS": lambda: tuple(_at("specs", "METHODS")),
        "ONLINE_STAGES": lambda: tuple(_each("STAGES", "is_online")),
        "STAGES": lambda: tuple(_at("specs", "STAGES")),
    },
    "alignment.recipe.trl_names": {
        "FREE_FIELDS": lambda: {name: _at("recipe.trl_names", "free_fields")(name) for name in _at("specs", "STAGES")},
        "LOSS_TYPES": lambda: {name: list(losses) for name, losses in _each("STAGES", "losses").items()},
    },
    "alignment.training.build": {
        "METHOD_STEPS": lambda: _each("METHODS", "mixin_class"),
        "TRAINERS": lambda: _each("STAGES", "trainer_class"),
    },
    "alignment.training.online_trainer": dict.fromkeys(("TIED_PROMPTS", "TIED_STEPS"), "training.step_rewards"),
    "alignment.training.rollouts": dict.fromkeys(("sample_here", "sample_with_vllm"), "training.drawing"),
    "alignment.training.stages.online": {
        "ONLINE_TRAINERS": lambda: {
            name: _at("specs", "STAGES")[name].trainer_class for name in _each("STAGES", "is_online")
        }
    },
}
_WITH_MOVED_NAMES = {*NAMES, *(old.rpartition(".")[0] for old in MODULES)}  # Every import in the process looks here.


class Moves(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """An old path gives the very module of the new one, so its state is shared and `python -m` runs it."""

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> Any:
        if name in MODULES:
            return importlib.util.spec_from_loader(name, self)
        if name in _WITH_MOVED_NAMES:
            others = (finder.find_spec(name, path, target) for finder in sys.meta_path if not isinstance(finder, Moves))
            if spec := next(filter(None, others), None):
                spec.loader.create_module = _with_moved_names  # type: ignore[union-attr,method-assign]
            return spec
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MODULES[module.__name__])

    def get_code(self, name: str) -> CodeType:
        spec: Any = importlib.util.find_spec(MODULES[name])
        return spec.loader.get_code(spec.name)


def _with_moved_names(spec: Any) -> ModuleType:
    module = ModuleType(spec.name)
    vars(module)["__getattr__"] = functools.partial(moved, spec.name)
    return module


def moved(module: str, name: str) -> Any:
    """An attribute that a module no longer has itself. A table is read-only, since a change to it would be lost."""
    names = NAMES.get(module, {})
    if f"{module}.{name}" in MODULES:
        return importlib.import_module(f"{module}.{name}")
    if name == "__all__" and names:
        return [*(own for own in vars(sys.modules[module]) if not own.startswith("_")), *names]
    if name not in names:
        raise AttributeError(f"module '{module}' has no attribute '{name}'")
    value = now() if callable(now := names[name]) else _at(now, name)
    return MappingProxyType(value) if isinstance(value, dict) else value

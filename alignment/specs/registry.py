"""The stages and methods by name: the shipped ones, those of plugins, and those that a program registers."""

import importlib.metadata
import os
import re
import threading
from collections.abc import Iterator, Mapping
from typing import TypeVar

from alignment.errors import UserError, suggest
from alignment.specs.method import Method
from alignment.specs.stage import Stage
from alignment.user_code import import_source

AUTO = "auto"
PLUGINS = "ALIGNMENT_PLUGINS"  # Modules and .py files, separated by commas.
Spec = TypeVar("Spec", Stage, Method)

_lock = threading.RLock()
_shipped: list[Stage | Method] = []


class Registry(Mapping[str, Spec]):
    """An unknown name raises a UserError."""

    def __init__(self, kind: str, *also: str) -> None:
        self.kind, self.also = kind, also
        self.specs: dict[str, Spec] = {}

    def __getitem__(self, name: str) -> Spec:
        if name not in self:
            hint = suggest(str(name), [*self, *self.also])
            plugin = "" if "=" in hint else f" One of your own needs {PLUGINS}=FILE.py."
            raise UserError(f"There is no {self.kind}={name}. {hint}{plugin}")
        return self.specs[name]

    def __contains__(self, name: object) -> bool:
        _load()
        return isinstance(name, str) and name in self.specs

    def __iter__(self) -> Iterator[str]:
        _load()
        return iter(self.specs)

    def __len__(self) -> int:
        return sum(1 for _ in self)


STAGES = Registry[Stage]("stage")
METHODS = Registry[Method]("method", AUTO)


def method_named(name: str) -> Method:
    """Until the planner has settled `auto`, it counts as the first method that it would try."""
    return next(each for each in METHODS.values() if each.automatic) if name == AUTO else METHODS[name]


def register(spec: Spec) -> Spec:
    """Makes a stage or a method known. A name of your own may be registered again, as by a notebook's cell."""
    registry = _registry_of(spec)
    if not re.fullmatch(r"[a-z][a-z0-9_]*", spec.name) or spec.name in (AUTO, "all"):
        raise UserError(f"'{spec.name}' cannot name a {registry.kind}. Use a word of your own, in lower case.")
    if spec.name in registry and registry[spec.name] in _shipped:
        raise UserError(f"There is a {registry.kind} '{spec.name}' already. Give yours another name.")
    registry.specs[spec.name] = spec
    return spec


def registered() -> list[Stage | Method]:
    """Those that are not shipped, which other ranks have to be given."""
    return [spec for registry in (STAGES, METHODS) for spec in registry.values() if spec not in _shipped]


def _registry_of(spec: Stage | Method) -> Registry:
    return STAGES if isinstance(spec, Stage) else METHODS


def _load() -> None:
    """At first use, since the shipped specs import the schema and the planner, which import this."""
    with _lock:
        if _shipped:
            return
        _shipped.extend(spec for kind in ("stages", "methods") for spec in import_source(f"alignment.{kind}").SHIPPED)
        for spec in _shipped:
            _registry_of(spec).specs[spec.name] = spec
        installed = [each.module for each in importlib.metadata.entry_points(group="alignment.plugins")]
        for source in filter(None, (*installed, *map(str.strip, os.environ.get(PLUGINS, "").split(",")))):
            try:
                import_source(source)
            except Exception as error:  # The user's code can raise anything.
                _shipped.clear()
                raise UserError(f"Cannot load the plugin {source}: {type(error).__name__}: {error}") from error

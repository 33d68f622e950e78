"""The keys of `commits`, which pins what a run read from the Hub without becoming part of its experiment."""

import dataclasses
from collections.abc import Callable

from alignment.recipe.origin import Origin, resolve_origin


def commit_key(repo: str, revision: str | None, data: bool = False) -> str:
    """A pin holds for one name and revision, so a recipe that asks for another does not inherit it."""
    return f"{'datasets/' if data else ''}{repo}@{revision or 'main'}"


def resolve_pinned(
    path: str,
    revision: str | None,
    known: dict[str, str],
    found: dict[str, str],
    resolve: Callable[[str, str | None], Origin] = resolve_origin,
) -> Origin:
    """A model at its `known` commits, if it has any. What was read is entered in `found`."""
    key = commit_key(path, revision)
    origin = resolve(path, known.get(key, revision))
    if commit := origin.adapter_revision if origin.adapter else origin.revision:
        found[key] = commit
    if origin.adapter and origin.revision:
        # Few adapters name the commit of their base.
        base = resolve_origin(origin.base, known.get(f"{key} base", origin.revision))
        origin = dataclasses.replace(origin, revision=base.revision, config=base.config)
        found[f"{key} base"] = str(base.revision)
    return origin

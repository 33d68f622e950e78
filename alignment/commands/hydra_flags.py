"""Hydra's own flags, `--cfg` and `--info`, which print how a recipe is composed in place of running the command."""

import argparse
from collections.abc import Iterator
from typing import Any

from alignment.commands.arguments import request_of
from alignment.errors import UserError, suggest
from alignment.recipe.compose import Request
from alignment.recipe.groups import Groups
from alignment.recipe.identity import flatten
from alignment.recipe.typed import all_keys, merged, nested, plain_yaml, written_values


def explain(args: argparse.Namespace) -> None:
    if getattr(args, "multirun", False):
        raise UserError("--cfg and --info describe one run. Remove --multirun, and give each key one value.")
    request = request_of(args)
    if args.info in ("searchpath", "all"):
        print("Search path, first to last:", *Groups(request.config_dirs).folders, sep="\n  ")
    launcher, request = request.launcher(), request.without_launcher()
    if args.info in ("defaults", "defaults-tree", "all"):
        print("Defaults list, from weakest to strongest:", *_defaults(request), sep="\n  ")
    if args.cfg or args.info in ("config", "all"):
        values = {} if args.cfg == "hydra" else _job(request, args.resolve)
        values |= nested(launcher) if args.cfg in ("hydra", "all") else {}
        for name in args.package.split(".") if args.package else ():
            if not isinstance(values, dict) or name not in values:
                raise UserError(f"There is no --package {args.package}. {suggest(args.package, all_keys())}")
            values = values[name]
        print(plain_yaml(values), end="")


def _job(request: Request, resolve: bool) -> dict[str, Any]:
    from alignment.planning.planner import settled

    recipe = settled(request.compose)
    values, given = written_values(recipe), request.sources(recipe.method)[1]
    references = {key: text for key, text in flatten(given).items() if isinstance(text, str) and "${" in text}
    return values if resolve else merged(values, nested(references))


def _defaults(request: Request) -> Iterator[str]:
    from alignment.planning.planner import settled

    for name, file in request.sources(settled(request.compose).method)[0]:
        yield f"{name:<32}{file or ''}".rstrip()

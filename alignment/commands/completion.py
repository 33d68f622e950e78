"""Tab completion of commands, flags, groups' choices and keys, through argcomplete."""

import argparse
import os
from typing import Any

from alignment.errors import UserError
from alignment.recipe.groups import GROUPS, Groups
from alignment.recipe.typed import all_keys
from alignment.specs import METHODS, STAGES

_SHELLS = ("bash", "zsh", "fish")


def complete(parser: argparse.ArgumentParser) -> None:
    """When a shell is asking, answers it and ends the process."""
    if "_ARGCOMPLETE" in os.environ:
        import argcomplete

        class Finder(argcomplete.CompletionFinder):
            def collect_completions(self, active_parsers: Any, parsed_args: Any, cword_prefix: str) -> list[str]:
                found = super().collect_completions(active_parsers, parsed_args, cword_prefix)
                if found or "config_dir" not in parsed_args:
                    return found
                # To argparse the overrides end at the first flag, though we take them on either side of it.
                words = _words(cword_prefix, argparse.Action([], "overrides"), parsed_args)
                return [word for word in words if word.startswith(cword_prefix)]

        Finder()(parser, always_complete_options=False, default_completer=_words)  # type: ignore[arg-type]


def script(asked: str) -> str:
    """What `-sc install=SHELL` prints for the shell to evaluate."""
    import argcomplete

    action, _, shell = asked.partition("=")
    if action not in ("install", "uninstall") or shell not in _SHELLS:
        raise UserError(f"--shell-completion takes install=SHELL or uninstall=SHELL, with {', '.join(_SHELLS)}.")
    if action == "uninstall":
        return {"bash": "complete -r", "zsh": "compdef -d", "fish": "complete -e -c"}[shell] + " alignment"
    return argcomplete.shellcode(["alignment"], shell=shell)


def _words(prefix: str, action: argparse.Action, parsed_args: argparse.Namespace, **more: Any) -> list[str]:
    from argcomplete.completers import FilesCompleter

    key, equals, value = prefix.partition("=") if action.dest == "overrides" else ("", "", prefix)
    if action.dest == "stage":
        return list(STAGES)
    if action.dest == "overrides" and not equals:
        keys = all_keys()
        sections = {each.rpartition(".")[0] for each in keys}
        names = [
            f"{each}." if each in sections else f"{each}=" for each in keys if each.count(".") == prefix.count(".")
        ]
        return [*names, *(f"{group}=" for group in GROUPS)]
    if key in GROUPS:
        choices = {*Groups(tuple(parsed_args.config_dir)).choices(key), *(METHODS if key == METHODS.kind else ())}
        return [f"{key}={choice}" for choice in choices]
    return [f"{key}{equals}{file}" for file in FilesCompleter()(value)]

"""The `alignment` command. Each command imports what it needs when it runs, so the light ones answer at once."""

import argparse
import contextlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from alignment import __version__
from alignment.console import quiet_libraries
from alignment.errors import RunFailed, UserError, suggest
from alignment.recipe.schema import STAGES

if TYPE_CHECKING:
    from alignment.recipe.compose import Request

_STAGE_HELP = {
    "sft": "fine-tune on conversations",
    "reward": "train a reward model on pairs",
    "dpo": "align on pairs",
    "kto": "align on answers marked good or bad",
}


def main(argv: list[str] | None = None) -> int:
    """Exit status: 0 done, 2 the input is wrong or does not fit, 1 the run failed."""
    quiet_libraries()
    try:
        args = _parse(sys.argv[1:] if argv is None else argv)
        return args.run(args) or 0
    except (UserError, RunFailed) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="alignment", description="Align an open language model on any hardware.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)

    def command(name: str, run: Callable[[argparse.Namespace], int | None], text: str) -> argparse.ArgumentParser:
        sub = subparsers.add_parser(name, help=text, description=text, allow_abbrev=False)
        sub.set_defaults(run=run)
        return sub

    def config_dirs(sub: argparse.ArgumentParser) -> argparse.ArgumentParser:
        sub.add_argument("--config-dir", "-cd", action="append", default=[], metavar="DIR", help="your own groups")
        return sub

    def composing(name: str, run: Callable[[argparse.Namespace], int | None], text: str) -> argparse.ArgumentParser:
        sub = config_dirs(command(name, run, text))
        if name in STAGES:
            sub.set_defaults(stage=name)
        else:
            sub.add_argument("stage", metavar="STAGE", help=", ".join(STAGES))
        sub.add_argument("overrides", nargs="*", metavar="key=value", help="such as model=zephyr train.lr=1e-6")
        sub.add_argument("--recipe", "--config-name", "-cn", metavar="FILE", help="a YAML file of choices and keys")
        return sub

    for stage in STAGES:
        sub = composing(stage, _train, _STAGE_HELP[stage])
        sub.add_argument("--multirun", "-m", action="store_true", help="run every combination of key=a,b values")
        sub.add_argument("--slurm", type=Path, metavar="FILE", help="write a script for sbatch instead of training")
    sub = composing("plan", _plan, "say what would run and whether it fits")
    sub.add_argument("--json", action="store_true", help="print one JSON object")
    sub = composing("data", _data, "show what would be trained on")
    sub.add_argument("--json", action="store_true", help="print one JSON object")
    sub.add_argument("--dump", type=Path, metavar="FILE", help="write the trainer's token ids as JSON Lines")
    sub.add_argument("--samples", type=int, default=3, metavar="N", help="rows to show (default 3)")
    sub = command("export", _export, "write a standalone model, with adapters merged")
    sub.add_argument("folder", metavar="RUN")
    sub.add_argument("destination", type=Path, metavar="DEST")
    sub.add_argument("--dtype", choices=["fp32", "bf16", "fp16"], default="fp32", help="of the weights (default fp32)")
    sub.add_argument("--tolerance", type=float, metavar="X", help="drift to accept, instead of the default")
    composing("show", _show, "print the composed recipe")
    config_dirs(command("list", _list, "list every group's choices"))
    command("doctor", _doctor, "check cards, driver and packages")

    if argv and not argv[0].startswith("-") and argv[0] not in subparsers.choices:
        raise UserError(f"There is no command '{argv[0]}'. {suggest(argv[0], subparsers.choices)}")
    # Overrides may stand on either side of the flags.
    args, rest = parser.parse_known_args(argv)
    for word in rest:
        if word.startswith("-") or "overrides" not in args:
            raise UserError(f"'{word}' is not an option here. See `alignment {argv[0]} --help`; keys are key=value.")
        args.overrides.append(word)
    return args


def _request(args: argparse.Namespace) -> "Request":
    from alignment.recipe.compose import Request

    return Request(args.stage, args.overrides, tuple(args.config_dir), args.recipe)


def _train(args: argparse.Namespace) -> int:
    from alignment import by_hand, jobs, slurm, sweeps

    if args.slurm:
        return slurm.write_script(_request(args), args.slurm, args.multirun)
    if by_hand.is_launched():
        return by_hand.train(_request(args))
    return sweeps.sweep(_request(args)) if args.multirun else jobs.train(_request(args))


def _plan(args: argparse.Namespace) -> int:
    from alignment.planning.display import plan_text
    from alignment.planning.planner import choose

    recipe, plan = choose(_request(args).compose)
    print(json.dumps(plan.to_dict()) if args.json else plan_text(recipe, plan))
    return 0 if plan.fits else 2


def _data(args: argparse.Namespace) -> None:
    recipe = _request(args).compose()
    with contextlib.redirect_stdout(sys.stderr):
        from alignment.data.report import dump, summary_text
        from alignment.inputs import gather_inputs

        inputs = gather_inputs(recipe)
        if args.dump:
            dump(inputs.data, args.dump)
    print(json.dumps(inputs.data.summary) if args.json else summary_text(inputs.data, inputs.chat, args.samples))


def _export(args: argparse.Namespace) -> None:
    from alignment.runs import Run

    (run := Run(args.folder)).record()
    from alignment.results.export import drift_text, export

    print(drift_text(export(run, args.destination, args.dtype, args.tolerance)))
    print(f"Exported: {args.destination}")


def _show(args: argparse.Namespace) -> None:
    from alignment.planning.planner import choose
    from alignment.recipe.typed import to_yaml

    request = _request(args)
    recipe = request.compose()
    # The rate and the adapter settings depend on the method that `auto` comes to.
    print(to_yaml(choose(request.compose)[0] if recipe.method == "auto" else recipe), end="")


def _list(args: argparse.Namespace) -> None:
    from alignment.recipe.groups import GROUPS, Groups

    groups = Groups(tuple(args.config_dir))
    for group in GROUPS:
        print(f"{group}: {' '.join(groups.choices(group))}")


def _doctor(args: argparse.Namespace) -> int:
    from alignment.doctor import report

    text, well = report()
    print(text)
    return 0 if well else 1

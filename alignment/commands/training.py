"""The commands that train, and the one that fetches what they need."""

import argparse
from pathlib import Path

from alignment import api
from alignment.commands.arguments import Commands, add_hydra_flags, add_multirun, add_recipe, request_of
from alignment.specs import STAGES


def register(commands: Commands) -> None:
    for stage in STAGES:
        sub = commands.add(stage, _train, STAGES[stage].summary)
        sub.set_defaults(stage=stage)
        add_recipe(sub)
        add_hydra_flags(sub)
        add_multirun(sub)
        sub.add_argument("--slurm", type=Path, metavar="FILE", help="write a script for sbatch instead of training")
    sub = commands.add("pipeline", _pipeline, "train a model's stages one after another; dpo.KEY=value reaches one")
    sub.set_defaults(stage="sft")
    add_recipe(sub)
    sub.add_argument("--plan", action="store_true", help="print each stage's plan and command, and train nothing")
    sub = commands.add("download", _download, "fetch all that a run needs, so that it can train without a network")
    sub.add_argument("stage", metavar="STAGE", help=f"{', '.join(STAGES)} or pipeline")
    add_recipe(sub)


def _train(args: argparse.Namespace) -> int:
    from alignment.running import slurm, sweeps, user_launcher

    if args.slurm:
        return slurm.write_script(request_of(args), args.slurm, args.multirun)
    if args.multirun and not user_launcher.is_launched():
        return sweeps.sweep(request_of(args))
    return api.carry_out(request_of(args))[1]


def _pipeline(args: argparse.Namespace) -> int:
    from alignment.running import pipeline

    return pipeline.preview(request_of(args)) if args.plan else pipeline.train(request_of(args))


def _download(args: argparse.Namespace) -> None:
    from alignment.running import download, pipeline

    if args.stage != "pipeline":
        return download.download(request_of(args))
    args.stage = "sft"
    return pipeline.download(request_of(args))

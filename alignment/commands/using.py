"""The commands that read a finished run."""

import argparse
from pathlib import Path

from alignment.commands.arguments import Commands


def register(commands: Commands) -> None:
    sub = commands.add("export", _export, "write a standalone model, with adapters merged")
    sub.add_argument("folder", metavar="RUN")
    sub.add_argument("destination", type=Path, metavar="DEST")
    sub.add_argument("--dtype", choices=["fp32", "bf16", "fp16"], default="fp32", help="of the weights (default fp32)")
    sub.add_argument("--tolerance", type=float, metavar="X", help="drift to accept, instead of the default")


def _export(args: argparse.Namespace) -> None:
    from alignment.runs import Run

    (run := Run(args.folder)).record()
    from alignment.results.export import drift_text, export

    print(drift_text(export(run, args.destination, args.dtype, args.tolerance)))
    print(f"Exported: {args.destination}")

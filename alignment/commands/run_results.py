"""The commands that read runs."""

import argparse
import os
import sys
from pathlib import Path

from alignment import api
from alignment.commands.arguments import Commands, add_model
from alignment.errors import UserError

_FOLDER_KEYS = "for an exported folder, such as model.trust_remote_code=true"


def register(commands: Commands) -> None:
    sub = commands.add("report", _report, "write a run's report.html again, also while it trains")
    sub.add_argument("folder", metavar="RUN")
    sub.add_argument("--output", "-o", type=Path, metavar="FILE", help="instead of RUN/report.html")

    sub = commands.add("chat", _chat, "talk to a trained model")
    add_model(sub)
    sub.add_argument("overrides", nargs="*", metavar="key=value", help=_FOLDER_KEYS)
    sub.add_argument("--beside", action="store_true", help="also ask the model that the run started from")
    sub.add_argument("--image", action="append", default=[], metavar="FILE", help="show it with the first message")
    sub.add_argument("--system", metavar="TEXT", help="a system prompt (default: the run's data.system)")
    sub.add_argument("--temperature", type=float, metavar="X", help="0 is greedy (default: the model's own)")
    sub.add_argument("--top-p", type=float, metavar="X", help="nucleus sampling; 1 is off (default: the model's own)")
    sub.add_argument("--max-new-tokens", type=int, default=512, metavar="N", help="of a reply (default 512)")
    sub.add_argument("--seed", type=int, metavar="N", help="makes the replies repeatable")

    sub = commands.add("export", _export, "write a standalone model, with adapters merged")
    add_model(sub, start=False)
    sub.add_argument("destination", type=Path, metavar="DEST")
    sub.add_argument("overrides", nargs="*", metavar="key=value", help=_FOLDER_KEYS)
    sub.add_argument("--dtype", choices=["fp32", "bf16", "fp16"], default="fp32", help="of the weights (default fp32)")
    sub.add_argument("--tolerance", type=float, metavar="X", help="drift to accept, instead of the default")


def _report(args: argparse.Namespace) -> None:
    from alignment.results.report import write_report
    from alignment.runs import Run

    file = args.output and args.output.expanduser()
    if file and file.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--output is '{file}'. Give a file whose name ends in .html.")
    print(f"Report: {write_report(Run(args.folder), file)}")


def _chat(args: argparse.Namespace) -> None:
    from alignment.results.chat import chat
    from alignment.results.conversation import Sampling

    sampling = Sampling(args.temperature, args.top_p, args.max_new_tokens)
    try:
        chat(args.folder, sampling, args.beside, args.system, args.seed, args.start, args.overrides, args.image)
    except BrokenPipeError:
        # The reader has enough, as `head` does. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _export(args: argparse.Namespace) -> None:
    drift = api.export(args.folder, args.destination, *args.overrides, dtype=args.dtype, tolerance=args.tolerance)
    from alignment.results.export import drift_text

    print(f"{drift_text(drift)}\nExported: {args.destination}")

"""The command that qualifies a machine."""

import argparse
import json
import sys
from pathlib import Path

from alignment.commands.arguments import Commands, add_json


def register(commands: Commands) -> None:
    sub = commands.add("selftest", _selftest, "check results, memory and speed on this machine, with no download")
    add_json(sub)
    sub.add_argument("--output", type=Path, metavar="FILE", help="keep the results in this JSON file, as they come")
    sub.add_argument("--only", default="", metavar="TEXT", help="take only the checks with this in their name, as 7b")


def _selftest(args: argparse.Namespace) -> int:
    from alignment.running.jobs import STOPPED
    from alignment.selftest.session import selftest

    stream = sys.stderr if args.json else sys.stdout
    output = args.output and args.output.expanduser()
    record = selftest(output, lambda text: print(text, file=stream, flush=True), args.only)
    if args.json:
        print(json.dumps(record))
    if any(check["status"] == "failed" for check in record["checks"]):
        return 1
    return STOPPED if record["not_run"] else 0

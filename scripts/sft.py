"""`python scripts/sft.py key=value ...` is `alignment sft key=value ...`."""

import sys

from alignment.cli import main

if __name__ == "__main__":
    sys.exit(main(["sft", *sys.argv[1:]]))

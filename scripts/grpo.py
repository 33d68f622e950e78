"""`python scripts/grpo.py key=value ...` is `alignment grpo key=value ...`."""

import sys

from alignment.cli import main

if __name__ == "__main__":
    sys.exit(main(["grpo", *sys.argv[1:]]))

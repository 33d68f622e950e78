"""`python scripts/reward.py key=value ...` is `alignment reward key=value ...`."""

import sys

from alignment.cli import main

if __name__ == "__main__":
    sys.exit(main(["reward", *sys.argv[1:]]))

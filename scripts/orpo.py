"""`python scripts/orpo.py key=value ...` is `alignment orpo key=value ...`."""

import sys

from alignment.cli import main

if __name__ == "__main__":
    sys.exit(main(["orpo", *sys.argv[1:]]))

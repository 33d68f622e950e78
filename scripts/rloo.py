"""`python scripts/rloo.py key=value ...` is `alignment rloo key=value ...`."""

import sys

from alignment.cli import main

if __name__ == "__main__":
    sys.exit(main(["rloo", *sys.argv[1:]]))

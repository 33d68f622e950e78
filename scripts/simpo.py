"""`python scripts/simpo.py key=value ...` is `alignment simpo key=value ...`."""

import sys

from alignment.cli import main

if __name__ == "__main__":
    sys.exit(main(["simpo", *sys.argv[1:]]))

"""`python scripts/kto.py key=value ...` is `alignment kto key=value ...`."""

import sys

from alignment.cli import main

if __name__ == "__main__":
    sys.exit(main(["kto", *sys.argv[1:]]))

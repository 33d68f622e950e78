"""`python scripts/dpo.py key=value ...` is `alignment dpo key=value ...`."""

import sys

from alignment.cli import main

if __name__ == "__main__":
    sys.exit(main(["dpo", *sys.argv[1:]]))

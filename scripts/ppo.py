"""`python scripts/ppo.py key=value ...` is `alignment ppo key=value ...`."""

import sys

from alignment.cli import main

if __name__ == "__main__":
    sys.exit(main(["ppo", *sys.argv[1:]]))

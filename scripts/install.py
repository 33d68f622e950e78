"""Creates the virtual environment and installs the pinned packages. `make install` runs this."""

import os
import re
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# Of torch 2.13's builds only the one for CUDA 12.6 has kernels for cards older than Turing, such as the V100.
OLD_CARD_BUILD = "cu126"
OLDEST_IN_DEFAULT_BUILD = 7.5


def capabilities() -> list[float]:
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return [float(number) for number in re.findall(r"\d+\.\d+", listing)]


def torch_arguments(cards: list[float]) -> list[str]:
    (pin,) = re.findall(r'"(torch==[\d.]+)"', (ROOT / "pyproject.toml").read_text())
    if cards and min(cards) < OLDEST_IN_DEFAULT_BUILD:
        return [f"{pin}+{OLD_CARD_BUILD}", "--extra-index-url", f"https://download.pytorch.org/whl/{OLD_CARD_BUILD}"]
    return [pin]


def main(folder: Path) -> int:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("error: Python 3.11 or later is needed. Name one: make install PYTHON=python3.12")
    if not (folder / "bin" / "pip").exists():
        venv.create(folder, with_pip=True, symlinks=True)
    extras = "dev,deepspeed" if sys.platform == "linux" else "dev"
    print(f"Installing into {folder}. This takes a few minutes, once.", flush=True)
    # torch goes first: DeepSpeed's build imports it, and the card decides which build it is.
    for arguments in (torch_arguments(capabilities()), ["--editable", f"{ROOT}[{extras}]"]):
        command = [str(folder / "bin" / "python"), "-m", "pip", "install", "--quiet", *arguments]
        if status := subprocess.run(command, env={**os.environ, "DS_BUILD_OPS": "0"}, check=False).returncode:
            return status
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))

"""Which of torch's builds a machine's GPUs and driver need, and whether the installed one can use them.

scripts/install.py uses this before anything is installed, so it imports the standard library only.
"""

import functools
import json
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from alignment.errors import UserError
from alignment.planning.host import Card

_IMPORT_TIMEOUT_SECONDS = 600  # From a cluster's shared disk, a first import can take minutes.
_DESCRIBE = """
import json, torch
try:
    torch.cuda.init()
    failure = ""
except Exception as error:
    failure = str(error).strip().partition("\\n")[0] or type(error).__name__
architectures = torch.cuda.get_arch_list()
print(json.dumps([torch.__version__, torch.version.cuda, architectures, failure]))
"""


@dataclass(frozen=True)
class Wheel:
    cuda: str
    driver: int  # The oldest that runs it.
    oldest: float  # The compute capabilities that it has kernels for.
    newest: float
    release: str | None = None  # The last release of torch that has this build, if the locked one does not.


# By the name that TORCH= takes, the preferred first. Sources: pytorch/pytorch, RELEASE.md, for the kernels; NVIDIA's
# "Minor Version Compatibility" for the drivers; bitsandbytes @95f9af30, which serves the GB10 (12.1) from CUDA 13.0.
WHEELS = {
    "cu130": Wheel("13.0", 580, 7.5, 12.1),
    "cu126": Wheel("12.6", 525, 5.0, 9.0),
    "cu128": Wheel("12.8", 525, 7.5, 12.0, release="2.11.0"),
}
DEFAULT_WHEEL = "cu130"  # What a plain `pip install torch` gives on Linux.


@dataclass(frozen=True)
class TorchBuild:
    version: str
    cuda: str | None
    architectures: tuple[str, ...]  # Such as sm_80 and compute_90.
    starts_cuda: bool
    failure: str = ""  # What torch said, when it does not.

    def __str__(self) -> str:
        if self.cuda:
            return f"{self.version}, built for CUDA {self.cuda}"
        return f"{self.version}, built for {'ROCm' if 'rocm' in self.version else 'CPU only'}"


def wheel_for(capabilities: Sequence[float], driver: str | None = None) -> str | None:
    """The preferred build that serves all these GPUs under this driver, if any does."""
    for name, wheel in WHEELS.items():
        # A GPU that is newer than this table has its best chance with the newest build.
        served = all(wheel.oldest <= each and (each <= wheel.newest or name == DEFAULT_WHEEL) for each in capabilities)
        if served and _major(driver) >= wheel.driver:
            return name
    return None


def _major(driver: str | None) -> float:
    """A driver whose version is unknown is taken to be new."""
    number = (driver or "").partition(".")[0]
    return int(number) if number.isdigit() else float("inf")


@functools.cache
def installed(python: str = sys.executable) -> TorchBuild | None:
    """Asks torch in a process of its own, so that this one neither imports it nor starts CUDA."""
    try:
        command = [python, "-P", "-c", _DESCRIBE]
        done = subprocess.run(command, capture_output=True, text=True, timeout=_IMPORT_TIMEOUT_SECONDS, check=True)
        version, cuda, architectures, failure = json.loads(done.stdout.splitlines()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError):
        return None
    return TorchBuild(version, cuda, tuple(architectures), not failure, failure)


def has_kernels(architectures: tuple[str, ...], capability: float) -> bool:
    """A binary serves later minor versions of its own generation; PTX (`compute_`) serves every later GPU."""
    card = round(capability * 10)
    for name in architectures:
        kind, _, number = name.partition("_")
        built = int(number.rstrip("af"))
        if number.endswith("a"):  # Built for exactly one GPU.
            if built == card:
                return True
        elif built <= card and (kind == "compute" or built // 10 == card // 10):
            return True
    return False


def fault(build: TorchBuild | None, cards: Sequence[Card]) -> str | None:
    """Why this torch cannot train on these GPUs."""
    if build is None:
        return "cannot be imported"
    if not cards:
        return None
    if not build.cuda:
        return f"{build}, cannot use the GPUs"
    if not build.starts_cuda:
        said = f" ({build.failure.split('. ')[0].rstrip('.')})" if build.failure else ""
        return f"{build}, cannot start CUDA with driver {cards[0].driver}{said}"
    for card in cards:
        if not has_kernels(build.architectures, card.compute_capability):
            return f"{build}, has no kernels for {card.name} (only {' '.join(build.architectures)})"
    return None


def cure(build: TorchBuild | None, cards: Sequence[Card]) -> str:
    """For a build that has a fault."""
    if not cards:
        return "delete the environment and run `make install`"
    name = wheel_for([card.compute_capability for card in cards], cards[0].driver)
    if name is None:
        return without_wheel(cards)
    install = f"run `make install TORCH={name}` for the CUDA {WHEELS[name].cuda} build"
    if not build or not build.cuda or build.starts_cuda:
        return install
    needed = next((wheel.driver for wheel in WHEELS.values() if _major(wheel.cuda) == _major(build.cuda)), None)
    if needed and _major(cards[0].driver) >= needed:
        return "the driver is new enough, so check that the GPU is passed in whole, and reboot after a driver update"
    return f"{install}, or update the driver{f' to {needed} or later' if needed else ''}"


def without_wheel(cards: Sequence[Card]) -> str:
    """The cure for GPUs that no build serves as they are."""
    if name := wheel_for([card.compute_capability for card in cards]):
        return f"update the driver to {WHEELS[name].driver} or later, then run `make install TORCH={name}`"
    return "no one build of torch has kernels for all these GPUs; choose among them with CUDA_VISIBLE_DEVICES"


def refusal(cards: Sequence[Card]) -> str | None:
    found = fault(installed(), cards) if cards else None
    return found and f"torch {found}. Cure: {cure(installed(), cards)}."


def require_usable(cards: Sequence[Card]) -> None:
    if message := refusal(cards):
        raise UserError(f"{message} hw=cpu trains without the GPU.")

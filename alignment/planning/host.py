"""What this machine has: cards, RAM, cores and optional packages. Nothing here starts CUDA."""

import csv
import functools
import importlib.util
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import psutil

from alignment.errors import UserError

GIB = 2**30
_FIELDS = "index,uuid,name,memory.total,compute_cap,driver_version"
_DRIVER_TIMEOUT_SECONDS = 20


@dataclass(frozen=True)
class Card:
    index: int
    uuid: str
    name: str
    memory_gib: float
    compute_capability: float
    driver: str


def installed_cards() -> list[Card]:
    """Every card that the driver reports. None when there is no driver, or it does not answer."""
    program = shutil.which("nvidia-smi")
    return [_card(row) for row in csv.reader(_query(program).splitlines()) if len(row) == 6] if program else []


@functools.cache
def _query(program: str) -> str:
    command = [program, f"--query-gpu={_FIELDS}", "--format=csv,noheader,nounits"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_DRIVER_TIMEOUT_SECONDS, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout if done.returncode == 0 else ""


def _card(row: list[str]) -> Card:
    index, uuid, name, memory_mib, capability, driver = (cell.strip() for cell in row)
    # A card that shares the host's memory, such as the GB10, has no total of its own.
    memory_gib = float(memory_mib) / 1024 if memory_mib.isdigit() else ram_gib()
    try:
        return Card(int(index), uuid, name, memory_gib, float(capability), driver)
    except ValueError:
        raise UserError(
            f"nvidia-smi gives no compute capability for {name}. Update the driver, or use hw=cpu."
        ) from None


def visible_cards() -> list[Card]:
    """The cards that CUDA_VISIBLE_DEVICES leaves, in its order. As in CUDA, the list ends at the first bad entry."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is not None and not listed.strip():
        return []
    cards = installed_cards()
    if listed is None:
        return cards
    visible: list[Card] = []
    for entry in (part.strip() for part in listed.split(",")):
        if entry.startswith("MIG-") and cards:
            # nvidia-smi describes the whole card only; hw.memory_gib gives the size of the slice.
            return cards[:1]
        named = [c for c in cards if entry == str(c.index) or (entry.startswith("GPU-") and c.uuid.startswith(entry))]
        if len(named) != 1 or named[0] in visible:
            break
        visible.append(named[0])
    return visible


def ram_gib() -> float:
    """The machine's RAM, or the limit of the container or batch job when that is lower."""
    return min([psutil.virtual_memory().total, *cgroup_limits()]) / GIB


def cgroup_limits(membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> list[int]:
    """Memory limits in bytes of this process's control group and its ancestors, version 1 or 2."""
    limits = []
    for line in _read(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        base, name = (root / "memory", "memory.limit_in_bytes") if controllers else (root, "memory.max")
        inner = Path(group.lstrip("/"))
        values = [_read(base / folder / name).strip() for folder in (inner, *inner.parents)]
        limits += [int(value) for value in values if value.isdigit()]
    return limits


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None

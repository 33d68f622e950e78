"""The devices that a plan is made for: a named GPU, the GPUs found here, or the CPU."""

import functools
import os
import re
import shutil
import sys
from dataclasses import dataclass

import yaml

from alignment.errors import UserError
from alignment.paths import shipped
from alignment.planning import host, torch_builds
from alignment.recipe.hardware_schema import Hardware

# The lowest compute capability for each feature. Sources: flash-attention @0251105a, README.md;
# bitsandbytes @95f9af30, docs/source/installation.mdx.
BF16_CAPABILITY = 8.0
FLASH_CAPABILITY = 8.0
INT8_CAPABILITY = 7.5
FOUR_BIT_CAPABILITY = 6.0

# Memory that no tensor can use. These are allowances, not measurements.
CUDA_CONTEXT_GIB = 0.5
NCCL_GIB = 0.5
PROCESS_GIB = 1.0  # Python with torch, transformers and TRL imported, and the prepared rows.
SYSTEM_GIB = 3.0  # The operating system, where the GPU's memory is the host's.

# Weights that are gathered on a second stream and freed layer after layer fragment CUDA's allocator more.
# docs/memory.md has the published figures behind this.
GATHERING_MARGIN_FACTOR = 1.5

CORE_TFLOPS = 0.1  # An fp32 matrix product on one recent core.
# The driver keeps some memory for itself and for error correction, so totals for one GPU differ by this much.
_SAME_MEMORY = 0.12


@dataclass(frozen=True)
class Machine:
    card: str
    device: str
    devices: int
    nodes: int
    memory_gib: float  # One GPU's; on CPU the RAM of one node.
    compute_capability: float | None
    tflops: float | None  # One GPU's; on CPU one node's.
    host_ram_gib: float | None
    margin: float

    @property
    def is_cpu(self) -> bool:
        return self.device == "cpu"

    @property
    def shares_host_memory(self) -> bool:
        """Whether the GPU has no memory of its own, so that offload frees nothing."""
        return self.compute_capability in host.INTEGRATED

    @property
    def world_size(self) -> int:
        return self.devices * self.nodes

    def ranks(self, sharding: str) -> int:
        """The processes that share a step's rows. A device map gives all the GPUs to one."""
        return 1 if sharding == "device_map" else self.world_size

    @property
    def capacity_gib(self) -> float:
        return self.memory_gib / self.devices if self.is_cpu else self.memory_gib

    @property
    def runtime_gib(self) -> float:
        if self.is_cpu:
            return PROCESS_GIB
        on_the_host = PROCESS_GIB + SYSTEM_GIB if self.shares_host_memory else 0
        return CUDA_CONTEXT_GIB + (NCCL_GIB if self.world_size > 1 else 0) + on_the_host

    def margin_under(self, sharding: str) -> float:
        gathers = sharding in ("zero3", "fsdp") and not self.is_cpu
        return self.margin * (GATHERING_MARGIN_FACTOR if gathers else 1)

    def budget_gib(self, sharding: str) -> float:
        """What the tensors of one rank may take."""
        return max(0.0, self.capacity_gib * (1 - self.margin_under(sharding)) - self.runtime_gib)

    def reaches(self, capability: float) -> bool:
        return self.compute_capability is not None and self.compute_capability >= capability


def resolve(hw: Hardware) -> Machine:
    """Fill in what `hw` leaves open. A named or described GPU is taken on trust, so that it can be planned anywhere."""
    cards = host.visible_cards() if hw.is_detected else []
    if cards:
        return _detected(hw, cards)
    if not hw.is_cpu and hw.memory_gib and hw.compute_capability:
        name = f"{hw.memory_gib:g} GiB GPU" if hw.is_detected else hw.name
        facts = (hw.memory_gib, hw.compute_capability, hw.tflops, hw.host_ram_gib)
        return Machine(name, "cuda", hw.devices or 1, hw.nodes, *facts, hw.margin)
    if _wants_gpu(hw):
        raise UserError(
            "hw.device=cuda, but no GPU is visible. `alignment doctor` says why; hw=cpu needs none. To plan for a GPU "
            "that is elsewhere, name it with hw=NAME, or give both hw.memory_gib and hw.compute_capability."
        )
    if hw.is_detected and (reason := why_no_gpu()):
        _say_once(f"{reason}, so this uses the CPU. `alignment doctor` has more; hw=cpu hides this note.")
    ram = hw.memory_gib or hw.host_ram_gib or host.ram_gib()
    tflops = hw.tflops or host.cores() * CORE_TFLOPS
    return Machine("cpu", "cpu", hw.devices or 1, hw.nodes, ram, None, tflops, ram, hw.margin)


def _wants_gpu(hw: Hardware) -> bool:
    return not hw.is_cpu and (hw.device == "cuda" or bool(hw.memory_gib and hw.compute_capability))


def _detected(hw: Hardware, cards: list[host.Card]) -> Machine:
    # Every rank does the same work, so among unlike GPUs the least of each fact decides.
    used = cards[: hw.devices]
    smallest = min(used, key=lambda card: card.memory_gib)
    known = listed_as(smallest) or Hardware(name=smallest.name, memory_gib=smallest.memory_gib)
    memory = hw.memory_gib or min(smallest.memory_gib, known.memory_gib or smallest.memory_gib)
    if not memory:
        raise UserError(
            f"nvidia-smi does not tell how much memory you have on {smallest.name}, as happens under MIG and in some "
            "containers. Give it in GiB, as in hw.memory_gib=9.5."
        )
    capability = hw.compute_capability or min(card.compute_capability for card in used)
    devices, ram = hw.devices or len(cards), hw.host_ram_gib or host.ram_gib()
    return Machine(known.name, "cuda", devices, hw.nodes, memory, capability, hw.tflops or known.tflops, ram, hw.margin)


def why_no_gpu() -> str | None:
    """When no GPU is visible: what there is that the user may have expected to train on."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None  # They asked for the CPU.
    if hidden := host.installed_cards():
        return f"CUDA_VISIBLE_DEVICES names none of this machine's {len(hidden)} GPUs"
    if shutil.which("nvidia-smi"):
        return "nvidia-smi is installed but reports no GPU"
    if maker := host.unsupported_gpu():
        return f"This machine's {maker} GPU is unsupported (only NVIDIA's are used)"
    return None


@functools.cache
def _say_once(note: str) -> None:
    print(f"note: {note}", file=sys.stderr)


def shipped_cards() -> list[Hardware]:
    """The GPUs in recipes/hw, smallest first."""
    files = (shipped("recipes") / "hw").glob("*.yaml")
    described = [Hardware(name=path.stem, **yaml.safe_load(path.read_text())) for path in files]
    return sorted((hw for hw in described if hw.card), key=lambda hw: (hw.memory_gib, hw.name))


def listed_as(card: host.Card) -> Hardware | None:
    """The shipped file that describes this GPU."""
    for hw in shipped_cards() if card.memory_gib and not card.mig_uuid else []:
        if _matches(hw, card) and card.memory_gib <= (hw.memory_gib or 0) * (1 + _SAME_MEMORY):
            return hw
    return None


def _matches(hw: Hardware, card: host.Card) -> bool:
    # Whole words, or an L4 would pass for an L40S and an A40 for an A4000. The S admits the V100S.
    named = hw.card is None or re.search(rf"\b{re.escape(hw.card)}S?\b", card.name, re.IGNORECASE) is not None
    large_enough = not card.memory_gib or card.memory_gib >= (hw.memory_gib or 0) * (1 - _SAME_MEMORY)
    return named and large_enough and card.compute_capability >= (hw.compute_capability or 0)


def has_card(hw: Hardware) -> bool:
    """Whether this machine has what `hw` names, in the number asked for."""
    if hw.is_cpu:
        return True
    cards = host.visible_cards()
    if hw.is_detected:
        # Without a GPU `auto` is the CPU, but a count above 1 was meant for GPUs.
        return len(cards) >= (hw.devices or 1) or (not _wants_gpu(hw) and (hw.devices or 1) == 1)
    used = cards[: hw.devices or 1]
    return len(used) == (hw.devices or 1) and all(_matches(hw, card) for card in used)


def require_present(hw: Hardware) -> None:
    """Refuse to train for hardware that is not here, or that torch cannot use, before anything is downloaded."""
    cards = [] if hw.is_cpu else host.visible_cards()
    if has_card(hw):
        torch_builds.require_usable(cards[: hw.devices or (None if hw.is_detected else 1)])
        return
    # Some GPUs are sold in two sizes under one name.
    names = [f"{card.name} of {card.memory_gib:.0f} GiB" if card.memory_gib else card.name for card in cards]
    found = ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names)) or "no GPU"
    if any(card.mig_uuid for card in cards):
        found += " (a run can use only one MIG instance)"
    elif hidden := len(host.installed_cards()) - len(cards):
        found += f" ({hidden} hidden by CUDA_VISIBLE_DEVICES)"
    elif maker := host.unsupported_gpu():
        found += f" (and an {maker} GPU, which is unsupported)"
    wanted = f"{hw.devices or 1} x " + ("GPU" if hw.is_detected else f"{hw.name} of {hw.memory_gib:.0f} GiB")
    instead = "hw=auto without hw.devices" if cards else "hw=cpu"
    raise UserError(
        f"This machine has no such GPU: the recipe asks for {wanted}, and there is {found}. "
        f"Use {instead} to train on what is here, smoke=true to rehearse on a tiny model, "
        "or `alignment plan` to see what would run there."
    )

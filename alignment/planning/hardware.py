"""The devices that a plan is made for: a named card, the cards found here, or the processor."""

import re
from dataclasses import dataclass

import yaml

from alignment.errors import UserError
from alignment.paths import shipped
from alignment.planning import host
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

# Weights that are gathered on a second stream and freed layer after layer fragment CUDA's allocator more.
# docs/memory.md has the published figures behind this.
GATHERING_MARGIN_FACTOR = 1.5

CORE_TFLOPS = 0.1  # An fp32 matrix product on one recent core.
# The driver keeps some memory for itself and for error correction, so totals for one card differ by this much.
_SAME_MEMORY = 0.12


@dataclass(frozen=True)
class Machine:
    card: str
    device: str
    devices: int
    nodes: int
    memory_gib: float  # One card's; on CPU the RAM of one node.
    compute_capability: float | None
    tflops: float | None  # One card's; on CPU one node's.
    host_ram_gib: float | None
    margin: float

    @property
    def is_cpu(self) -> bool:
        return self.device == "cpu"

    @property
    def world_size(self) -> int:
        return self.devices * self.nodes

    def ranks(self, sharding: str) -> int:
        """The processes that share a step's rows. A device map gives all the cards to one."""
        return 1 if sharding == "device_map" else self.world_size

    @property
    def capacity_gib(self) -> float:
        return self.memory_gib / self.devices if self.is_cpu else self.memory_gib

    @property
    def runtime_gib(self) -> float:
        if self.is_cpu:
            return PROCESS_GIB
        return CUDA_CONTEXT_GIB + (NCCL_GIB if self.world_size > 1 else 0)

    def margin_under(self, sharding: str) -> float:
        gathers = sharding in ("zero3", "fsdp") and not self.is_cpu
        return self.margin * (GATHERING_MARGIN_FACTOR if gathers else 1)

    def budget_gib(self, sharding: str) -> float:
        """What the tensors of one rank may take."""
        return max(0.0, self.capacity_gib * (1 - self.margin_under(sharding)) - self.runtime_gib)

    def reaches(self, capability: float) -> bool:
        return self.compute_capability is not None and self.compute_capability >= capability


def resolve(hw: Hardware) -> Machine:
    """Fill in what `hw` leaves open. A named card is taken on trust, so that a plan can be made anywhere."""
    if not hw.is_cpu and not hw.is_detected:
        assert hw.memory_gib is not None, "check_hardware requires it"
        facts = (hw.memory_gib, hw.compute_capability, hw.tflops, hw.host_ram_gib)
        return Machine(hw.name, "cuda", hw.devices or 1, hw.nodes, *facts, hw.margin)
    cards = [] if hw.is_cpu else host.visible_cards()
    ram = hw.host_ram_gib or host.ram_gib()
    if not cards:
        if hw.device == "cuda":
            raise UserError("hw.device=cuda, but no card is visible. `alignment doctor` says why; hw=cpu needs none.")
        ram = hw.memory_gib or ram
        tflops = hw.tflops or host.cores() * CORE_TFLOPS
        return Machine("cpu", "cpu", hw.devices or 1, hw.nodes, ram, None, tflops, ram, hw.margin)
    # Every rank does the same work, so among unlike cards the least of each fact decides.
    used = cards[: hw.devices]
    smallest = min(used, key=lambda card: card.memory_gib)
    known = listed_as(smallest) or Hardware(name=smallest.name, memory_gib=smallest.memory_gib)
    memory = hw.memory_gib or min(smallest.memory_gib, known.memory_gib or smallest.memory_gib)
    capability = hw.compute_capability or min(card.compute_capability for card in used)
    devices = hw.devices or len(cards)
    return Machine(known.name, "cuda", devices, hw.nodes, memory, capability, hw.tflops or known.tflops, ram, hw.margin)


def shipped_cards() -> list[Hardware]:
    """The cards in recipes/hw, smallest first."""
    files = (shipped("recipes") / "hw").glob("*.yaml")
    described = [Hardware(name=path.stem, **yaml.safe_load(path.read_text())) for path in files]
    return sorted((hw for hw in described if hw.card), key=lambda hw: (hw.memory_gib, hw.name))


def listed_as(card: host.Card) -> Hardware | None:
    """The shipped file that describes this card."""
    for hw in shipped_cards():
        if _matches(hw, card) and card.memory_gib <= (hw.memory_gib or 0) * (1 + _SAME_MEMORY):
            return hw
    return None


def _matches(hw: Hardware, card: host.Card) -> bool:
    # Whole words, or an L4 would pass for an L40S and an A40 for an A4000. The S admits the V100S.
    named = hw.card is None or re.search(rf"\b{re.escape(hw.card)}S?\b", card.name, re.IGNORECASE) is not None
    large_enough = card.memory_gib >= (hw.memory_gib or 0) * (1 - _SAME_MEMORY)
    return named and large_enough and card.compute_capability >= (hw.compute_capability or 0)


def has_card(hw: Hardware) -> bool:
    """Whether this machine has what `hw` names, in the number asked for."""
    if hw.is_cpu:
        return True
    cards = host.visible_cards()
    if hw.is_detected:
        # Without a card `auto` is the processor, but a count above 1 was meant for cards.
        return len(cards) >= (hw.devices or 1) or (hw.device is None and (hw.devices or 1) == 1)
    used = cards[: hw.devices or 1]
    return len(used) == (hw.devices or 1) and all(_matches(hw, card) for card in used)


def require_present(hw: Hardware) -> None:
    """Refuse to train for hardware that is not here, before anything is downloaded."""
    if has_card(hw):
        return
    cards = host.visible_cards()
    names = [card.name for card in cards]
    found = ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names)) or "no GPU"
    hidden = len(host.installed_cards()) - len(cards)
    if hidden:
        found += f" ({hidden} hidden by CUDA_VISIBLE_DEVICES)"
    wanted = f"{hw.devices or 1} x {'GPU' if hw.is_detected else hw.name}"
    instead = "hw=auto without hw.devices" if cards else "hw=cpu"
    raise UserError(
        f"This machine has no such card: the recipe asks for {wanted}, and there is {found}. "
        f"Use {instead} to train on what is here, smoke=true to rehearse on a tiny model, "
        "or `alignment plan` to see what would run there."
    )

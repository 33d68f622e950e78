"""The `hw.*` keys: facts about a card, how many there are, and the parts of the plan that are pinned."""

from dataclasses import dataclass


@dataclass
class Hardware:
    name: str = "auto"  # The chosen file in recipes/hw.
    devices: int | None = None  # Cards per node, or ranks on CPU. Default: every visible card for `auto`, else 1.
    nodes: int = 1  # Machines.
    node_rank: int | None = None  # This machine's number, when several are started by hand.
    address: str | None = None  # Host name of node 0, when several are started by hand.
    port: int | None = None  # Port on node 0. Default on one node: a free one.

    micro_batch: int | None = None  # Rows per pass on each device.
    sharding: str | None = None  # none, ddp, zero2, zero3 or fsdp.
    offload: bool | None = None  # Keep optimizer state, and under zero3 the weights, in host RAM.
    precision: str | None = None  # fp32, bf16 or fp16.
    checkpointing: bool | None = None  # Recompute activations in the backward pass.
    attention: str | None = None  # sdpa or flash_attention_2.
    share_prefixes: bool = True  # Skip padding and compute common prefixes once.


def check_hardware(hw: Hardware) -> None:
    """Refuse values that have the right type and still make no sense."""

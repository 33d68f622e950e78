"""The `hw.*` keys: facts about a GPU, how many there are, and the parts of the plan that are pinned."""

from dataclasses import dataclass

from alignment.errors import UserError, suggest

SHARDINGS = ("none", "ddp", "zero2", "zero3", "fsdp", "device_map")
PRECISIONS = ("fp32", "bf16", "fp16")
ATTENTIONS = ("sdpa", "flash_attention_2")


@dataclass
class Hardware:
    name: str = "auto"  # The chosen file in recipes/hw.
    devices: int | None = None  # GPUs per node, or ranks on CPU. Default: every visible GPU for `auto`, else 1.
    nodes: int = 1  # Machines.
    node_rank: int | None = None  # This machine's number, when several are started by hand.
    address: str | None = None  # Host name of node 0, when several are started by hand.
    port: int | None = None  # Port on node 0. Default on one node: a free one.

    device: str | None = None  # cpu or cuda. Default: cuda for a named GPU, and what is found for `auto`.
    card: str | None = None  # Words in the name that nvidia-smi gives the GPU, such as `RTX 4090`.
    memory_gib: float | None = None  # One GPU's total memory, or on CPU the RAM. Lower it for a GPU that is shared.
    compute_capability: float | None = None  # Decides bf16 and flash-attn (8.0), 8-bit (7.5) and 4-bit weights (6.0).
    tflops: float | None = None  # Dense half-precision peak. Only the time estimate uses it.
    host_ram_gib: float | None = None  # RAM of one node. Default: this machine's for `auto`, else not checked.
    margin: float = 0.1  # Share of the memory that a plan leaves free; half as much again under zero3 and fsdp.

    micro_batch: int | None = None  # Pins the rows of a micro-batch. Default: each is filled to a token budget.
    sharding: str | None = None  # none, ddp, zero2, zero3 or fsdp; for method=mezo also device_map.
    offload: bool | None = None  # Keep in host RAM: ZeRO's optimizer state, zero3's weights, fsdp's 4-bit weights.
    precision: str | None = None  # fp32, bf16 or fp16.
    checkpointing: bool | None = None  # Gradient checkpointing: recompute activations in the backward pass.
    attention: str | None = None  # sdpa (torch's own kernels) or flash_attention_2.
    share_prefixes: bool = True  # Skip padding and compute common prefixes once.

    @property
    def is_cpu(self) -> bool:
        return self.device == "cpu" or self.name == "cpu"

    @property
    def is_detected(self) -> bool:
        """Whether the facts come from this machine rather than from a GPU's file."""
        return self.name == "auto" and not self.is_cpu


def check_hardware(hw: Hardware) -> None:
    """Refuse values that have the right type and still make no sense."""
    choices = {"device": ("cpu", "cuda"), "sharding": SHARDINGS, "precision": PRECISIONS, "attention": ATTENTIONS}
    for key, known in choices.items():
        value = getattr(hw, key)
        if value is not None and value not in known:
            raise UserError(f"hw.{key}={value} is not known. {suggest(value, known)}")
    for key in ("devices", "nodes", "micro_batch", "memory_gib", "compute_capability", "tflops", "host_ram_gib"):
        value = getattr(hw, key)
        if value is not None and not 0 < value < float("inf"):
            raise UserError(f"hw.{key} must be a number above 0, not {value}.")
    if not 0 <= hw.margin < 1:
        raise UserError(f"hw.margin is a share of the memory, from 0 up to 1, not {hw.margin}. The default is 0.1.")
    if hw.node_rank is not None and not 0 <= hw.node_rank < hw.nodes:
        raise UserError(
            f"hw.node_rank={hw.node_rank} is not one of hw.nodes={hw.nodes} machines, which count from 0. "
            "Set hw.nodes to the number of machines."
        )
    if hw.port is not None and not 0 < hw.port < 65536:
        raise UserError(f"hw.port must be from 1 to 65535, not {hw.port}.")
    if not hw.is_cpu and not hw.is_detected and (hw.memory_gib is None or hw.compute_capability is None):
        raise UserError(
            f"hw={hw.name} does not describe a GPU: its file needs memory_gib and compute_capability. "
            "`nvidia-smi --query-gpu=memory.total,compute_cap --format=csv` prints both, the memory in MiB."
        )

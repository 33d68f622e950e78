"""The plan: how one recipe is carried out on one set of devices. It is stored in the run directory as plan.json."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

from alignment.runs import Run


@dataclass
class Plan:
    fits: bool
    method: str
    global_batch: int
    micro_batch: int  # Rows of full length per micro-batch on each device. A pair is one row.
    accumulation: int  # Micro-batches per optimizer step, at most.
    devices: int  # Per node.
    nodes: int
    sharding: str
    offload: bool
    checkpointing: bool
    precision: str
    attention: str
    share_prefixes: bool
    device: str  # cpu or cuda.
    peak_gib: float  # Predicted peak of allocated tensors on one device.
    host_ram_gib: float  # Per node.
    checkpoint_gib: float  # One checkpoint on disk.
    deviations: list[str]
    experiment_id: str

    card: str = ""
    capacity_gib: float = 0.0  # One device's total memory; on CPU, one rank's share of the RAM.
    margin: float = 0.0  # The share of it that is left free.
    budget_gib: float = 0.0  # What is left of it after the runtime and the margin. A plan fits when its peak is within.
    memory_gib: dict[str, float] = field(default_factory=dict)  # The terms of `peak_gib`.
    peak_moment: str = ""  # Where in the step the peak falls.
    trainable_parameters: int = 0
    disk_gib: float = 0.0  # The kept checkpoints, one being written, the final model and the extra ones.
    steps: int | None = None  # Approximate until the data is read, and None where its size is not known.
    step_seconds: float | None = None  # A rough estimate.
    total_seconds: float | None = None
    reasons: dict[str, str] = field(default_factory=dict)  # Why each other method and strategy lost.
    notes: list[str] = field(default_factory=list)  # Worth knowing, and no change to the experiment.
    refusal: str = ""  # Why nothing fits, and the nearest things that do.
    measured_peak_gib: float | None = None  # Filled in when training ends.
    micro_batch_tokens: int | None = None  # A micro-batch is filled to this. None where `micro_batch` pins rows.
    reference_tokens: int | None = None  # The same for the reference. None where it takes the training micro-batches.
    gpu_hours: float | None = None
    lengths: str = "full"  # Steps and time rest on `full` length, on lengths `estimated` from text, or `counted`.
    parameters: int = 0  # Of the starting checkpoint, towers included and a tied matrix once.
    extra_models: int = 0  # The most that train.keep_models and train.select=best hold on disk.
    evaluation: dict[str, Any] | None = None  # Where the closing evaluation holds the model, if there is one.
    aims: list[str] = field(default_factory=list)  # A published run's scores, and how to measure ours.
    gathered_layers: int | None = None  # Split layers that stay whole while sampling. The rest are gathered per token.
    images: dict[str, Any] | None = None  # The images that were counted on, what trains, and the cache's disk.

    @property
    def splits_weights(self) -> bool:
        return self.sharding in ("zero3", "fsdp")

    @property
    def world_size(self) -> int:
        """The number of ranks. A device map gives all the GPUs to one."""
        return 1 if self.sharding == "device_map" else self.devices * self.nodes

    @property
    def most_host_ram_gib(self) -> float:
        """With the closing evaluation, which may offload weights that training had spread over several nodes."""
        if self.evaluation is None or self.evaluation["placement"] == "none":
            return self.host_ram_gib
        return max(self.host_ram_gib, self.evaluation["host_ram_gib"])

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Plan":
        """Keys that are not part of a plan are ignored."""
        names = {each.name for each in dataclasses.fields(cls)}
        return cls(**{key: value for key, value in values.items() if key in names})

    @classmethod
    def of(cls, run: Run) -> "Plan":
        return cls.from_dict(json.loads(run.plan_file.read_text()))

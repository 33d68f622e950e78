"""What is checked, in what order, and at what sizes. The sizes are all that differs between a GPU and a CPU."""

from dataclasses import dataclass, field
from typing import Any


class Skipped(Exception):
    """The check cannot run on this machine. The message says why."""


@dataclass(frozen=True)
class Sizes:
    hardware: tuple[str, ...]  # Recipe keys.
    max_length: int  # Generated rows keep their proportion to it.
    most_rows: int  # In a timed step.
    timed_seconds: float  # A timed step is repeated until its repeats have taken this long.
    memory_slack_gib: float  # What libraries allocate whatever the model, such as cuBLAS's workspaces.
    stock_multiple: int | None  # What tuned TRL pads to.
    dimensions: dict[str, Any] = field(default_factory=dict)  # In place of the shipped models' own.


ON_GPU = Sizes(
    hardware=("hw=auto", "hw.devices=1"),
    max_length=1024,
    most_rows=128,
    timed_seconds=2.0,
    memory_slack_gib=0.125,
    stock_multiple=8,
)
ON_CPU = Sizes(
    hardware=("hw=cpu",),
    max_length=128,
    most_rows=16,
    timed_seconds=0.0,
    memory_slack_gib=0.002,
    stock_multiple=None,
    dimensions={
        "hidden_size": 128, "layers": 2, "heads": 4, "kv_heads": 2, "head_dim": 32, "intermediate_size": 384,
        "vocab_size": 2048,
    },
)  # fmt: skip


@dataclass(frozen=True)
class Check:
    kind: str  # The module that runs it.
    stage: str
    methods: tuple[str, ...]  # The first that fits is used.
    model: str  # A file in recipes/model.
    label: str = ""  # What sets it apart in its name. Default: the method.
    layers: int | None = None  # Default: all of the model's, or as many as fit.
    lengths: str = "ultrafeedback"
    keys: tuple[str, ...] = ()
    target: float | None = None  # Speed, as a multiple of tuned TRL's.
    # With these, `model` is a file in recipes/configs. Its tiny form is trained, with these sizes put back.
    form: dict[str, Any] | None = None

    @property
    def name(self) -> str:
        return "/".join(filter(None, (self.kind, self.stage, self.label or "".join(self.methods[:1]))))


@dataclass
class Outcome:
    figures: dict[str, Any]
    faults: list[str] = field(default_factory=list)  # Any of these fails the check.
    misses: list[str] = field(default_factory=list)  # Missed targets and other notes, which fail nothing.


MACHINE = Check("machine", "", (), "")
_SMALL, _LARGE, _NARROW = "qwen2_5_0_5b", "zephyr", "smollm2_135m"
_ADAPTERS = ("lora", "qlora")
_RECOMPUTING = ("hw.checkpointing=true",)
_ALL_EXPERTS = {"num_experts_per_tok": 4}  # As many as a tiny form has.
_MAMBA = {"mamba_head_dim": 64, "ssm_state_size": 128, "chunk_size": 128}


def _compared(kind: str, stage: str, method: str, model: str = _NARROW, **more: Any) -> Check:
    """A kernel is chosen by a layer's width, so two layers show what all of them would."""
    return Check(kind, stage, (method,), model, layers=2, **more)


def _of_kind(label: str, stage: str, method: str, config: str, *keys: str, **form: Any) -> Check:
    """One layer of each of a model's kinds, with heads of the real width. No rounding can change a token's experts."""
    return Check("agreement", stage, (method,), config, label, keys=keys, form={"hidden_size": 128, **form})


def all_checks(devices: int) -> list[Check]:
    """The most valuable first: the main job's results, memory and speed, then the rest, then several GPUs."""
    strategies = [("ddp", "full"), ("fsdp", "full"), ("fsdp", "qlora"), ("zero3", "full"), ("zero2", "full")]
    jobs = [("dpo", name, method, ()) for name, method in strategies]
    # One layer is gathered once and the other for every token. In half precision, other rows would change a sample.
    split = ("online.gathered_layers=1", "hw.precision=fp32")
    online = [("grpo", "fsdp", "qlora", split), ("grpo", "zero3", "full", split)]
    spread = [
        _compared(
            "strategy",
            stage,
            method,
            label=f"{name}-{method}",
            keys=(f"hw.sharding={name}", f"hw.devices={devices}", *keys),
        )
        for stage, name, method, keys in (*jobs, *online)
    ]
    return [
        MACHINE,
        _compared("agreement", "dpo", "lora", _LARGE),
        _compared("agreement", "sft", "full", keys=("train.packing=true",)),
        _compared("agreement", "dpo", "qlora", _SMALL, keys=_RECOMPUTING),
        Check("memory", "dpo", _ADAPTERS, _SMALL, "small"),
        Check("speed", "dpo", _ADAPTERS, _SMALL, "small", lengths="hh", target=1.5),
        Check("memory", "dpo", _ADAPTERS, _LARGE, "7b"),
        Check("speed", "dpo", _ADAPTERS, _LARGE, "7b", target=1.3),
        _compared("agreement", "reward", "lora", _SMALL),
        _compared("agreement", "kto", "full", keys=_RECOMPUTING),
        _compared("agreement", "orpo", "lora"),
        _compared("agreement", "simpo", "full"),
        _compared("agreement", "grpo", "lora"),
        _compared("agreement", "rloo", "full"),
        _compared("agreement", "ppo", "lora", keys=("online.epochs=1",)),
        _compared("agreement", "sft", "int8"),
        _compared("agreement", "dpo", "freeze", keys=("freeze.layers=1",)),
        _compared("agreement", "sft", "galore", keys=("galore.rank=32",)),
        _compared("agreement", "sft", "mezo"),
        Check("experts", "", (), ""),
        _of_kind("sinks", "dpo", "lora", "gpt_oss_20b", head_dim=64, **_ALL_EXPERTS),
        _of_kind("experts", "dpo", "qlora", "qwen3_30b_a3b", *_RECOMPUTING, head_dim=128, **_ALL_EXPERTS),
        _of_kind("delta-rule", "dpo", "full", "qwen3_5_9b", linear_key_head_dim=128, linear_value_head_dim=128),
        _of_kind("mamba", "dpo", "lora", "nemotron3_nano", **_MAMBA, **_ALL_EXPERTS),
        Check("memory", "sft", ("full", *_ADAPTERS), _SMALL, "small"),
        Check("memory", "sft", ("qlora",), _LARGE, "7b", keys=_RECOMPUTING),
        *(spread if devices > 1 else []),
    ]

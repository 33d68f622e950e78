"""Full fine-tuning and LoRA, which take Trainer's own step."""

from alignment.planning.hardware import FOUR_BIT_CAPABILITY, INT8_CAPABILITY
from alignment.specs import Method, Trains

FULL = Method(name="full", title="full fine-tuning", trains=Trains.ALL, automatic=True, leaner=("lora", "qlora"))
LORA = Method(name="lora", title="LoRA", trains=Trains.ADAPTER, automatic=True, leaner=("qlora",))
QLORA = Method(
    name="qlora",
    title="QLoRA (LoRA on 4-bit weights)",
    trains=Trains.ADAPTER,
    bits=4,
    sections=("quant",),
    needs=(FOUR_BIT_CAPABILITY, "method=lora"),
    slowdown=1.3,
    automatic=True,
)
INT8 = Method(
    name="int8",
    trains=Trains.ADAPTER,
    bits=8,
    refused_strategies=dict.fromkeys(
        ("zero3", "fsdp"), "8-bit weights cannot be sharded, as those of method=qlora can"
    ),
    needs=(INT8_CAPABILITY, "method=qlora, whose 4-bit weights are smaller too"),
    slowdown=2.0,
    leaner=("qlora",),
)

"""Full fine-tuning and LoRA, which take Trainer's own step."""

from alignment.specs import Method, Trains

FULL = Method(name="full", title="full fine-tuning", trains=Trains.ALL, automatic=True, leaner=("lora", "qlora"))
LORA = Method(name="lora", title="LoRA", trains=Trains.ADAPTER, automatic=True, leaner=("qlora",))
QLORA = Method(name="qlora", title="QLoRA (LoRA on 4-bit weights)", trains=Trains.ADAPTER, bits=4, automatic=True)
INT8 = Method(name="int8", trains=Trains.ADAPTER, bits=8, leaner=("qlora",))

"""Peak memory of one step on one device, as a sum of named terms."""

from dataclasses import dataclass

from alignment.planning.step import HEAD_CHUNK, Step

TERMS = ("weights", "gradients", "optimizer", "activations", "head", "reference", "buffers")
QUANTIZED_BYTES = {"4bit": 0.5 + 4 / 64, "4bit_double": 0.5 + 1 / 64 + 4 / (64 * 256), "int8": 1.0}


@dataclass(frozen=True)
class Estimate:
    moment: str
    terms: dict[str, float]
    offloaded: float

    @property
    def peak(self) -> float:
        return sum(self.terms.values())


def base_bytes(step: Step) -> float:
    inner = QUANTIZED_BYTES[step.quantization] if step.quantization else step.weight
    return step.outer_parameters * step.weight + step.shape.layers * step.layer_parameters * inner


def estimate(step: Step) -> Estimate:
    shape = step.shape
    all_split = step.world_size if step.sharding in ("zero3", "fsdp") else 1
    state_split = step.world_size if step.sharding in ("zero2", "zero3", "fsdp") else 1
    layer = step.tokens * step.compute * (14 * shape.hidden_size + 4 * shape.intermediate_size)
    kept = step.tokens * step.compute * shape.hidden_size if step.checkpointing else layer
    state = step.trainable * (step.optimizer_state + 4 * step.sharding.startswith("zero")) / state_split
    terms = {
        "weights": (base_bytes(step) + (step.trainable * step.adapter if step.rank else 0)) / all_split,
        "gradients": step.trainable * 4 / state_split,
        "optimizer": 0 if step.offload else state,
        "activations": shape.layers * kept + layer,
        "head": 8 * HEAD_CHUNK * shape.vocab_size,
        "reference": 0,
        "buffers": 0,
    }
    return Estimate("backward pass", terms, state if step.offload else 0)

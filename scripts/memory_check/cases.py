"""The settings at which our own step is traced and run."""

from dataclasses import dataclass
from typing import Any

from alignment.recipe.compose import Request
from alignment.recipe.groups import Groups
from alignment.recipe.schema import Recipe
from alignment.recipe.shape import count_parameters
from tests.current_models import CURRENT as CURRENT_MODELS


@dataclass(frozen=True)
class Case:
    stage: str
    model: str
    method: str
    micro_batch: int
    length: int
    checkpointing: bool
    precision: str = "bf16"
    extra: tuple[str, ...] = ()
    layers: int | None = None  # In place of the model's own number.
    filled: bool = False  # Whether the micro-batch is a token budget that short rows have filled with images.

    @property
    def id(self) -> str:
        parts = [self.stage, self.model, self.method, self.precision, f"{self.micro_batch}x{self.length}"]
        return " ".join(
            [*parts, *(["checkpointing"] if self.checkpointing else []), *["filled"] * self.filled, *self.extra]
        )

    def overrides(self) -> list[str]:
        return [
            *self._model(),
            f"method={self.method}",
            "hw=cpu",
            f"hw.precision={self.precision}",
            f"hw.micro_batch={'null' if self.filled else self.micro_batch}",
            f"hw.checkpointing={self.checkpointing}",
            f"train.max_length={self.length}",
            "train.max_prompt_length=null",
            *self.extra,
        ]

    def _model(self) -> list[str]:
        """One of recipes/model, or else of recipes/configs."""
        if self.model in Groups().choices("model"):
            return [f"model={self.model}"]
        return [f"model.path=unread/{self.model}", f"model.shape.config={self.model}"]

    def recipe(self) -> Recipe:
        recipe = Request(self.stage, self.overrides()).compose()
        if self.layers and (shape := recipe.model.shape):
            shape.layers = self.layers
            shape.parameters = count_parameters(shape)
        return recipe

    def result(self, predicted_gib: float, observed_gib: float) -> dict[str, Any]:
        return {
            "id": self.id,
            "stage": self.stage,
            "predicted_gib": round(predicted_gib, 3),
            "observed_gib": round(observed_gib, 3),
            "error": round(predicted_gib / observed_gib - 1, 4),
        }


# Every stage at both sizes, and between them each method with and without checkpointing.
TRACED = (
    Case("sft", "zephyr", "full", 2, 2048, checkpointing=False),
    Case("reward", "llama2_7b", "lora", 2, 1024, checkpointing=False),
    Case("dpo", "zephyr", "qlora", 8, 1024, checkpointing=True),
    Case("kto", "qwen2_5_7b", "full", 8, 1024, checkpointing=True),
    Case("sft", "llama2_70b", "qlora", 1, 2048, checkpointing=False),
    Case("reward", "llama2_70b", "full", 4, 1024, checkpointing=True),
    Case("dpo", "tulu3_70b", "full", 1, 2048, checkpointing=False),
    Case("kto", "llama2_70b", "lora", 16, 2048, checkpointing=True),
    Case("dpo", "zephyr", "freeze", 4, 1024, checkpointing=False, extra=("freeze.layers=4",)),
    Case("sft", "llama3_2_3b", "freeze", 2, 2048, False, extra=("freeze.modules=[q_proj]", "model.template=llama3")),
    Case("reward", "llama2_7b", "freeze", 8, 1024, checkpointing=True, extra=("freeze.layers=8",)),
    Case("dpo", "zephyr", "galore", 2, 1024, checkpointing=True),
    Case("sft", "llama2_7b", "galore", 16, 256, True, extra=("galore.layerwise=true", "train.global_batch=16")),
    Case("sft", "llama2_7b", "mezo", 16, 2048, checkpointing=False),
    Case("dpo", "zephyr", "mezo", 8, 1024, checkpointing=False, extra=("mezo.lora=true",)),
    Case("dpo", "zephyr", "lora", 2, 1024, checkpointing=False, extra=("lora.use_dora=true",)),
    Case("sft", "zephyr", "qlora", 8, 2048, checkpointing=True, extra=("lora.use_dora=true", "lora.dropout=0.1")),
)
# The models of tests/current_models.py. Without checkpointing, every layer's activations count.
CURRENT = tuple(
    Case("dpo", model, method, 1, length, checkpointing)
    for model in CURRENT_MODELS
    for method, length, checkpointing in (("lora", 1024, False), ("qlora", 1024, True))
)


def _seeing(model: str, size: str, *methods: str) -> tuple[Case, ...]:
    """A frozen tower, a trained connector, and a tower that trains by each method: whole only with checkpointing."""
    shown = ("images.per_row=1", f"images.size=[{size}]")
    connector, every = "images.train=[connector]", "images.train=[language,connector,tower]"
    return (
        Case("dpo", model, "lora", 1, 1536, checkpointing=True, extra=shown),
        Case("sft", model, "full", 2, 1536, checkpointing=False, extra=(*shown, connector)),
        *(
            Case("dpo" if each == "lora" else "sft", model, each, 2, 1536, each == "full", extra=(*shown, every))
            for each in methods
        ),
    )


_OTTER = ("images.train=[language,connector]", "freeze.modules=[embed_tokens,lm_head]", "images.per_row=3")
_UNSPLIT = ("images.processor.do_image_splitting=false", "images.per_row=1", "images.size=[640,480]")
IMAGES = (
    *_seeing("smolvlm_256m", "640,480", "lora", "full"),
    *_seeing("idefics2_8b", "1024,768", "lora"),
    *_seeing("idefics_9b", "640,480", "full"),
    *_seeing("qwen3_vl_4b", "1024,768", "lora"),
    *_seeing("qwen3_5_0_8b", "1024,768", "full"),
    *_seeing("gemma3_4b", "640,480", "lora"),
    *_seeing("gemma4_e2b", "640,480", "lora"),
    Case("sft", "idefics_9b", "freeze", 4, 1024, checkpointing=True, extra=_OTTER),
    Case("sft", "idefics_9b", "freeze", 2, 1024, checkpointing=False, extra=_OTTER),
    Case("dpo", "idefics2_8b", "qlora", 2, 1024, True, extra=(*_UNSPLIT, "images.train=[language,connector,tower]")),
    Case("kto", "idefics_9b", "qlora", 4, 1024, True, extra=("images.train=[language,connector]",)),
    Case("reward", "smolvlm_256m", "freeze", 2, 1024, False, extra=(*_UNSPLIT, "images.train=[tower]")),
    Case("sft", "smolvlm_256m", "lora", 2, 1024, checkpointing=False, extra=_UNSPLIT, filled=True),
    Case("dpo", "smolvlm_256m", "full", 1, 1024, False, extra=(*_UNSPLIT, "images.train=[connector]"), filled=True),
    Case(
        "sft", "qwen3_vl_4b", "qlora", 2, 1024, True, extra=("images.per_row=1", "images.size=[512,512]"), filled=True
    ),
)
MEASURED = (
    Case("sft", "smollm2_135m", "full", 4, 512, checkpointing=False, precision="fp32"),
    Case("reward", "smollm2_135m", "full", 2, 512, checkpointing=True, precision="fp32"),
    Case("dpo", "smollm2_135m", "lora", 2, 512, checkpointing=False, precision="fp32"),
    Case("dpo", "smollm2_135m", "lora", 2, 512, False, "fp32", ("lora.use_dora=true",)),
    Case("kto", "smollm2_135m", "qlora", 4, 512, checkpointing=False, precision="fp32"),
    Case("dpo", "smollm2_135m", "freeze", 2, 512, checkpointing=False, precision="fp32"),
    Case("sft", "smollm2_135m", "galore", 2, 512, checkpointing=True, precision="fp32"),
    Case("sft", "smollm2_360m", "mezo", 4, 512, checkpointing=False, precision="fp32"),
)
# Few tokens on a wider model, so that the state which a strategy splits is most of the memory.
SHARDED = tuple(
    Case("sft", "smollm2_360m", "full", 1, 256, False, "fp32", ("hw.devices=2", f"hw.sharding={sharding}"))
    for sharding in ("ddp", "zero2", "zero3", "fsdp")
)

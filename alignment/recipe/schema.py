"""The typed recipe. The comment beside each key is its documentation: docs/recipe-keys.md is generated from it."""

from dataclasses import dataclass, field
from typing import Any

from omegaconf import ListConfig, OmegaConf

from alignment import specs
from alignment.recipe.data_schema import Data
from alignment.recipe.eval_schema import Eval
from alignment.recipe.hardware_schema import Hardware
from alignment.recipe.image_schema import LANGUAGE, Images
from alignment.recipe.method_schema import Freeze, Galore, Mezo
from alignment.recipe.online_schema import Online
from alignment.recipe.ppo_schema import Ppo
from alignment.recipe.shape import Shape


@dataclass
class Model:
    name: str = "custom"  # The chosen file in recipes/model.
    path: str | None = None  # Starting weights: a Hub id, a folder or an earlier run, adapter or not.
    revision: str | None = None  # Hub branch, tag or commit.
    tokenizer: str | None = None  # Where the tokenizer comes from, if not from `path`.
    template: str | None = None  # A chat format's name or a .jinja file. Default: the tokenizer's own.
    trust_remote_code: bool = False  # Allow the model's repository to run its own Python.
    shape: Shape | None = None  # For planning: `{config: NAME_OR_FILE}`, or dimensions. Default: from config.json.
    template_args: dict[str, Any] | None = None  # Variables for the chat template, such as `{enable_thinking: false}`.


@dataclass
class Lora:
    r: int = 16  # Rank.
    alpha: float = 16  # The update is scaled by alpha / r, or by alpha / sqrt(r) with `use_rslora`.
    dropout: float = 0.0  # Dropout on the adapter's input.
    targets: list[str] | None = None  # Names of linear layers. Default: all but the output head.
    use_dora: bool = False  # DoRA: also train the length of each row of an adapted matrix.
    use_rslora: bool = False  # Rank-stabilized LoRA: scale the update by alpha / sqrt(r).


@dataclass
class Quant:
    type: str = "nf4"  # The 4-bit format of `method=qlora`: nf4 or fp4.
    double: bool = False  # Quantize the 4-bit scales too.


@dataclass
class Train:
    global_batch: int = 128  # Rows a step, on any hardware. A pair is one row, as is a prompt with its samples.
    lr: float = 0.0  # Peak learning rate.
    epochs: float = 1.0  # Passes over the data.
    max_steps: int | None = None  # Optimizer steps; takes precedence over `epochs`.
    max_length: int = 1024  # Tokens in prompt plus answer, or in one packed row.
    max_prompt_length: int | None = None  # Tokens kept of a prompt, counted from its end.
    packing: bool = False  # SFT: put several conversations in a row. They never see each other.
    assistant_only: bool = True  # SFT: train on assistant turns only, not on every token.
    schedule: str = "cosine"  # A transformers `lr_scheduler_type`.
    warmup_ratio: float = 0.1  # Share of the steps spent warming up.
    warmup_steps: int | None = None  # Takes precedence over `warmup_ratio`.
    optimizer: str = "adamw"  # adamw, or a transformers `optim` name such as rmsprop or paged_adamw_32bit.
    weight_decay: float = 0.0  # Decoupled weight decay.
    adam_epsilon: float = 1e-8  # Adam's epsilon.
    max_grad_norm: float = 1.0  # Gradient clipping; 0 turns it off.
    dropout: bool = False  # Keep the dropout that the model's own config asks for.
    seed: int = 42  # Decides the held-out prompts, the order of rows and new weights.
    log_steps: int = 1  # Steps between lines of metrics.jsonl.
    save_steps: int | None = None  # Steps between checkpoints.
    save_minutes: float | None = 15  # Minutes between checkpoints.
    keep_checkpoints: int = 2  # Whole checkpoints kept while training.
    eval_steps: int | None = None  # Steps between validations; 0 turns them off. Default: about ten a run.
    eval_rows: int | None = None  # Held-out rows to validate on. Default: what fits in a tenth of the training time.
    select: str = "last"  # The step whose model the run ends with: last, or best by validation.
    select_by: str | None = None  # What `select` and `patience` go by: loss or accuracy. Default: loss; online, reward.
    patience: int | None = None  # Stop after this many validations in a row that are no better than the best.
    keep_models: Any = None  # Keep more models, in models/: `epoch`, or a list of steps such as [100,200,last].


@dataclass
class Loss:
    type: Any = None  # One of the stage's TRL loss types; for DPO also a list of them.
    weights: list[float] | None = None  # DPO: one weight for each type in the list.
    beta: float = 0.1  # Higher stays closer to the starting model. ORPO: its lambda. SimPO, CPO: the rewards' scale.
    label_smoothing: float = 0.0  # SimPO, CPO, and those of DPO's loss types that use it.
    desirable_weight: float | None = None  # KTO. Default: from the ratio of the classes.
    undesirable_weight: float | None = None  # KTO. Default: from the ratio of the classes.
    gamma_beta_ratio: float | None = None  # SimPO: its target margin gamma, divided by beta. Default: 0.5.
    nll_weight: float | None = None  # SimPO, CPO: weight of the SFT loss on the chosen answers. Default: 0; CPO, 1.
    nll_on_prompt: bool | None = None  # ORPO: its SFT loss covers the prompt too. Default: true.


def _by_loss_type(values: Any, *, _root_: Any) -> Any:
    """`${loss.by_type: {a: 1, b: 2}}` in a recipe. A type that is not listed gets the first value."""
    chosen = _root_.loss.type
    name = chosen[0] if isinstance(chosen, ListConfig) and chosen else chosen
    return values.get(str(name), next(iter(values.values())))


OmegaConf.register_new_resolver("loss.by_type", _by_loss_type, replace=True)


@dataclass
class Hub:
    push: str | None = None  # Repository to upload model/ to when the run ends.
    private: bool = True  # Create that repository as private.


@dataclass
class Recipe:
    stage: str = "dpo"  # sft, reward, dpo, kto, orpo, simpo, rloo, grpo or ppo.
    size: str = ""  # The chosen file in recipes/size.
    method: str = "auto"  # full, lora, qlora, int8, freeze, galore or mezo; `auto`: the first of the first 3 that fits.
    published: str | None = None  # The published run that this reproduces: an id from `alignment list`, or a file.
    model: Model = field(default_factory=Model)
    lora: Lora = field(default_factory=Lora)
    quant: Quant = field(default_factory=Quant)
    freeze: Freeze = field(default_factory=Freeze)
    galore: Galore = field(default_factory=Galore)
    mezo: Mezo = field(default_factory=Mezo)
    data: Data = field(default_factory=Data)
    train: Train = field(default_factory=Train)
    loss: Loss = field(default_factory=Loss)
    online: Online = field(default_factory=Online)
    eval: Eval = field(default_factory=Eval)
    hw: Hardware = field(default_factory=Hardware)
    hub: Hub = field(default_factory=Hub)
    trl: dict[str, Any] = field(default_factory=dict)  # Any other field of the stage's TRL config.
    report_to: Any = None  # tensorboard, wandb, or a list of both.
    smoke: bool = False  # Rehearse for two steps on a tiny random model.
    commits: dict[str, str] = field(default_factory=dict)  # What Hub names resolved to. A run writes them.
    output_dir: str | None = None  # Default: runs/STAGE-MODEL-ID.
    ppo: Ppo = field(default_factory=Ppo)
    images: Images = field(default_factory=Images)

    @property
    def stage_spec(self) -> specs.Stage:
        return specs.STAGES[self.stage]

    @property
    def method_spec(self) -> specs.Method:
        return specs.method_named(self.method)

    @property
    def uses_adapter(self) -> bool:
        return self.method_spec.uses_adapter(self)

    @property
    def trains_subset(self) -> bool:
        """Whether some of the model's own weights train while its language model is frozen, wholly or in part."""
        return self.method_spec.trains_chosen or not (self.uses_adapter or LANGUAGE in self.images.parts)

    @property
    def has_frozen_weights(self) -> bool:
        return self.uses_adapter or self.trains_subset

    @property
    def is_online(self) -> bool:
        return self.stage_spec.is_online

    @property
    def loss_types(self) -> list[str]:
        return listed(self.loss.type)


def listed(value: Any) -> list[str]:
    """The values of a key that takes nothing, one name or a list of names."""
    if value is None:
        return []
    return list(value) if isinstance(value, list) else [value]

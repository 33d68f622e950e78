"""A stage: what it trains on, with which head and losses, and how its result is measured.

The hooks take a `Recipe` or its `Loss`, which are typed `Any` because the schema imports this module.
"""

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any


class Rows(StrEnum):
    """The kind of row decides how data is read, planned and held out, and which figure gives the verdict."""

    CONVERSATIONS = "conversations"  # Decided by the held-out loss.
    PAIRS = "pairs"  # A chosen and a rejected answer. Decided by preference accuracy, from `Stage.rewards`.
    LABELLED = "labelled"  # One answer that is good or bad. Decided in the same way.
    PROMPTS = "prompts"  # The stage samples its own answers. Decided by their reward.


class Head(StrEnum):
    TOKENS = "tokens"
    SCORE = "score"  # One number for a conversation.


@dataclass(frozen=True, kw_only=True)
class Stage:
    name: str  # Its command, and its file in recipes/stage.
    summary: str  # For --help.
    rows: Rows
    trainer: str | type  # A subclass of PairTrainer or StepTrainer, or "module:Class", imported only to train.
    losses: tuple[str, ...]  # What loss.type may be. The first is the default.
    measured: str  # What the deciding figure says, to follow "Measured:".
    title: str = ""  # Default: the name in capitals.
    head: Head = Head.TOKENS
    reference: bool = False  # The starting model scores every answer before step 1.
    scores_mismatched: bool = False  # Each prompt is also scored with another row's answer.
    combines_losses: bool = False  # loss.type may be a list.
    losses_across_rows: tuple[str, ...] = ()  # Those whose value depends on which rows share a micro-batch.
    smoothed_losses: tuple[str, ...] = ()  # Those that read loss.label_smoothing.
    # Which losses read loss.gamma_beta_ratio, loss.nll_weight and loss.nll_on_prompt. The others refuse them.
    loss_keys: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    losses_reaching_zero: tuple[str, ...] = ()  # Such as a hinge. Any other loss of exactly 0 stops the run.
    trl_fields: tuple[str, ...] = ()  # What `trl.*` may set in its config, besides the fields that all stages have.
    defaults: Mapping[str, Any] = field(default_factory=dict)  # In place of a file in recipes/stage.
    balances_experts: bool = True  # A mixture's router loss is added even if its config does not ask for it.
    learns_values: bool = False  # It trains a value model by the `ppo.*` keys, so one sample of a prompt is enough.

    def __post_init__(self) -> None:
        object.__setattr__(self, "rows", Rows(self.rows))
        object.__setattr__(self, "head", Head(self.head))
        object.__setattr__(self, "title", self.title or self.name.upper())
        if isinstance(self.losses, str) or not self.losses:
            raise ValueError(f"Stage {self.name} needs a tuple of one or more losses.")
        if strays := set(self.loss_keys) - {"gamma_beta_ratio", "nll_weight", "nll_on_prompt"}:
            raise ValueError(f"Stage {self.name} cannot claim loss.{min(strays)}, which other stages read too.")
        if self.is_scorer and (self.rows != Rows.PAIRS or self.reference):
            raise ValueError(f"Stage {self.name} has a score head, which trains on pairs and has no reference.")
        if self.reference and not self.ranks_answers:
            raise ValueError(f"Stage {self.name} cannot have a reference scored in advance: its rows have no answers.")

    @property
    def trainer_class(self) -> Any:
        return pkgutil.resolve_name(self.trainer) if isinstance(self.trainer, str) else self.trainer

    @property
    def is_online(self) -> bool:
        return self.rows == Rows.PROMPTS

    @property
    def is_scorer(self) -> bool:
        return self.head == Head.SCORE

    @property
    def ranks_answers(self) -> bool:
        """Whether it trains a language model to prefer some given answers to others."""
        return self.rows in (Rows.PAIRS, Rows.LABELLED) and not self.is_scorer

    def check(self, recipe: Any) -> None:
        """Raises a UserError for settings that this stage cannot honour."""

    def rewards(self, loss: Any, log_probs: Any, lengths: Any) -> Any:
        """The implicit reward of each answer, as a NumPy array. With a reference, `log_probs` are log-ratios."""
        return loss.beta * log_probs

    def pair_losses(self, loss: Any, margins: Any) -> Any:
        """The loss of each held-out pair from the difference of its rewards, or None if that does not give it."""
        return None

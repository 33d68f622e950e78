"""A saved or starting model, loaded to score and answer as it did in training."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from transformers import GenerationConfig
from trl.trainer.utils import add_fused_lm_head

from alignment.data.tokenizer import Chat
from alignment.models import scoring
from alignment.models.head import install_head
from alignment.models.loading import DTYPES, load_start
from alignment.models.speed import accelerate_model
from alignment.planning.plan import Plan
from alignment.recipe.origin import Origin
from alignment.recipe.schema import Recipe


class Policy:
    """The weights load at first use, which never comes when every score is cached and no reply is wanted."""

    def __init__(self, recipe: Recipe, plan: Plan, origin: Origin, chat: Chat) -> None:
        self.recipe, self.origin, self.chat = recipe, origin, chat
        self.plan = dataclasses.replace(plan, sharding="none")
        self.fast = False

    @functools.cached_property
    def model(self) -> Any:
        start = load_start(self.recipe, self.plan, self.origin, self.chat, training=False)
        self.fast = start.plain_because is None
        if self.fast:
            accelerate_model(start.model, self.plan.attention)
        if self.recipe.stage != "reward":
            (install_head if self.fast else add_fused_lm_head)(start.model)
        return start.model.eval()

    def _autocast(self) -> torch.autocast:
        precision = self.plan.precision
        return torch.autocast(self.plan.device, DTYPES[precision] if precision != "fp32" else None, precision != "fp32")

    def score(self, answers: list[scoring.Answer]) -> list[float]:
        """Log-probabilities, or a reward model's scores."""
        model = self.model
        with self._autocast():
            if self.recipe.stage == "reward":
                return scoring.rewards(model, answers, model.device, self.chat.tokenizer.pad_token_id)
            return scoring.log_probs(model, answers, model.device, self.fast)

    def reply(self, prompt: Sequence[int]) -> str:
        """The most likely continuation."""
        model = self.model
        limit = getattr(model.config, "max_position_embeddings", None) or 1 << 30
        settings = GenerationConfig(
            max_new_tokens=min(self.recipe.eval.max_new_tokens, limit - len(prompt)),
            do_sample=False,
            use_cache=True,
            eos_token_id=self.chat.stop_ids,
            pad_token_id=self.chat.tokenizer.pad_token_id,
        )
        ids = torch.tensor([prompt], device=model.device)
        with self._autocast():
            output = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), generation_config=settings)
        return self.text(output[0, len(prompt) :].tolist())

    def question(self, prompt: Sequence[int]) -> str:
        """The prompt's last turn, as far as special tokens mark turns."""
        tokenizer = self.chat.tokenizer
        runs = itertools.groupby(prompt, key=set(tokenizer.added_tokens_decoder).__contains__)
        turns = [self.text(list(ids)) for is_marker, ids in runs if not is_marker]
        return next((turn for turn in reversed(turns) if len(turn.split()) > 1), self.text(prompt)).removeprefix(
            "user\n"
        )

    def text(self, ids: Sequence[int]) -> str:
        return self.chat.tokenizer.decode(list(ids), skip_special_tokens=True)

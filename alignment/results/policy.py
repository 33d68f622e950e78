"""A saved or starting model, loaded to score and answer as it did in training."""

import dataclasses
import functools
import itertools
import json
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig
from trl.trainer.utils import add_fused_lm_head

from alignment.data.image_marks import without_codes
from alignment.data.image_store import open_store
from alignment.data.tokenizer import Chat
from alignment.errors import UserError
from alignment.hub import fetch
from alignment.inputs import stored_chat
from alignment.judging.placement import on_this_machine
from alignment.judging.prompts import Pictures
from alignment.judging.scorers import autocast
from alignment.models import scoring
from alignment.models.attention_kernels import without_cudnn
from alignment.models.head import install_head
from alignment.models.loading import DTYPES, load_start, release_memory
from alignment.models.sampling import Wish, prompt_inputs
from alignment.models.self_check import Harness, choose_route, rounds_coarsely
from alignment.models.speed import accelerate_model
from alignment.models.vision import see_images
from alignment.planning.plan import Plan
from alignment.recipe.origin import Origin, resolve_origin
from alignment.recipe.schema import Recipe
from alignment.results import sampling
from alignment.results.generation import Generation
from alignment.results.tower_cache import TowerCache
from alignment.runs import Run

BATCH_TOKENS = 2048


class Policy:
    """The weights load at first use, which never comes when every score is cached and no reply is wanted."""

    def __init__(
        self,
        recipe: Recipe,
        plan: Plan,
        origin: Origin,
        chat: Chat,
        pictures: Pictures | None = None,
        cache: TowerCache | None = None,
    ) -> None:
        """`pictures` has the images of the codes that it will be given, and `cache` keeps its tower's outputs."""
        self.recipe, self.origin, self.chat = recipe, origin, chat
        self.pictures, self.cache = pictures, cache or TowerCache()
        self.plan = dataclasses.replace(plan, sharding="none")
        self.fast = False

    @classmethod
    def trained(cls, run: Run) -> "Policy":
        origin = resolve_origin(str(run.folder))
        return cls(run.recipe(), on_this_machine(Plan.of(run)), origin, stored_chat(run), open_store(run.data))

    @classmethod
    def starting(cls, run: Run) -> "Policy":
        origin = run.checked_origin()
        return cls(run.recipe(), on_this_machine(Plan.of(run)), origin, stored_chat(run), open_store(run.data))

    @functools.cached_property
    def model(self) -> Any:
        start = load_start(self.recipe, self.plan, self.origin, self.chat, training=False)
        model, self.fast = start.model.eval(), start.plain_because is None
        if not self.recipe.stage_spec.is_scorer:
            add_fused_lm_head(model)
        if self.pictures is not None:
            see_images(
                model, self.chat.vision, self.pictures.picture, self.cache.seen_by(self.recipe), self.cache.folder
            )
        if self.fast:
            accelerate_model(model, self.plan.attention)
        if not self.recipe.stage_spec.is_scorer:
            install_head(model)
        self._check_path(model)
        return model

    def _check_path(self, model: Any) -> None:
        """This may be another machine than the one that trained, and it must not judge with a wrong kernel either."""
        dtype, coarse = DTYPES[self.plan.precision], rounds_coarsely(self.recipe, self.plan.precision)
        outcome = choose_route(
            Harness(model, self.autocast()(model.__call__), self.chat.tokenizer, model.device, dtype, coarse)
        )
        self.fast = not outcome.route.is_plain
        if outcome.warning:
            print(outcome.warning, file=sys.stderr)

    @property
    def positions(self) -> int:
        return getattr(self.model.config.get_text_config(), "max_position_embeddings", None) or 1 << 30

    @property
    def may_see(self) -> bool:
        return "vision_config" in self.origin.config

    def see(self, pictures: Pictures) -> None:
        """For one that was loaded for text. It loads again, since its fast path is built and checked around them."""
        if self.pictures is None:
            self.chat.vision  # noqa: B018  A model that sees nothing is refused before it is dropped.
            self.unload()
            self.pictures = pictures
            try:
                self.model  # noqa: B018
            except BaseException:
                self.pictures = None
                raise

    def unload(self) -> None:
        vars(self).pop("model", None)
        release_memory()

    def autocast(self) -> torch.autocast:
        return autocast(self.plan.device, self.plan.precision)

    def score(self, answers: list[scoring.Answer]) -> list[float]:
        """Log-probabilities, or a reward model's scores."""
        model = self.model
        with self.autocast():
            if self.recipe.stage_spec.is_scorer:
                return scoring.rewards(model, answers, model.device, self.chat.tokenizer.pad_token_id)
            return scoring.log_probs(model, answers, model.device, self.fast)

    def score_all(self, answers: list[scoring.Answer]) -> np.ndarray:
        return np.array([score for batch in in_batches(answers) for score in self.score(batch)])

    def own_generation(self) -> Generation:
        """An adapter's own settings win over its base's. Without a file of them, config.json has them."""
        origin = self.origin
        places = [(origin.adapter, origin.adapter_revision), (origin.base, origin.revision)]
        files = (fetch(source, "generation_config.json", revision, known=True) for source, revision in places if source)
        file = next(filter(None, files), None)
        try:
            return Generation.of(json.loads(file.read_bytes()) if file else self.model.generation_config.to_dict())
        except (ValueError, TypeError, AttributeError) as error:
            raise UserError(
                f"Cannot use the generation settings in {file or origin.base}: {error}. Mend them, or set "
                "eval.temperature."
            ) from None

    def sample(
        self, prompts: Sequence[Sequence[int]], seeds: Sequence[Sequence[int]], most: int, temperature: float
    ) -> list[sampling.Reply]:
        """From the whole distribution, or greedily at temperature 0."""
        return self.generate(prompts, seeds, most, Generation(temperature))

    def generate(
        self, prompts: Sequence[Sequence[int]], seeds: Sequence[Sequence[int]], most: int, generation: Generation
    ) -> list[sampling.Reply]:
        """Of up to `most` tokens, or as many as the model's positions leave."""
        if not prompts:
            return []
        wishes = [
            Wish(tuple(prompt), tuple(seed), max(1, min(most, self.positions - len(prompt))))
            for prompt, seed in zip(prompts, seeds, strict=True)
        ]
        with self.autocast():
            return sampling.sample_with(self.model, self.chat, wishes, generation.sampling(self.chat.stop_ids))

    def reply(self, prompt: Sequence[int]) -> str:
        """The most likely continuation."""
        model = self.model
        settings = GenerationConfig(
            max_new_tokens=min(self.recipe.eval.max_new_tokens or 64, self.positions - len(prompt)),
            do_sample=False,
            use_cache=True,
            eos_token_id=self.chat.stop_ids,
            pad_token_id=self.chat.tokenizer.pad_token_id,
        )
        ids = torch.tensor([prompt], device=model.device)
        with self.autocast(), without_cudnn():
            output = model.generate(**prompt_inputs(model, ids, torch.ones_like(ids)), generation_config=settings)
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
        return self.chat.tokenizer.decode(without_codes(ids), skip_special_tokens=True)


def in_batches(answers: list[scoring.Answer]) -> list[list[scoring.Answer]]:
    """Two at a time at least, which keeps a pair together."""
    size = 2 * max(1, BATCH_TOKENS // (2 * max((len(answer.ids) for answer in answers), default=1)))
    return [answers[start : start + size] for start in range(0, len(answers), size)]

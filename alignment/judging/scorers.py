"""Scorers give each reply a number, and higher is better."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from huggingface_hub import is_offline_mode

from alignment.data.examples import Encoder
from alignment.data.image_marks import Mark, split
from alignment.data.pictures import picture
from alignment.data.records import Ledger, Record, Turn
from alignment.data.template import Template, Tools
from alignment.data.tokenizer import Chat, has_vocabulary, read_tokenizer
from alignment.data.vision import load_vision, places_of
from alignment.errors import RunFailed, UserError
from alignment.hub import DOWNLOAD_FIRST
from alignment.judging.functions import FunctionScorer
from alignment.judging.placement import as_trained, inference_plan
from alignment.judging.prompts import Pictures, Prompt
from alignment.judging.specs import Commits, Network, find_network
from alignment.models.architecture import attention_for, auto_class
from alignment.models.attention_kernels import without_cudnn
from alignment.models.cross_attention import serve_text
from alignment.models.loading import DTYPES, load_config, load_start
from alignment.models.self_check import Harness, choose_route, rounds_coarsely
from alignment.models.shared_prefix import obstacle
from alignment.models.speed import accelerate_model
from alignment.models.vision import see_images
from alignment.models.weight_check import check_report
from alignment.models.weight_files import locate_weights
from alignment.recipe.data_schema import Data
from alignment.recipe.image_schema import Images
from alignment.recipe.origin import Origin
from alignment.recipe.rewards import names_function
from alignment.recipe.schema import Recipe, Train
from alignment.recipe.trained_images import trained_images

BATCH_TOKENS = 2048
Features = dict[str, list[int]]


class Scorer(Protocol):
    def score(self, prompts: list[Prompt], replies: list[str]) -> list[float]: ...


def load_scorer(
    spec: str,
    label: str | None = None,
    device: str = "cpu",
    precision: str = "fp32",
    key: str = "eval.judge",
    commits: Commits = None,
    images: bool = False,
) -> Scorer:
    """`key` is what messages call `spec`. On `cuda`, a network goes to the current GPU.

    `images`: some of its prompts will have them.
    """
    if names_function(spec):
        return FunctionScorer(spec, key)
    return NetworkScorer(find_network(spec, label, key, commits), device, precision, f"{key}={spec}", images)


def scorer_tokenizer(origin: Origin, name: str) -> Any:
    source, revision = origin.tokenizer_source()
    try:
        tokenizer = read_tokenizer(source, revision)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load {name}: {str(error).strip().splitlines()[0]}") from None
    if not has_vocabulary(tokenizer):
        cure = DOWNLOAD_FIRST if is_offline_mode() and not Path(source).is_dir() else "Save its tokenizer beside it."
        raise UserError(f"{name} has no tokenizer vocabulary, so its scores would mean nothing. {cure}")
    if tokenizer.chat_template:
        Template(tokenizer).accept_strings()
    return tokenizer


class NetworkScorer:
    """A model with a chat template reads the conversation in it. docs/judges.md says what the others read."""

    def __init__(self, network: Network, device: str, precision: str, name: str, images: bool = False) -> None:
        self.output, self.name, self.precision = network.output, name, precision
        self.tokenizer = tokenizer = scorer_tokenizer(network.origin, name)
        self.chat = Chat(tokenizer, [tokenizer.eos_token_id])
        try:
            self.model = self._load(network, device).eval().requires_grad_(False)
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot load {name}: {str(error).strip().splitlines()[0]}") from None
        config = self.model.config.get_text_config()
        self.pad_id = getattr(config, "pad_token_id", None)
        # RoBERTa and its kin count positions from after their pad id.
        table = getattr(getattr(self.model.base_model, "embeddings", None), "position_embeddings", None)
        unused = 0 if getattr(table, "padding_idx", None) is None else getattr(table, "padding_idx", 0) + 1
        self.limit = min(
            tokenizer.model_max_length, (getattr(config, "max_position_embeddings", 0) or 1 << 30) - unused
        )
        self._holders: dict[int, Pictures] = {}  # Of each image that it has been given.
        self._images = self._see(network.origin) if images and tokenizer.chat_template else None
        if obstacle(self.model.config) is None and self.pad_id is not None:
            self._speed_up(as_trained(Recipe(stage="reward"), network.origin))

    @property
    def blindness(self) -> str | None:
        return "cannot see images" if self._images is None else None

    def _see(self, origin: Origin) -> Images | None:
        """The settings by which it sees images, which are those of its own training. None if it cannot."""
        recipe = Recipe(stage="reward", images=trained_images(origin) or Images())
        self.chat.load_vision = functools.partial(load_vision, recipe, self.tokenizer, places_of(origin))
        with contextlib.suppress(UserError):
            see_images(self.model, self.chat.vision, self._picture, recipe)
            return recipe.images
        return None

    def _picture(self, code: int) -> Any:
        return picture(self._holders[code].content(code), self._images or Images())

    def _turns(self, prompt: Prompt, sized: dict[int, Mark]) -> list[Turn]:
        """With each image at the size at which this model sees it, which `sized` remembers."""
        if self._images is None or prompt.pictures is None:
            return _with_marks(prompt, lambda _: "")
        for code in {mark.code for mark in prompt.marks} - sized.keys():
            self._holders[code] = prompt.pictures
            sized[code] = Mark(code, *self._picture(code).size)
        return _with_marks(prompt, lambda mark: str(sized[mark.code]))

    def _speed_up(self, recipe: Recipe) -> None:
        """As far as the self-check allows."""
        model, precision = self.model, self.precision
        accelerate_model(model)
        forward, coarse = autocast(model.device.type, precision)(model.__call__), rounds_coarsely(recipe, precision)
        longest = min(self.limit, 1 << 17)  # A model may have no limit. Each batch's mask is examined again.
        harness = Harness(model, forward, self.tokenizer, model.device, DTYPES[precision], coarse, longest=longest)
        if warning := choose_route(harness).warning:
            print(f"{self.name}: {warning}", file=sys.stderr)

    def _load(self, network: Network, device: str) -> Any:
        origin = network.origin
        if origin.adapter:
            recipe = as_trained(Recipe(stage="reward"), origin)
            return load_start(recipe, inference_plan(device, self.precision), origin, self.chat).model
        source, revision = locate_weights(origin.base, origin.revision)
        config = load_config(Recipe(stage="reward"), origin)
        model, report = auto_class(config, scorer=True).from_pretrained(
            source,
            revision=revision,
            config=config,
            trust_remote_code=False,
            dtype=DTYPES[self.precision],
            device_map={"": torch.cuda.current_device() if device == "cuda" else device},
            attn_implementation=attention_for(config),
            use_safetensors=True,
            use_kernels=False,  # Nothing would check them here, and a judge must load without the Hub.
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # They are refused below, by name.
        )
        check_report(model, report, origin.base)
        if missing := sorted(report["missing_keys"]):
            raise UserError(f"{self.name} has no weights for {missing[0]}, so its scores would be random.")
        return serve_text(model)

    def score(self, prompts: list[Prompt], replies: list[str]) -> list[float]:
        read = self._conversations if self.tokenizer.chat_template else self._texts
        rows = read(prompts, replies)
        scores = [math.nan] * len(rows)
        # Without a pad token, a decoder cannot find the last token of a row in a batch.
        room = 0 if self.pad_id is None else BATCH_TOKENS
        for batch in batches_by_length([len(row["input_ids"]) for row in rows], room):
            for index, value in zip(batch, self._forward([rows[index] for index in batch]), strict=True):
                scores[index] = value
        if not all(map(math.isfinite, scores)):
            raise RunFailed(f"{self.name} gave a score that is not finite in {self.precision}. Try hw.precision=fp32.")
        return scores

    def _conversations(self, prompts: list[Prompt], replies: list[str]) -> list[Features]:
        sized: dict[int, Mark] = {}
        rows = [(self._turns(each, sized), each.tools, reply) for each, reply in zip(prompts, replies, strict=True)]
        return [{"input_ids": ids} for ids in conversation_ids(self.chat, self.limit, self.name, rows)]

    def _texts(self, prompts: list[Prompt], replies: list[str]) -> list[Features]:
        rows = []
        for prompt, reply in zip(prompts, replies, strict=True):
            texts = [reply]
            if prompt.raw:
                texts = [prompt.transcript + reply]
            elif self.output is None:
                texts = [prompt.transcript, reply or " "]
            # After a long prompt, cutting the end would cut the reply.
            self.tokenizer.truncation_side = "right" if texts == [reply] else "left"
            row = dict(self.tokenizer(*texts, truncation=True, max_length=self.limit, return_attention_mask=False))
            rows.append(row if row["input_ids"] else {"input_ids": [self.tokenizer.eos_token_id]})
        return rows

    @torch.no_grad()
    def _forward(self, rows: list[Features]) -> list[float]:
        model, width = self.model, max(len(row["input_ids"]) for row in rows)
        rows = [{**row, "attention_mask": [1] * len(row["input_ids"])} for row in rows]
        pads = {"input_ids": self.pad_id}
        batch: dict[str, Any] = {
            name: torch.tensor([row[name] + [pads.get(name, 0)] * (width - len(row[name])) for row in rows])
            for name in rows[0]
        }
        batch = {name: value.to(model.device) for name, value in batch.items()}
        if obstacle(model.config) is None:
            batch["use_cache"] = False
        with autocast(model.device.type, self.precision), without_cudnn():
            logits = model(**batch).logits.cpu().double()
        if self.output is None:
            return logits[:, 0].tolist()
        independent = model.config.problem_type == "multi_label_classification"
        return (logits.sigmoid() if independent else logits.softmax(-1))[:, self.output].tolist()


def _with_marks(prompt: Prompt, written: Callable[[Mark], str]) -> list[Turn]:
    def content(turn: Turn) -> str:
        return "".join(each if isinstance(each, str) else written(each) for each in split(turn["content"]))

    return [turn | {"content": content(turn)} for turn in prompt.turns]


def conversation_ids(chat: Chat, limit: int, name: str, rows: list[tuple[list[Turn], Tools, str]]) -> list[list[int]]:
    """The ids that reward training would have made of each prompt with its tools and its reply."""

    def answer(reply: str) -> list[Turn]:
        # A reply that only spells out the terminator is an empty one, which the data layer would drop.
        is_empty = not reply.replace(chat.tokenizer.eos_token or "", "").strip()
        return [{"role": "assistant", "content": "" if is_empty else reply}]

    recipe = Recipe(stage="reward", train=Train(max_length=limit), data=Data(keep=["markers"]))
    ledger = Ledger(skip_malformed=False)
    records = [Record(turns, [answer(reply)], tools=tools, where=name) for turns, tools, reply in rows]
    examples = list(Encoder(recipe, chat, ledger).examples(records))
    if len(examples) != len(records):
        raise UserError(f"{name} cannot read a conversation: {next(iter(ledger.examples))}. Check the data.")
    return [[*example.ids[0], *example.ids[1]] for example in examples]


def autocast(device: str, precision: str) -> torch.autocast:
    return torch.autocast(device, DTYPES[precision] if precision != "fp32" else None, precision != "fp32")


def batches_by_length(lengths: Sequence[int], tokens: int) -> Iterator[list[int]]:
    """Indices, longest first, in batches that hold at most `tokens` once padded, and at least one row."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    start = 0
    while start < len(order):
        size = max(1, tokens // max(1, lengths[order[start]]))
        yield order[start : start + size]
        start += size

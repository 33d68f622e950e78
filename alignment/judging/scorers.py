"""Scorers give each reply a number, and higher is better."""

import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from huggingface_hub import is_offline_mode

from alignment.data.examples import Encoder
from alignment.data.records import Ledger, Record
from alignment.data.template import Template
from alignment.data.tokenizer import Chat, has_vocabulary, read_tokenizer
from alignment.errors import RunFailed, UserError
from alignment.hub import DOWNLOAD_FIRST
from alignment.judging.functions import FunctionScorer
from alignment.judging.placement import as_trained, inference_plan
from alignment.judging.prompts import Prompt
from alignment.judging.specs import Commits, Network, find_network
from alignment.models.architecture import attention_for, auto_class
from alignment.models.attention_kernels import without_cudnn
from alignment.models.loading import DTYPES, load_config, load_start
from alignment.models.self_check import Harness, choose_route, rounds_coarsely
from alignment.models.shared_prefix import obstacle
from alignment.models.speed import accelerate_model
from alignment.models.weight_check import check_report
from alignment.models.weight_files import locate_weights
from alignment.recipe.data_schema import Data
from alignment.recipe.origin import Origin
from alignment.recipe.rewards import names_function
from alignment.recipe.schema import Recipe, Train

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
) -> Scorer:
    """`key` is what messages call `spec`. On `cuda`, a network goes to the current GPU."""
    if names_function(spec):
        return FunctionScorer(spec, key)
    return NetworkScorer(find_network(spec, label, key, commits), device, precision, f"{key}={spec}")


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

    def __init__(self, network: Network, device: str, precision: str, name: str) -> None:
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
        if obstacle(self.model.config) is None and self.pad_id is not None:
            self._speed_up(as_trained(Recipe(stage="reward"), network.origin))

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
        return model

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
        """The ids that reward training would have made of them."""
        recipe = Recipe(stage="reward", train=Train(max_length=self.limit), data=Data(keep=["markers"]))
        ledger = Ledger(skip_malformed=False)
        records = [
            Record(
                prompt.turns,
                [[{"role": "assistant", "content": self._without_stop(reply)}]],
                tools=prompt.tools,
                where=self.name,
            )
            for prompt, reply in zip(prompts, replies, strict=True)
        ]
        examples = list(Encoder(recipe, self.chat, ledger).examples(records))
        if len(examples) != len(records):
            raise UserError(f"{self.name} cannot read a conversation: {next(iter(ledger.examples))}. Check the data.")
        return [{"input_ids": [*example.ids[0], *example.ids[1]]} for example in examples]

    def _without_stop(self, reply: str) -> str:
        """A reply that only spells out the terminator is an empty one, which the data layer would drop."""
        return reply if reply.replace(self.tokenizer.eos_token or "", "").strip() else ""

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

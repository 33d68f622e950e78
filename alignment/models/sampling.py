"""Samples from a language model. Each is decided by its own seed, and not by the batch or device that it falls on."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import (
    GenerationConfig,
    LogitsProcessor,
    LogitsProcessorList,
    PreTrainedModel,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from alignment.data.image_marks import is_code
from alignment.errors import RunFailed
from alignment.models.attention_interface import Unserved
from alignment.models.attention_kernels import without_cudnn
from alignment.models.kept_keys import sent
from alignment.models.live_batch import LiveBatch, left_padded
from alignment.models.route import route_of
from alignment.models.sampling_check import live_options
from alignment.models.sampling_queue import Queue
from alignment.models.shared_prefix import obstacle
from alignment.models.vision import eyes_of
from alignment.planning.online import LOGIT_BYTES, MOST_ROWS

# Is given a wish's index, its sample so far and whether that is over, after every token. Returns whether it is over.
Watch = Callable[[int, list[int], bool], bool]


@dataclass(frozen=True)
class Sampling:
    stop_ids: Sequence[int]
    temperature: float = 1.0  # 0 takes the most likely token.
    top_p: float = 1.0
    top_k: int = 0
    repetition_penalty: float = 1.0
    filters: Sequence[LogitsProcessor] = ()  # Further cuts of the distribution, which need no earlier tokens.
    rules: Mapping[str, Any] = field(default_factory=dict)  # Settings for `generate`, so for `sample_plainly` alone.


@dataclass(frozen=True)
class Wish:
    """One sample to draw."""

    prompt: tuple[int, ...]
    seed: tuple[int, ...]
    limit: int  # New tokens, with the terminator.


def draw(logits: Tensor, streams: Sequence[np.random.RandomState], sampling: Sampling) -> Tensor:
    """A token for each row of `logits` [rows, vocabulary], from that row's stream of random numbers.

    The token whose probability over an exponential number is largest is an exact draw, and rounding changes it only
    in a near tie. One number against the cumulative sum would not do: rounding shifts that by more than a rare token's
    width. Drawing a block of the vocabulary and then a token in it needs hundreds of numbers, not one for every token.
    """
    tokens = _draw(logits, streams, sampling)
    _checked(tokens.tolist())
    return tokens


def _draw(logits: Tensor, streams: Sequence[np.random.RandomState], sampling: Sampling) -> Tensor:
    """-1 for a row that is not finite. Nothing here waits for a GPU."""
    if not sampling.temperature:
        best, tokens = logits.max(-1)
        return tokens.where(best.isfinite(), -1)
    logits = logits.float() if sampling.temperature == 1 else logits.float() / sampling.temperature
    if sampling.top_k:
        logits = TopKLogitsWarper(sampling.top_k)(None, logits)
    if sampling.top_p < 1:
        logits = _nucleus(logits, sampling.top_p)
    for cut in sampling.filters:
        logits = cut(None, logits)
    rows, words = logits.shape
    side = math.isqrt(words - 1) + 1
    blocks = F.pad(logits.softmax(-1), (0, side * side - words)).view(rows, side, side)
    masses = blocks.sum(-1)
    noise = np.stack([stream.standard_exponential((2, side)) for stream in streams], dtype=np.float32)
    first, second = sent(noise, logits.device).unbind(1)
    block = (masses / first).argmax(-1)
    tokens = block * side + (blocks[torch.arange(rows, device=block.device), block] / second).argmax(-1)
    return tokens.where(masses.isfinite().all(-1), -1)


def _nucleus(logits: Tensor, top_p: float) -> Tensor:
    """On a CPU, torch's sort of a row takes as long as a small model's forward pass. NumPy's leaves the indices out."""
    if not logits.is_cpu:
        return TopPLogitsWarper(top_p)(None, logits)
    rising = torch.from_numpy(np.sort(logits.detach().contiguous().numpy()))
    cut = (rising.softmax(-1).cumsum(-1)[:, :-1] <= 1 - top_p).sum(-1, keepdim=True)
    least = rising.gather(-1, cut)
    tied = logits == least  # The first of these go too, if the cut falls among them.
    return logits.masked_fill(
        (logits < least) | tied & (tied.cumsum(-1) <= cut - torch.searchsorted(rising, least)), -torch.inf
    )


def _checked(tokens: list[int]) -> list[int]:
    if min(tokens) < 0:
        raise RunFailed("The model's probabilities are not finite. Lower train.lr; in fp16, use hw.precision=fp32.")
    return tokens


@torch.no_grad()
@without_cudnn()
def sample_sharing(
    model: PreTrainedModel,
    wishes: Sequence[Wish],
    sampling: Sampling,
    watch: Watch | None = None,
    room: float = math.inf,
) -> list[list[int]]:
    """A prompt is read once, a sample that has ended costs nothing more, and a waiting one takes its place.

    The cache and the logits stay within `room` bytes, if one prompt's samples fit in that. A model that cannot be
    served so is sampled plainly, as is a prompt with an image.
    """
    seeing = [is_code(min(wish.prompt)) for wish in wishes]
    if any(seeing) and not all(seeing):
        return _sample_apart(model, wishes, seeing, sampling, watch, room)
    batch = None if any(seeing) else _live_batch(model, wishes, sampling)
    if batch is None:
        return sample_in_batches(model, wishes, sampling, watch, room)
    queue, samples = Queue(batch, [(wish.prompt, wish.limit) for wish in wishes], room), [list[int]() for _ in wishes]
    live: list[int] = []
    streams: dict[int, np.random.RandomState] = {}
    parts: list[Tensor] = []  # The logits of the live rows.
    penalty = _Penalty(sampling.repetition_penalty)
    while live or queue:
        groups, joining = queue.admit()
        if groups:
            parts.append(batch.add(groups, room))
            streams |= {index: np.random.RandomState(list(wishes[index].seed)) for index in joining}
            penalty.add([wishes[index].prompt for index in joining], parts[-1])
            live += joining
        logits = penalty(torch.cat(parts) if len(parts) > 1 else parts[0])
        tokens, going = _checked(_draw(logits, [streams[index] for index in live], sampling).tolist()), []
        logits, parts = None, []
        for row, (index, token) in enumerate(zip(live, tokens, strict=True)):
            samples[index].append(token)
            over = token in sampling.stop_ids or len(samples[index]) >= wishes[index].limit
            if (watch and watch(index, samples[index], over)) or over:
                del streams[index]
            else:
                going.append(row)
        order = batch.keep(going) if len(going) < len(live) else going
        live, tokens = [live[row] for row in order], [tokens[row] for row in order]
        penalty.go_on(order, tokens)
        if live:
            parts.append(batch.step(tokens))
    return samples


def _sample_apart(
    model: PreTrainedModel,
    wishes: Sequence[Wish],
    kinds: list[bool],
    sampling: Sampling,
    watch: Watch | None,
    room: float,
) -> list[list[int]]:
    """The wishes of one kind, and then those of the other."""
    samples: dict[int, list[int]] = {}

    def told(own: list[int], row: int, ids: list[int], over: bool) -> bool:
        return bool(watch and watch(own[row], ids, over))

    for kind in (False, True):
        own = [index for index in range(len(wishes)) if kinds[index] == kind]
        drawn = sample_sharing(model, [wishes[index] for index in own], sampling, functools.partial(told, own), room)
        samples |= dict(zip(own, drawn, strict=True))
    return [samples[index] for index in range(len(wishes))]


def _live_batch(model: PreTrainedModel, wishes: Sequence[Wish], sampling: Sampling) -> LiveBatch | None:
    if not wishes or sampling.rules or (options := live_options(model)) is None:
        return None
    try:
        return LiveBatch(model, max(len(wish.prompt) + wish.limit for wish in wishes), **options)
    except Unserved:  # Attention by chunks is served in rows that are shorter than a chunk.
        return None


class _Penalty:
    """transformers' repetition penalty, for rows of unequal length."""

    def __init__(self, factor: float) -> None:
        self.factor = factor
        self.seen: Tensor | None = None  # [rows, vocabulary]

    def add(self, prompts: list[tuple[int, ...]], logits: Tensor) -> None:
        if self.factor != 1:
            ids = sent(left_padded(prompts)[0], logits.device)
            new = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, ids, True)
            self.seen = new if self.seen is None else torch.cat([self.seen, new])

    def go_on(self, rows: list[int], tokens: list[int]) -> None:
        if self.seen is not None:
            kept, ids = sent(np.array([rows, tokens], dtype=np.int64), self.seen.device)
            self.seen = self.seen[kept].scatter_(1, ids[:, None], True)

    def __call__(self, logits: Tensor) -> Tensor:
        if self.seen is None:
            return logits
        logits = logits.float()
        return torch.where(self.seen, torch.where(logits < 0, logits * self.factor, logits / self.factor), logits)


def sample_in_batches(
    model: PreTrainedModel, wishes: Sequence[Wish], sampling: Sampling, watch: Watch | None, room: float
) -> list[list[int]]:
    """`sample_plainly`, on as many wishes at a time as fit in `room` bytes."""
    samples: list[list[int]] = [[] for _ in wishes]
    left = sorted(range(len(wishes)), key=lambda index: -len(wishes[index].prompt))
    while left:
        each = _plain_bytes(model, len(wishes[left[0]].prompt), max(wishes[index].limit for index in left))
        count = max(1, int(min(room / each, MOST_ROWS[model.device.type != "cpu"])))
        batch, left = left[:count], left[count:]
        for index, ids in zip(batch, sample_plainly(model, [wishes[index] for index in batch], sampling), strict=True):
            ends = (end for end in range(1, len(ids) + 1) if watch and watch(index, ids[:end], end == len(ids)))
            samples[index] = ids[: next(ends, len(ids))]
    return samples


def _plain_bytes(model: PreTrainedModel, prompt: int, limit: int) -> float:
    """Of one row in `generate`: its cache when the reply is at its limit, reading its prompt, and its logits."""
    config, table = model.config.get_text_config(), model.get_input_embeddings().weight
    words, hidden = table.shape

    def keys(layer: Any) -> float:
        heads = getattr(layer, "num_attention_heads", None) or 1
        return (getattr(layer, "num_key_value_heads", None) or heads) * (
            getattr(layer, "head_dim", 0) or hidden / heads
        )

    # A config whose layers differ, as Gemma 4's do, refuses to give one value for all of them.
    layers = config.per_layer_config if config.is_heterogeneous else [config] * getattr(config, "num_hidden_layers", 1)
    cached = 2 * sum(map(keys, layers)) * (prompt + limit)
    return table.element_size() * (cached + (16 * hidden + prompt) * prompt) + LOGIT_BYTES * words


@without_cudnn()
def sample_plainly(model: PreTrainedModel, wishes: Sequence[Wish], sampling: Sampling) -> list[list[int]]:
    """The same samples through `generate`, which knows every architecture's cache."""
    samples: dict[int, list[int]] = {}
    own_settings, is_unusual = model.generation_config, _is_unusual(model)
    # A row goes on until its batch ends, which must not take it past the model's last position. An unusual model may
    # count positions from the edge of a padded row. Those without attention, such as RWKV, mix up a batch's states.
    batches: dict[tuple[int, int], dict[int, Wish]] = {}
    for index, wish in enumerate(wishes):
        batches.setdefault((wish.limit, len(wish.prompt) * is_unusual), {})[index] = wish
    use_cache = not is_unusual or hasattr(model.config.get_text_config(), "num_attention_heads")
    # `generate` fills whatever it is not given from the model's own settings, such as a repetition penalty.
    model.generation_config = GenerationConfig(
        use_cache=use_cache,
        eos_token_id=list(sampling.stop_ids),
        pad_token_id=0,
        repetition_penalty=float(sampling.repetition_penalty),
        **sampling.rules,
    )
    try:
        for (limit, _), batch in batches.items():
            ids, mask = (sent(each, model.device) for each in left_padded([wish.prompt for wish in batch.values()]))
            drawing = LogitsProcessorList([_Draw(list(batch.values()), sampling)])
            output = model.generate(**prompt_inputs(model, ids, mask), max_new_tokens=limit, logits_processor=drawing)
            for index, row in zip(batch, output[:, ids.shape[1] :].tolist(), strict=True):
                end = next((place for place, token in enumerate(row) if token in sampling.stop_ids), len(row))
                samples[index] = row[: end + 1]
    finally:
        model.generation_config = own_settings
    return [samples[index] for index in range(len(wishes))]


@torch.no_grad()
def prompt_inputs(model: PreTrainedModel, ids: Tensor, mask: Tensor) -> dict[str, Any]:
    """What `generate` takes for these prompts, with the images that their codes stand for."""
    eyes = eyes_of(model)
    return eyes.generation_inputs(ids, mask) if eyes else {"input_ids": ids, "attention_mask": mask}


def _is_unusual(model: PreTrainedModel) -> bool:
    """Whether it cannot take the fast path, even if it is asked to."""
    route = route_of(model)
    return bool(obstacle(model.config) or (hasattr(model, "switchboard") and route and route.is_plain))


class _Draw(LogitsProcessor):
    """Leaves greedy decoding only the drawn token."""

    def __init__(self, wishes: Sequence[Wish], sampling: Sampling) -> None:
        self.streams, self.sampling = [np.random.RandomState(list(wish.seed)) for wish in wishes], sampling

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return torch.full_like(scores, -torch.inf).scatter_(1, draw(scores, self.streams, self.sampling)[:, None], 0.0)

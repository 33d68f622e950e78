"""A model as a benchmark questions it: with the run's template and system prompt, in batches, and through a cache."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from tqdm import tqdm

from alignment.data.reasoning import THINK, Reasoning
from alignment.data.records import Dropped, Ledger, Malformed, Record, Turn
from alignment.data.rendering import Renderer
from alignment.data.tokenizer import expects_bos
from alignment.errors import RunFailed, UserError
from alignment.judging.scorers import batches_by_length
from alignment.kept import Kept
from alignment.models import scoring
from alignment.models.loading import load_config, release_memory
from alignment.models.sampling import Sampling, Wish
from alignment.paths import cache_dir
from alignment.planning.host import ram_gib
from alignment.recipe.quantization import base_quantization
from alignment.recipe.weights_identity import digest
from alignment.results.benchmarks.protocol import Asked, Question
from alignment.results.generation import Generation
from alignment.results.policy import Policy
from alignment.results.sampling import sample_watched
from alignment.training.reference import reference_folder

_MOST_ROWS = 256
_SCORED_TOKENS = 4096
_TOO_LONG = "One question does not fit in memory. Lower eval.task_max_tokens."


class Examinee:
    """The weights are loaded only for what the cache lacks."""

    def __init__(self, policy: Policy, title: str) -> None:
        self.policy, self.chat, self.tokenizer, self.title = policy, policy.chat, policy.chat.tokenizer, title
        self.system = None if self.chat.raw else policy.recipe.data.system
        self.counts: Counter[str] = Counter()  # Of replies, and of those that were cut off or had their prompts cut.
        self._renderer = Renderer(self.chat, keep_markers=True, ledger=Ledger(skip_malformed=False))
        self._reasoning = Reasoning(self._renderer.template)
        self._bos = [self.tokenizer.bos_token_id] if expects_bos(self.tokenizer) else []

    @functools.cached_property
    def positions(self) -> int:
        config = load_config(self.policy.recipe, self.policy.origin).get_text_config()
        return getattr(config, "max_position_embeddings", None) or 1 << 30

    @functools.cached_property
    def _kept(self) -> Kept:
        policy = self.policy
        quantization = base_quantization(policy.recipe, policy.origin, policy.plan.precision)
        name = reference_folder(policy.origin.identity(), quantization, len(self.tokenizer), policy.plan).name
        return Kept(cache_dir("benchmarks") / f"{name}.jsonl")

    def render(self, turns: list[Turn]) -> str:
        """As training rendered a prompt."""
        if self.system is not None and turns[0]["role"] != "system":
            turns = [{"role": "system", "content": self.system}, *turns]
        try:
            return self._renderer.render(self._renderer.adapt(Record(turns, []))[0], None, generation=True)
        except (Malformed, Dropped) as error:
            raise UserError(f"The chat template cannot ask its questions: {error}. Choose another task.") from None

    def encode(self, text: str, templated: bool = True) -> list[int]:
        """A template writes its own BOS."""
        ids = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return ids if (templated and not self.chat.raw) or ids[:1] == self._bos else self._bos + ids

    def answer(self, questions: list[Question]) -> list[str]:
        asked = [Asked(self.render(q.turns), q.limit, (), (("temperature", q.temperature),), q.seed) for q in questions]
        return self.replies(asked)

    def replies(self, asked: Sequence[Asked]) -> list[str]:
        """Without reasoning, which no benchmark marks."""
        generations = {draw: self._generation(dict(draw)) for draw in dict.fromkeys(each.draw for each in asked)}
        keys, missing = [], {}
        for each in asked:
            wish, generation = self._wish(each), generations[each.draw]
            how = [generation.temperature, generation.settings, self.chat.stop_ids, each.until]
            keys.append(key := digest([wish.prompt, wish.seed, wish.limit, how]))
            if key not in self._kept.known:
                missing[key] = each, wish
        with self._bar(len(set(keys)), len(missing)) as bar:
            for draw, generation in generations.items():
                if alike := {key: work for key, work in missing.items() if work[0].draw == draw}:
                    self._generate(alike, generation.sampling(self.chat.stop_ids), bar)
        texts = []
        for each, key in zip(asked, keys, strict=True):
            text, ended = self._read(each, self._kept.known[key])
            self.counts.update(replies=1, unfinished=not ended)
            texts.append(text)
        return texts

    def _generation(self, draw: dict[str, Any]) -> Generation:
        """As in `generate`, the model's own settings hold where the benchmark names none."""
        own = self.policy.own_generation()
        uncut = {"top_k": 0} if own.temperature else {}
        return Generation.of(uncut | own.settings | draw | {"do_sample": bool(draw.get("temperature"))})

    def _wish(self, asked: Asked) -> Wish:
        ids, limit = self.encode(asked.prompt), self.policy.recipe.eval.task_max_tokens or asked.limit
        room = self.positions - limit if limit < self.positions else self.positions // 2
        self.counts["shortened"] += len(ids) > room
        ids = ids[-room:]
        return Wish(tuple(ids), (asked.seed,), min(limit, self.positions - len(ids)))

    def _read(self, asked: Asked, ids: list[int]) -> tuple[str, bool]:
        """The reply, and whether it has come to an end."""
        stopped = ids[-1] in self.chat.stop_ids
        words = ids[:-1] if stopped else ids
        text, tags = self.chat.parted_reply(words), self._reasoning.tags
        if text is None:
            text = self.tokenizer.decode(words, skip_special_tokens=True)
        if tags and asked.prompt.rstrip().endswith(tags.opening) and not text.startswith(THINK.opening):
            text = tags.before + text
        text = self._reasoning.parted({"role": "assistant", "content": text})["content"]
        end = min((text.find(stop) for stop in asked.until if stop and stop in text), default=None)
        return text[:end], stopped or end is not None

    def _generate(self, work: dict[str, tuple[Asked, Wish]], sampling: Sampling, bar: tqdm) -> None:
        keys, wishes = list(work), [wish for _, wish in work.values()]

        def watch(row: int, ids: list[int], over: bool) -> bool:
            asked = work[keys[row]][0]
            if not over and asked.until:
                # A character is at most four tokens.
                tail = self.tokenizer.decode(ids[-4 * max(map(len, asked.until)) - 1 :], skip_special_tokens=True)
                over = any(stop in tail for stop in asked.until) and self._read(asked, ids)[1]
            if over:
                self._kept.add({keys[row]: ids})
                bar.update()
            return over

        room = self._spare_bytes()
        try:
            with self.policy.autocast():
                sample_watched(self.policy.model, wishes, sampling, watch, room)
        except torch.OutOfMemoryError:
            raise RunFailed(_TOO_LONG) from None
        release_memory()

    def _spare_bytes(self) -> int:
        model = self.policy.model
        if model.device.type == "cuda":
            devices = {each.device for each in model.parameters() if each.is_cuda}
            return max(1, min(torch.cuda.mem_get_info(device)[0] for device in devices) * 2 // 3)
        return max(1, int(ram_gib() * 2**30 - model.get_memory_footprint()) // 3)

    def likelihoods(self, pairs: Sequence[tuple[list[int], list[int]]]) -> list[tuple[float, bool]]:
        """Each continuation's log-probability after its context, and whether greedy decoding would write it."""
        answers = []
        for context, continuation in pairs:
            room = self.positions - len(continuation)
            if room < 1 or not continuation:
                raise UserError(f"One answer has {len(continuation):,} tokens, which this model cannot score.")
            self.counts["shortened"] += len(context) > room
            answers.append(scoring.Answer.after(context[-room:], continuation))
        missing = {each.key: each for each in answers if each.key not in self._kept.known}

        def run(keys: list[str]) -> None:
            model = self.policy.model
            scores = scoring.likelihoods(model, [missing[key] for key in keys], model.device)
            if not all(math.isfinite(value) for value, _ in scores):
                raise RunFailed("The model's probabilities are not finite. In fp16, use hw.precision=fp32.")
            self._kept.add(dict(zip(keys, scores, strict=True)))
            bar.update(len(keys))

        with self._bar(len({each.key for each in answers}), len(missing)) as bar:
            self._in_batches({key: len(each.ids) for key, each in missing.items()}, _SCORED_TOKENS, run)
        return [tuple(self._kept.known[each.key]) for each in answers]

    def _in_batches(self, sizes: dict[str, int], budget: int, run: Callable[[list[str]], None]) -> None:
        """Running out of memory halves the batches, and loses only what was not yet kept."""
        while keys := [key for key in sizes if key not in self._kept.known]:
            for batch in batches_by_length([max(sizes[key], budget // _MOST_ROWS) for key in keys], budget):
                try:
                    with self.policy.autocast():
                        run([keys[index] for index in batch])
                except torch.OutOfMemoryError:
                    if len(batch) == 1:
                        raise RunFailed(_TOO_LONG) from None
                    budget = len(batch) * sizes[keys[batch[0]]] // 2
                    break
            release_memory()

    def _bar(self, total: int, missing: int) -> tqdm:
        """Without a time left, since the replies of a batch begin together and end one by one."""
        form = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}]"
        return tqdm(total=total, initial=total - missing, desc=self.title, bar_format=form, delay=20, leave=False)

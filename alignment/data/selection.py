"""Which examples train, how often, and which are held out. Only a few numbers per example are kept in memory."""

import hashlib
import itertools
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from alignment.data import image_groups
from alignment.data.examples import Example
from alignment.data.records import Ledger
from alignment.recipe.schema import Recipe
from alignment.specs import Rows


def _hash(*parts: bytes) -> int:
    digest = hashlib.blake2b(digest_size=8)
    for part in parts:
        digest.update(len(part).to_bytes(4) + part)
    return int.from_bytes(digest.digest())


def without_twins(examples: Iterable[Example], recipe: Recipe, ledger: Ledger) -> Iterator[Example]:
    """KTO takes a pair apart before it is cut to length. Sides that then read the same would carry both labels."""
    if recipe.stage_spec.rows != Rows.LABELLED or "identical" in recipe.data.keep:
        yield from examples
        return
    for rows, group in itertools.groupby(examples, key=lambda example: example.record.rows):
        sides = list(group)
        for side in sides:
            if any(side.ids == other.ids and side.record.label != other.record.label for other in sides):
                ledger.drop(
                    rows, "identical after truncation" if side.truncated else "identical answers", side.record.where
                )
            else:
                yield side


@dataclass
class Catalog:
    """The examples accepted so far, in order."""

    recipe: Recipe
    ledger: Ledger
    rows: list[tuple[int, ...]] = field(default_factory=list)
    topics: array = field(default_factory=lambda: array("Q"))
    sources: array = field(default_factory=lambda: array("l"))
    marked: array = field(default_factory=lambda: array("b"))
    own_eval: array = field(default_factory=lambda: array("b"))
    labels: array = field(default_factory=lambda: array("b"))
    truncated: array = field(default_factory=lambda: array("b"))
    lengths: array = field(default_factory=lambda: array("q"))
    contradictions: int = 0
    first_contradiction: str | None = None
    _seen: set[int] = field(default_factory=set)
    images: image_groups.Shown = field(default_factory=dict)

    def accept(self, example: Example, source: int, own_eval: bool) -> bool:
        """Enter the example, unless it repeats an earlier one."""
        record, rows = example.record, self.recipe.stage_spec.rows
        ids = [array("q", part).tobytes() for part in example.ids]
        label = rows == Rows.LABELLED and bool(record.label)
        # A weighted source stands alone: its rows must not give way to copies that have another weight.
        mix = self.recipe.data.mix
        scope = repr((own_eval, record.held, source if mix and mix[source].weight != 1 else None)).encode()
        key = _hash(scope, bytes([label]), *ids)
        if key in self._seen and "duplicates" not in self.recipe.data.keep:
            self.ledger.drop(record.rows, "duplicate", record.where)
            return False
        if rows != Rows.CONVERSATIONS:
            opposite = _hash(scope, bytes([rows == Rows.LABELLED and not label]), ids[0], *ids[:0:-1])
            if opposite in self._seen and opposite != key:
                self.contradictions += 1
                self.first_contradiction = self.first_contradiction or record.where
        self._seen.add(key)
        if marks := record.marks:
            self.images[len(self.rows)] = tuple(mark.code for mark in marks)
        self.rows.append(record.rows)
        self.topics.append(_hash(str(self.recipe.train.seed).encode(), record.topic.encode()))
        self.sources.append(source)
        self.own_eval.append(own_eval)
        self.marked.append(record.held)
        self.labels.append(label)
        self.truncated.append(example.truncated)
        self.lengths.extend(example.lengths)
        return True

    def held_out(self, with_own_eval: set[int]) -> np.ndarray:
        """Which examples are for evaluation: a source's own held-out rows, and otherwise whole prompts or images."""
        data = self.recipe.data
        topics, own = np.array(self.topics), np.array(self.own_eval, dtype=bool)
        sources, marked = np.array(self.sources), np.array(self.marked, dtype=bool)
        # A file of nothing but test rows was named in order to be trained on.
        own |= marked & np.isin(sources, sources[~marked & ~own])
        free = ~np.isin(sources, [*with_own_eval, *np.unique(sources[own])])
        if shared := int(np.isin(topics[own], topics[~own & ~free]).sum()):
            self.ledger.note("A prompt of the source's own held-out split also opens a training row", shared)
        for example, code in image_groups.groups(self.images, self.topics).items():
            topics[example] = _hash(str(self.recipe.train.seed).encode(), str(code).encode())
        wanted = data.eval_rows
        if wanted is not None and wanted > free.sum() // 2 > 0:
            self.ledger.note(f"data.eval_rows={wanted} is more than half of the rows, so half are held out")
            wanted = free.sum() // 2
        if wanted is None:
            wanted = max(1, round(data.eval_fraction * free.sum())) if data.eval_fraction else 0
        # In a mixture, a prompt that one source holds out must not be trained on through another.
        held = own | (free & np.isin(topics, topics[own]))
        if wanted and free.any():
            chosen = choose_topics(topics[free & ~held & ~np.isin(topics, topics[~free])].tolist(), wanted)
            if not chosen:
                self.ledger.note("Nothing is held out, because every row opens with the same prompt")
            held |= np.isin(topics, np.array(chosen, dtype=np.uint64))
        trained = {code for example, codes in self.images.items() if not held[example] for code in codes}
        if seen := {self.rows[at] for at, codes in self.images.items() if held[at] and not trained.isdisjoint(codes)}:
            self.ledger.note("An image of a held-out row is also in a training row", len(seen))
        return held

    def marked_or_all(self) -> np.ndarray:
        """The examples that a `split` column holds out, and all of a source that has no such rows."""
        sources, marked = np.array(self.sources), np.array(self.marked, dtype=bool)
        return marked | ~np.isin(sources, sources[marked])

    def copies(self, held: np.ndarray, weights: list[float]) -> np.ndarray:
        """How often each example is written. A weight's fraction picks a seeded share of the source's rows."""
        copies = np.ones(len(held), dtype=np.int64)
        for source, weight in enumerate(weights):
            if weight != 1:
                own = np.flatnonzero((np.array(self.sources) == source) & ~held)
                _, row = np.unique([self.rows[index][0] for index in own], return_inverse=True)
                count = row.max(initial=-1) + 1
                rank = np.random.default_rng([abs(self.recipe.train.seed), source]).permutation(count)
                copies[own] = int(weight) + (rank[row] < round(weight % 1 * count))
        for index in np.flatnonzero(copies == 0):
            self.ledger.drop(self.rows[index], "left out by weight")
        return copies


def choose_topics(topics: list[int], wanted: int) -> list[int]:
    """Whole prompts with about `wanted` examples in all, and never every prompt.

    They are taken in the order of their seeded hashes, so the choice does not depend on the order of the rows,
    and the stages that share a file hold out nearly the same prompts.
    """
    sizes = Counter(topics)
    chosen: list[int] = []
    for topic in sorted(sizes):
        if sizes[topic] <= wanted and len(chosen) < len(sizes) - 1:
            chosen.append(topic)
            wanted -= sizes[topic]
    if not chosen and len(sizes) > 1:
        chosen.append(min(sorted(sizes), key=sizes.__getitem__))
    return chosen

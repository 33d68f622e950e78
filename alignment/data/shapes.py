"""Turn a table's rows, whatever their shape, into records."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NoReturn

from alignment.data import gold, image_rows, labels, turns
from alignment.data.advice import override
from alignment.data.columns import recognise, recognise_prompts
from alignment.data.contests import BranchReader, ContestReader
from alignment.data.encoded_images import without_encoded
from alignment.data.image_files import ImageReader
from alignment.data.layout import Layout
from alignment.data.names import is_known, negates, polarity
from alignment.data.records import HELD_OUT, Dropped, Ledger, Malformed, Record, Row, Turn, Unclear, check_size
from alignment.data.rows import RowReader
from alignment.data.sample import Sample
from alignment.data.single_answers import SingleReader
from alignment.data.table_images import TableImages
from alignment.data.values import normal, value_at
from alignment.errors import UserError
from alignment.recipe.data_schema import Data, Source
from alignment.recipe.image_schema import Images
from alignment.specs import STAGES, Rows

SAMPLE_ROWS = 200
_SAMPLE_IMAGE_BYTES = 32_000_000  # Fewer rows are sampled where they hold this much of images.
_SURVEYED_ROWS = 20_000  # Read on after an error, so that its advice fits the file and not only one row.
_LISTED_KEYS = 12
_MOST_COLUMNS = 1000  # Rows that each bring new keys must not each cost a new recognition.
_READERS: dict[str, type[RowReader]] = {"single": SingleReader, "contest": ContestReader, "branches": BranchReader}


class TableReader:
    """Reads the rows of one table. `raw` leaves transcripts as text. By default, only images' headers are read."""

    def __init__(
        self, source: Source, stage: str, raw: bool, ledger: Ledger, images: ImageReader | None = None
    ) -> None:
        self.images = TableImages(source, stage, images or ImageReader(Images()))
        self._source, self._stage, self._raw, self._ledger = source, stage, raw, ledger
        self._labels = labels.LabelReader(source.labels)
        self._names: dict[str, str] = {}  # Each column's first spelling, which later rows need not keep to.
        self._spellings: set[str] = set()
        self._recognised: set[str] = set()
        self._prompt_columns: set[str] = set()
        self._sample: list[dict[str, Any]] = []
        self._online, self._imitates = STAGES[stage].is_online, STAGES[stage].rows == Rows.CONVERSATIONS
        self._reader: RowReader | None = None
        self.layout: Layout | None = None

    def records(self, rows: Iterator[Row]) -> Iterator[Record]:
        rest, sound = itertools.chain(self._sampled(rows), rows), False
        for row in rest:
            place = (self._ledger.enter(),)
            try:
                records = self._read(row)
            except Dropped as reason:
                self._ledger.drop(place, str(reason), row.where)
            except Malformed as cause:
                if not (sound or self._ledger.skips_malformed or self._any_is_sound(rest)):
                    raise UserError(f"{row.where}: {cause}. No other row can be read either.") from None
                self._ledger.malformed(place, row.where, str(cause))
            except Unclear as cause:
                self._stop(row, cause, rest)
            else:
                assert self._reader is not None
                sound, split = True, self._reader.parts.get(row.values, "split")
                held = split is not None and normal(str(split)).startswith(HELD_OUT)
                columns = {name: value for name, value in row.values.items() if name not in self._prompt_columns}
                if named := self._source.columns.completion if self._online else None:
                    columns[gold.STORED] = gold.as_turn(value_at(row.values, named))
                for record in records:
                    record.rows, record.where, record.held, record.columns = place, row.where, held, columns
                    yield record
        if self._reader and (unread := list(self._reader.unread)):
            listing = ", ".join(key[:40] for key in unread[:_LISTED_KEYS]) + ", ..." * (len(unread) > _LISTED_KEYS)
            self._ledger.note(f"Parts of turns that are not used: {listing}")
        if self.layout:
            try:
                self.images.account(self.layout, Sample(list(self._names.values()), self._sample), self._ledger)
            except Unclear as cause:
                self._stop(row, cause, rest)

    def _sampled(self, rows: Iterator[Row]) -> list[Row]:
        """The first rows, which are entered in the sample."""
        head, images = [], 0
        for row in itertools.islice(rows, SAMPLE_ROWS):
            head.append(row)
            with contextlib.suppress(Malformed):
                images += _checked(row)
                self._sample.append(self._respell(self.images.columns.take(row)[1]))
            if images > _SAMPLE_IMAGE_BYTES:
                break
        return head

    def _read(self, row: Row) -> list[Record]:
        encoded = _checked(row)
        records, cells = self._understood(row)
        if encoded:
            image_rows.check_length(records)
        has_images = self.images.place(row, cells, records, lambda: self._conversation(row))
        if has_images or (encoded and not self._online):  # The row's other columns stay with its records.
            row.values = without_encoded(row.values)
        return records

    def _understood(self, row: Row) -> tuple[list[Record], dict[str, Any]]:
        """Its records, still without their images, and its cells of images."""
        cells, values = self.images.columns.take(row)
        known, row.values = len(self._names), self._respell(values)
        if self.layout is None:
            self._recognise(row)
        elif len(self._names) > known:  # A column may first appear far into a file.
            late = [name for name in row.values if name not in self._recognised]
            if any(is_known(name) or (polarity(name) and known < _MOST_COLUMNS) for name in late):
                self._recognise(row)
            else:
                self.layout.unused += late if known < _MOST_COLUMNS else []
                self._recognised.update(late)
        assert self._reader is not None and self.layout is not None
        for name in self.layout.verdicts:
            if "bad" in (labels.usual_thumb(vote, negates(name)) for vote in labels.votes(value_at(row.values, name))):
                raise Unclear(
                    f"'{name}' seems to say that this answer is bad. To train on the good answers only, add "
                    f"{override('columns.label', name)}; to train on all, {override('columns.label', '')}."
                )
        return self._reader.read(row.values, row.flat), cells

    def _conversation(self, row: Row) -> list[Turn]:
        """All the turns of a row, some of which may come after its last rated or trained answer."""
        assert self._reader is not None
        parts = self._reader.parts
        return parts.finish(row.values, parts.history(parts.get(row.values, "messages")), []).prompt

    def _survey(self, rows: Iterator[Row]) -> Iterator[bool]:
        """For each further row, whether it is well formed. No image is loaded, let alone fetched, for that."""
        for row in itertools.islice(rows, _SURVEYED_ROWS):
            try:
                _checked(row)
                self._understood(row)
            except (Malformed, Dropped, Unclear) as fault:
                yield not isinstance(fault, Malformed)
            else:
                yield True

    def _any_is_sound(self, rows: Iterator[Row]) -> bool:
        """Whether skipping would leave anything."""
        return any(self._survey(rows))

    def _stop(self, row: Row, cause: Unclear, rest: Iterator[Row]) -> NoReturn:
        more = ""
        if isinstance(cause, labels.UnknownLabel):
            sum(self._survey(rest))
            if self._imitates and self.layout and self.layout.shape == "single":
                more = f" To train on every answer, whatever its label, add {override('columns.label', '')}."
        if not isinstance(self._source, Data) and "data." in str(cause):
            more += " In data.mix, these keys go into the source's own entry, without the leading `data`."
        raise UserError(f"{row.where}: {cause}{more}") from None

    def _respell(self, values: dict[str, Any]) -> dict[str, Any]:
        if values.keys() <= self._spellings:
            return values
        respelt: dict[str, Any] = {}
        for name, value in values.items():
            first = self._names.setdefault(normal(name), name)
            if first != name and first in values:  # Two columns of one row, such as id and _id.
                first = self._names.setdefault(name + "\0", name)
            self._spellings.add(first)
            respelt[first] = value
        return respelt

    def _recognise(self, row: Row) -> None:
        names, columns = list(self._names.values()), dataclasses.replace(self._source.columns, images=None)
        rows = [*self._sample, row.values] if self.layout or not self._sample else self._sample
        if self._online:
            layout = recognise_prompts(names, rows, columns)
        else:
            layout = recognise(names, rows, columns, judged=not self._imitates)
        if self.layout and (self.layout.shape, "label" in self.layout.roles) != (layout.shape, "label" in layout.roles):
            raise Unclear(f"the rows change from {self.layout.describe()} to {layout.describe()}. Split the file.")
        sample = Sample(names, rows)
        kind = RowReader if self._online else _READERS.get(layout.shape, RowReader)
        reader = kind(layout, sample, self._source, self._stage, self._raw, self._ledger, self._labels)
        reader.unread = self._reader.unread if self._reader else {}
        if layout.shape in ("pair", "contest") and not layout.roles.keys() & {"prompt", "messages"}:
            self._check_prompt_is_implicit(layout, sample, row.flat)
        self.layout, self._reader, self._recognised = layout, reader, set(names)
        self._prompt_columns = layout.prompt_columns()
        for note in [] if self._online else layout.notes:
            self._ledger.note(note)

    def _check_prompt_is_implicit(self, layout: Layout, sample: Sample, flat: bool) -> None:
        """Answers often open with the same word, which must not pass for a prompt whose column went unrecognised."""
        names, holding = layout.answer_columns(), []
        trial = RowReader(layout, sample, self._source, self._stage, self._raw, Ledger(True), self._labels)
        for values in sample.rows:
            try:
                holding.append(bool(trial.parts.split([], trial.answers(trial.cells.decoded(values, flat)))[0]))
            except (Malformed, Dropped):
                continue
        bare = [
            row
            for row in sample.rows
            if isinstance(first := value_at(row, names[0]), str) and not turns.has_speakers(first)
        ]
        other_text = any(isinstance(value_at(row, name), str) for row in bare for name in layout.unused)
        if sum(holding) < 0.9 * len(holding):
            raise Unclear(
                f"no column holds the prompt, and {' and '.join(names)} do not repeat one. "
                f"The columns are {', '.join(sample.names)}. Add data.columns.prompt=NAME."
            )
        if other_text and self._source.columns.prompt is None:
            raise Unclear(
                f"no column is known to hold the prompt. If one of {', '.join(layout.unused)} does, add "
                f"data.columns.prompt=NAME; if {' and '.join(names)} each begin with it, data.columns.prompt=''."
            )


def _checked(row: Row) -> int:
    """How much of a readable row within the limits is images."""
    if row.fault:
        raise Malformed(row.fault)
    return check_size(row.values)

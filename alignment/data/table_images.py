"""The images of one table: finds each row's, has them placed, and accounts for those that are not read."""

from collections.abc import Callable
from typing import Any

from alignment.data import image_rows
from alignment.data.advice import override
from alignment.data.image_columns import ImageColumns, passed_over
from alignment.data.image_files import ImageReader
from alignment.data.layout import Layout
from alignment.data.records import Ledger, Malformed, Record, Row, Turn, Unclear
from alignment.data.sample import Sample
from alignment.data.values import normal
from alignment.recipe.data_schema import Source
from alignment.specs import STAGES

_WITHOUT = override("columns.images", "")


class TableImages:
    def __init__(self, source: Source, stage: str, reader: ImageReader) -> None:
        self._folder, self._stage, self._reader = source.image_dir, stage, reader
        self.columns = ImageColumns(source.columns)
        self.any_placed = False

    def place(self, row: Row, cells: dict[str, Any], records: list[Record], whole: Callable[[], list[Turn]]) -> bool:
        """Whether the row has images. `cells` are those that `columns.take` took out of it."""
        columns = self.columns
        listed = columns.sources(cells) if cells else []
        has_images = image_rows.inspect(records, row.values, bool(listed))
        if has_images and STAGES[self._stage].is_online:
            cure = f" To leave them out, add {_WITHOUT}." if listed else ""
            raise Unclear(
                f"it has an image, and {self._stage} takes text only. sft, reward, dpo and kto take images.{cure}"
            )
        has_column = bool(columns.found) or columns.is_expected
        if not records or not (has_images or has_column):
            return False
        placer = image_rows.Placer(
            listed if has_column else None, lambda source: self._reader.mark(source, row.origin, self._folder)
        )
        try:
            placer.place(records, whole)
        except Malformed as cause:
            if not columns.found:
                columns.check_found()
            if listed and not (self.any_placed or columns.is_named):  # The column may hold something else.
                raise Malformed(f"{cause} (if that column is not of images, add {_WITHOUT})") from None
            raise
        self.any_placed |= has_images
        return has_images

    def account(self, layout: Layout, sample: Sample, ledger: Ledger) -> None:
        """Once the whole table has been read."""
        self.columns.check_found()
        for name, is_filled in self.columns.found.items():
            if is_filled:
                layout.roles.setdefault("images", []).append(name)
                layout.unused = [other for other in layout.unused if normal(other) != normal(name)]
            else:
                ledger.note(f"'{name}' is empty in every row, so no image is read from it")
        if not (self.any_placed or self.columns.is_named or STAGES[self._stage].is_online):
            for name in passed_over(layout.unused, sample)[:1]:
                cure = override("columns.images", name)
                ledger.note(f"'{name}' seems to hold images, and is not read; {cure} reads it")

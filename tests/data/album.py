"""Three drawn images in a folder, and a short way from rows that name them to what the model would be shown."""

import base64
import contextlib
import io
import itertools
import json

from alignment.data.image_files import ImageReader
from alignment.data.image_marks import Mark, code_of, split
from alignment.data.image_store import ImageWriter
from alignment.data.pairing import for_stage
from alignment.data.records import Ledger
from alignment.data.shapes import TableReader
from alignment.data.sources import resolve
from alignment.recipe.data_schema import Data
from alignment.recipe.image_schema import Images
from tests.vision import SIZES, draw


def saved(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


FILES = {name: saved(draw(place, SIZES[place])) for place, name in enumerate("abc")}
BASE64 = {name: base64.b64encode(content).decode() for name, content in FILES.items()}
URLS = {name: f"data:image/png;base64,{text}" for name, text in BASE64.items()}
PAIR = {"prompt": "Q", "chosen": "yes", "rejected": "no"}


def chat(*contents):
    return [{"role": ("user", "assistant")[place % 2], "content": each} for place, each in enumerate(contents)]


def text(words):
    return {"type": "text", "text": words}


class Album:
    """a.png, b.png and c.png."""

    def __init__(self, folder):
        self.folder, self._numbers = folder, itertools.count()
        self._names = {code_of(content): name for name, content in FILES.items()}
        for name, content in FILES.items():
            (folder / f"{name}.png").write_bytes(content)

    def write(self, rows, name="rows.jsonl"):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return self.folder / name

    def records(self, rows, stage="dpo", images=None, headers_only=False, **keys):
        """The ledger's counts are left in `counts`."""
        data, images = Data(path=str(self.write(rows) if isinstance(rows, list) else rows), **keys), images or Images()
        (store := self.folder / f".store{next(self._numbers)}").mkdir()
        ledger, writer = Ledger(data.on_error == "skip"), None if headers_only else ImageWriter(store, images)
        with contextlib.closing(ImageReader(images, writer)) as reader:
            parts = [part for part in resolve(data) if part]
            tables = (
                TableReader(data, stage, False, ledger, reader).records(table(ledger.note))
                for part in parts
                for table in part.tables
            )
            records = list(for_stage(itertools.chain.from_iterable(tables), stage, data, ledger))
        self.counts = ledger.close(record.rows for record in records)
        self.counts["notes"] += [note for part in parts for note in part.notes]
        return records

    def read(self, rows, stage="dpo", **keys):
        """Each record as its turns with | between them, where [a] is the very content of a.png."""
        return [
            self.shown(record.text or "|".join(turn["content"] for turn in record.prompt + sum(record.answers, [])))
            for record in self.records(rows, stage, **keys)
        ]

    def shown(self, content):
        pieces = split(content)
        return "".join(f"[{self._names.get(each.code, '?')}]" if isinstance(each, Mark) else each for each in pieces)

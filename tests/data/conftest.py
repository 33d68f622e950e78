"""Tiny tokenizers, and short ways from rows to records and to ids."""

import itertools
import json
from functools import cache

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from alignment.data.pairing import for_stage
from alignment.data.prepare import prepare
from alignment.data.records import Ledger
from alignment.data.shapes import TableReader
from alignment.data.sources import resolve
from alignment.data.tokenizer import make_chat
from alignment.recipe.data_schema import Data
from alignment.recipe.schema import Model, Recipe, Train

CORPUS = ["Hello there. The sky is blue.\n\nQuestion: yes or no?\n\nAnswer: yes\n\n\n  user assistant system\n"] * 9


@cache
def _trained(style):
    """`bytes` is like GPT-2's. `pieces` is like Llama 2's: it adds BOS, and its tokens run across lines."""
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    if style == "bytes":
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
        backend.decoder = decoders.Metaspace(prepend_scheme="never")
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
        alphabet = [*map(chr, range(33, 127)), *"\n▁é你"]
    special = ["<s>", "</s>", "<unk>"]
    trainer = trainers.BpeTrainer(
        vocab_size=330, initial_alphabet=alphabet, special_tokens=special, show_progress=False
    )
    backend.train_from_iterator(CORPUS, trainer)
    return backend.to_str()


@pytest.fixture(scope="session")
def new_tokenizer():
    from transformers import PreTrainedTokenizerFast

    def build(style="bytes", template=None, markers=()):
        backend = Tokenizer.from_str(_trained(style))
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>"
        )
        tokenizer.add_tokens(list(markers), special_tokens=True)
        tokenizer.chat_template = template
        return tokenizer

    return build


@pytest.fixture(scope="module", autouse=True)
def data_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("cache")
        patch.setattr("alignment.data.prepare.cache_dir", lambda kind: folder)
        yield folder


@pytest.fixture(scope="session")
def as_file(tmp_path_factory):
    """A path stays as it is; rows are saved as JSON Lines."""
    folder, numbers = tmp_path_factory.mktemp("rows"), itertools.count()

    def save(rows):
        if not isinstance(rows, list):
            return rows and str(rows)
        path = folder / f"rows{next(numbers)}.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(path)

    return save


@pytest.fixture(scope="session")
def read(as_file):
    """The records that a stage would get, and the ledger's counts."""

    def run(rows, stage="dpo", raw=False, **keys):
        data = Data(path=as_file(rows), **keys)
        ledger = Ledger(data.on_error == "skip")
        tables = (TableReader(data, stage, raw, ledger).records(t(ledger.note)) for t in resolve(data)[0].tables)
        records = list(for_stage(itertools.chain.from_iterable(tables), stage, data, ledger))
        return records, ledger.close(record.rows for record in records)

    return run


@pytest.fixture
def album(tmp_path):
    from tests.data.album import Album

    return Album(tmp_path)


@pytest.fixture(scope="session")
def texts(read):
    """Each record as the texts of its turns, followed by its label if it has one."""

    def run(rows, stage="dpo", **keys):
        return [
            (
                *(turn["content"] for turn in record.prompt + sum(record.answers, [])),
                *([] if record.label is None else [record.label]),
            )
            for record in read(rows, stage, **keys)[0]
        ]

    return run


@pytest.fixture(scope="session")
def prepared(as_file, new_tokenizer):
    """Prepared data and its chat. Nothing is held out unless asked."""

    def run(rows, stage="dpo", template="chatml", tokenizer=None, train=None, evaluating=False, **keys):
        data = Data(path=as_file(rows), **{"eval_fraction": 0, **keys})
        recipe = Recipe(stage=stage, model=Model(template=template), data=data, train=Train(**train or {}))
        chat = make_chat(recipe, new_tokenizer() if tokenizer is None else tokenizer)
        result = prepare(recipe, chat, evaluating)
        assert result.summary["read"] == result.summary["kept"] + sum(result.summary["dropped"].values())
        return result, chat

    return run

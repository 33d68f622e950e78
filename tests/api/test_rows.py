"""Rows in memory are read as the same rows in a file are."""

import datetime
import json
import shutil
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import alignment
from alignment.data.readers import read_file
from alignment.inputs import gather_inputs
from alignment.paths import cache_dir
from alignment.recipe.data_schema import Source
from alignment.running.given_rows import as_file
from tests.api.test_callbacks import At, stop
from tests.support import distance, weights_of


def stored(data):
    with as_file(data) as file:
        return [row.values for row in read_file(file, Source(), print)]


@pytest.fixture
def prepared(lab):
    def digest(stage, data, *overrides):
        if not isinstance(data, Path):
            with as_file(data) as file:
                return digest(stage, file, *overrides)
        recipe = lab.request(stage, f"data.path={data}", "train.max_length=1024", *overrides).compose()
        summary = gather_inputs(recipe).data.summary
        return {key: summary[key] for key in ("digest", "read", "kept", "dropped", "train_rows", "eval_rows")}

    return digest


def turns(number):
    name, key = (("add", "left"), ("find", "word"))[number % 2]
    call = {"type": "function", "function": {"name": name, "arguments": {key: f"{number}"}}}
    messages = [
        {"role": "user", "content": f"Qu'est-ce que {number}\u2028是?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "done"},
        {"role": "assistant", "content": "It is done."},
    ]
    return {"messages": messages, **({"system": "Be brief."} if number > 1 else {})}


RATED = [
    {"prompt": f"What is {n}?", "completion": None if n == 2 else f"It is {n}.", "label": n % 2 == 0} for n in range(6)
]


@pytest.mark.parametrize(("stage", "rows"), [("sft", [turns(n) for n in range(4)]), ("kto", RATED)])
def test_every_container_gives_the_ids_of_the_file(stage, rows, prepared, tmp_path):
    (file := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    frame = pd.DataFrame(rows)  # With NaN where a row lacks a key.
    dataset = datasets.Dataset.from_pandas(frame)
    overrides = ("model.template=chatml", "data.on_error=skip")
    expected = prepared(stage, file, *overrides)
    assert expected["kept"] >= 4
    containers = {
        "list": rows,
        "generator": (row for row in rows),
        "frame": frame,
        "renumbered": frame.set_axis(range(50, 50 + len(rows))),
        "nullable": frame.convert_dtypes(),
        "records with NaN": frame.to_dict("records"),
        "dataset": dataset,
        "formatted": dataset.with_format("numpy"),
        "streamed": dataset.to_iterable_dataset(),
        "arrays of padded objects": dataset.to_pandas(),
    }
    assert {name: prepared(stage, each, *overrides) for name, each in containers.items()} == dict.fromkeys(
        containers, expected
    )


def test_a_frame_from_a_csv_file_with_turns_as_text(prepared, tmp_path):
    chats = [[{"role": "user", "content": f"Why {n}?"}, {"role": "assistant", "content": "So."}] for n in range(4)]
    pd.DataFrame({"messages": chats}).to_csv(file := tmp_path / "rows.csv", index=False)
    expected = prepared("sft", [{"messages": chat} for chat in chats])
    assert prepared("sft", pd.read_csv(file)) == prepared("sft", file) == expected


def test_class_labels_are_their_names():
    dataset = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "label": [0, 1, 0]})
    dataset = dataset.cast_column("label", datasets.ClassLabel(names=["good", "bad"])).select([1, 2])
    assert stored(dataset) == [{"text": "b", "label": "bad"}, {"text": "c", "label": "good"}]


def test_cells_and_indexes_lose_nothing():
    row = {"n": np.int64(2**60 + 1), "x": np.float32(0.5), "yes": np.True_, "v": np.array([1.0, np.nan]), "b": b"hi"}
    row |= {"day": datetime.date(2024, 5, 6), "none": pd.NaT, "na": pd.NA, "tool": {"default": None}, 7: ("a",)}
    plain = {"n": 2**60 + 1, "x": 0.5, "yes": True, "v": [1.0, None], "b": "hi"}
    plain |= {"day": "2024-05-06", "none": None, "na": None, "tool": {"default": None}, "7": ["a"]}
    assert json.dumps(stored([row])) == json.dumps(stored(pd.DataFrame([row]))) == json.dumps([plain])
    frame = pd.DataFrame({"prompt": ["Why?"], "answer": [4], "score": [0.5]})
    for indexed in (
        frame.set_index("prompt"),
        frame.set_index(["prompt", "answer"]),
        frame.set_index("prompt", drop=False),
    ):
        assert stored(indexed) == [{"prompt": "Why?", "answer": 4, "score": 0.5}]
    assert stored(frame.set_index("prompt").rename_axis(None))[0]["index_0"] == "Why?"


_LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
_CELLS = st.recursive(_LEAVES, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=5)


@settings(max_examples=30)
@given(st.lists(st.dictionaries(st.text(), _CELLS, max_size=3), min_size=1, max_size=3))
def test_any_rows_come_back_as_they_were(rows):
    assert json.dumps(stored(rows)) == json.dumps(rows)


def test_splits_keep_their_names(prepared, rows):
    parts = {"train_sft": rows[:5], "train_prefs": rows[5:9], "test_prefs": rows[9:]}
    splits = datasets.DatasetDict({name: datasets.Dataset.from_list(part) for name, part in parts.items()})
    found = prepared("dpo", splits, "data.split=train_prefs")
    assert (found["train_rows"], found["eval_rows"]) == (4, 2)
    assert found == prepared("dpo", {"train": rows[5:9], "test": rows[9:]})


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lambda rows: [*rows[:3], "text"], r"^Row 3 of data \(counting from 0\): expected an object"),
        (lambda rows: {"train": rows, "test": [rows[0], 5]}, r"^Row 1 of data\['test'\] \(counting from 0\)"),
        (lambda rows: [rows[0], {**rows[1], "tags": {"a"}}], r"^Row 1 of data .*: it holds a set"),
        (lambda rows: [], "data has no rows"),
        (lambda rows: 5, "data is of type int"),
        (lambda rows: {"prompt": ["a"]}, "Dataset.from_dict"),
        (lambda rows: {"train": rows, "../up": rows}, "cannot be called '../up'"),
        (lambda rows: pd.DataFrame([[1, 2]], columns=["a", "a"]), "two columns called 'a'"),
        (lambda rows: datasets.Dataset.from_list(rows).with_transform(dict), r"Apply it with .map\(\)"),
    ],
)
def test_a_fault_names_the_row(train, rows, data, message):
    with pytest.raises(alignment.UserError, match=message):
        train("dpo", data=data(rows))
    assert not list(cache_dir("rows").glob(".*")) and not Path("runs").exists()


def test_the_content_names_the_run_which_outlasts_the_cache(train, rows, tmp_path, monkeypatch):
    def stopped(data, step=1):
        with pytest.raises(alignment.Stopped) as raised:
            train("dpo", "data.eval_rows=2", data=data, callbacks=[At(step, stop)])
        return raised.value.run

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    run = stopped(rows)
    assert stopped([*rows[:-1], {**rows[-1], "chosen": "Yes!"}]).folder != run.folder
    for private in (run.folder, cache_dir("rows"), cache_dir("data")):
        assert private.stat().st_mode & 0o077 == 0
    shutil.rmtree(tmp_path / "cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "elsewhere"))
    assert stopped(pd.DataFrame(rows), step=2).folder == run.folder
    shutil.rmtree(tmp_path / "elsewhere")
    assert alignment.train("dpo", recipe=run).record()["resumes_from"].endswith("2")
    assert alignment.evaluate(run)["rows"] == 2
    assert distance(weights_of(run), weights_of(train("dpo", "data.eval_rows=2", output_dir="unbroken"))) == 0

"""Folders, globs, saved data sets and the Hub. A source's own test split never trains."""

import json
from types import SimpleNamespace
from unittest.mock import Mock

import datasets
import pytest
from huggingface_hub import HfApi, errors
from omegaconf import OmegaConf

from alignment.errors import UserError
from alignment.paths import shipped
from alignment.recipe.data_schema import Data, check_data


def pairs(count, name):
    return [{"prompt": f"{name}{i}", "chosen": "yes", "rejected": "no"} for i in range(count)]


def lay_out(folder, files):
    for name, count in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in pairs(count, name)))
    return folder


@pytest.fixture
def sizes(prepared):
    def run(path, **keys):
        result, _ = prepared(path, **keys)
        return len(result.train), len(result.eval)

    return run


SHARDS = {
    f"data/{split}-00000-of-00001.jsonl": n for n, split in enumerate(["train_sft", "train_prefs", "test_prefs"], 1)
}


@pytest.mark.parametrize(
    ("files", "keys", "expected"),
    [
        ({"a.jsonl": 2, "more/contest.jsonl": 3, ".hidden.jsonl": 9, "README.txt": 9}, {}, (5, 0)),
        ({"train.jsonl": 4, "test.jsonl": 2}, {}, (4, 2)),
        ({"pairs.jsonl": 4, "Pairs-Dev.jsonl": 2, "pairs_test.jsonl": 9}, {}, (4, 2)),
        ({"pairs.jsonl": 4, "pairsTest.jsonl": 2}, {}, (4, 2)),
        ({"train/a.jsonl": 4, "test/a.jsonl": 3}, {"eval_first_rows": 2}, (4, 2)),
        ({"a.jsonl": 4, "b.jsonl": 4}, {"first_rows": 6}, (6, 0)),
        ({"a.jsonl": 4, "b.jsonl": 2}, {"split": "a", "eval_split": "b"}, (4, 2)),
        ({"rl/a.jsonl": 4, "held/a.jsonl": 2, "x/a.jsonl": 9}, {"data_dir": "rl", "eval_data_dir": "held"}, (4, 2)),
        (SHARDS, {"split": "train_prefs"}, (2, 3)),
    ],
)
def test_folders(files, keys, expected, tmp_path, sizes):
    assert sizes(lay_out(tmp_path, files), **keys) == expected


def test_globs_and_single_files(tmp_path, sizes):
    lay_out(tmp_path, {"a_train.jsonl": 4, "a_test.jsonl": 2, "b[1].jsonl": 3})
    assert sizes(tmp_path / "a_*.jsonl") == (4, 2)
    assert sizes(tmp_path / "a_test.jsonl") == (2, 0)
    assert sizes(tmp_path / "b[1].jsonl", eval_path=str(tmp_path / "a_test.jsonl")) == (3, 2)


def test_saved_data_sets(tmp_path, sizes):
    splits = {"train": datasets.Dataset.from_list(pairs(4, "a")), "test": datasets.Dataset.from_list(pairs(2, "b"))}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "both")
    splits["train"].save_to_disk(tmp_path / "one", num_shards=2)
    datasets.load_from_disk(tmp_path / "one").map(lambda row: {"prompt": row["prompt"] + "!"})
    assert (sizes(tmp_path / "both"), sizes(tmp_path / "one")) == ((4, 2), (4, 0))


def test_a_class_label_means_its_name_not_its_number(tmp_path, texts):
    rows = datasets.Dataset.from_dict({"prompt": ["q"] * 3, "completion": ["a", "b", "c"], "label": [0, 1, -1]})
    rows = rows.cast_column("label", datasets.ClassLabel(names=["good", "bad"]))
    rows.save_to_disk(tmp_path / "saved")
    rows.to_parquet(tmp_path / "a.parquet")
    assert (
        texts(tmp_path / "saved", "kto")
        == texts(tmp_path / "a.parquet", "kto")
        == [("q", "a", True), ("q", "b", False)]
    )


@pytest.mark.parametrize(
    ("path", "keys", "message"),
    [
        ("", {}, "data.split=train_"),
        ("", {"split": "train_pref"}, "Did you mean 'train_prefs'"),
        ("", {"split": "train_sft", "eval_split": "train_sft"}, "is trained on"),
        ("data/train_sft.jsonl", {}, "There is no file.*Did you mean"),
        ("*.csv", {}, "has no data files"),
    ],
)
def test_wrong_paths_and_splits(path, keys, message, tmp_path, sizes):
    with pytest.raises(UserError, match=message):
        sizes(lay_out(tmp_path, SHARDS) / path, **keys)


def test_the_real_loader_reads_a_hub_id_at_its_commit(tmp_path, monkeypatch, prepared):
    """The Hub is played by a folder, which `datasets` reads with the same code."""
    repository = lay_out(tmp_path / "repository", SHARDS)
    load, asked = datasets.load_dataset, []

    def from_folder(path, revision, **options):
        asked.append((path, revision, options.get("streaming", False)))
        return load(str(repository), cache_dir=str(tmp_path / "cache"), **options)

    monkeypatch.setattr(datasets, "load_dataset", from_folder)
    monkeypatch.setattr(
        HfApi, "dataset_info", lambda self, repo, revision, timeout: SimpleNamespace(sha=f"{revision}0")
    )
    result, _ = prepared("owner/pairs", split="train_prefs", revision="v1")
    assert (len(result.train), len(result.eval), result.summary["revision"]) == (2, 3, "v10")
    assert {call[:2] for call in asked} == {("owner/pairs", "v10")}

    asked.clear()
    assert prepared("owner/pairs", split="train_prefs", revision="v1")[0].folder == result.folder
    subset, _ = prepared("owner/pairs", split="train_prefs", revision="v2", first_rows=1, eval_first_rows=2)
    assert (len(subset.train), len(subset.eval)) == (1, 2)
    assert all(streaming for _, _, streaming in asked)  # Neither a cached result nor a subset downloads the set.

    monkeypatch.setattr(HfApi, "dataset_info", Mock(side_effect=errors.OfflineModeIsEnabled()))
    assert prepared("owner/pairs", split="train_prefs")[0].digest == result.digest


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (errors.GatedRepoError("", response=Mock()), "is gated"),
        (errors.RepositoryNotFoundError("", response=Mock()), "Check the spelling"),
        (errors.RevisionNotFoundError("", response=Mock()), "has no revision"),
        (ConnectionError(), "cannot be reached"),
    ],
)
def test_hub_failures_are_one_line(error, message, monkeypatch, prepared):
    monkeypatch.setattr(HfApi, "dataset_info", Mock(side_effect=error))
    with pytest.raises(UserError, match=f"^owner/pairs .*{message}.*$"):
        prepared("owner/pairs")


def test_every_shipped_data_recipe_fits_the_schema():
    files = sorted((shipped("recipes") / "data").glob("*.yaml"))
    assert len(files) >= 15
    for file in files:
        values = OmegaConf.load(file)
        values.pop("about", None)  # Facts for the planner, which composing leaves out.
        data = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Data), values))
        check_data(data)
        assert data.path or data.mix, file

"""Published runs rehearse, and any run can be repeated from its recipe.yaml."""

import json
import math
import shutil
from types import SimpleNamespace

import datasets
import huggingface_hub
import pytest

from alignment.inputs import gather_inputs
from alignment.recipe import origin
from alignment.recipe.compose import Request
from alignment.recipe.groups import Groups
from alignment.recipe.overlays import load_overlay
from alignment.running import jobs
from alignment.runs import Run
from tests.support import weights_of, write_pairs

SAMPLE = ("zephyr-beta-dpo-qlora", "stack-llama-2-sft")


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if name in SAMPLE else pytest.mark.slow) for name in Groups().choices("published")],
)
def test_a_published_run_rehearses(name, lab, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)  # Any download would fail.
    overlay = load_overlay(Groups(), name)
    quick = ["eval.enabled=false"] * (name in SAMPLE)
    assert (
        jobs.train(Request(overlay.stage, [f"published={name}", "smoke=true", f"output_dir={lab.folder}", *quick])) == 0
    )
    run = Run(lab.folder)
    assert [line["step"] for line in run.metrics() if math.isfinite(line.get("loss", math.nan))] == [1, 2]
    record = run.record()
    assert (record["status"], record["method"]) == ("finished", overlay.recipe["method"])
    assert list(record["published"]) == ["id", "title", "source", "hardware", "results", "ours"]
    assert record["published"]["id"] == name
    assert not [line for line in record["deviations"] if line.startswith("override")]


def test_a_recipe_runs_again_to_the_same_weights(lab):
    first = lab.train("dpo", "method=auto", "eval.enabled=false")
    second = Run(lab.folder / "second")
    assert jobs.train(Request("dpo", [f"output_dir={second.folder}"], recipe_file=str(first.recipe_file))) == 0
    assert second.record()["experiment_id"] == first.record()["experiment_id"]
    theirs = weights_of(first)
    assert all(value.equal(theirs[name]) for name, value in weights_of(second).items())


@pytest.fixture
def hub(tmp_path, tiny, monkeypatch):
    """Folders that play the Hub, at two commits of every repository. `hub.head` is the one that main names."""
    from transformers import AutoTokenizer

    state = SimpleNamespace(head="aaa", tokenizers=[])
    for seed, commit in enumerate(("aaa", "bbb")):
        for repo in ("model", "tokenizer"):
            shutil.copytree(tiny(), tmp_path / "hub/team" / repo / commit)
        (adapter := tmp_path / "hub/team/adapter" / commit).mkdir(parents=True)
        (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "team/model"}))
        for other, repo in enumerate(("pairs", "held")):
            (folder := tmp_path / "hub/team" / repo / commit).mkdir(parents=True)
            write_pairs(folder / "train.jsonl", 5 + seed, seed=2 * seed + other)

    def at(repo, revision):
        return tmp_path / "hub" / repo / (revision or state.head)

    def download(repo, name, revision):
        if not (at(repo, revision) / name).exists():
            raise huggingface_hub.errors.RemoteEntryNotFoundError(
                "", response=SimpleNamespace(headers={}, request=None)
            )
        return at(repo, revision) / name

    def tokenizer(repo, revision, **options):
        state.tokenizers.append((repo, revision))
        return load_tokenizer(at(repo, revision))

    def dataset(path, revision, **options):
        return load_dataset(str(at(path, revision)), cache_dir=str(tmp_path / "cache"), **options)

    def move():
        state.head = "bbb"
        origin._resolve_on_hub.cache_clear()

    load_tokenizer, load_dataset, state.move = AutoTokenizer.from_pretrained, datasets.load_dataset, move
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", tokenizer)
    monkeypatch.setattr(datasets, "load_dataset", dataset)
    monkeypatch.setattr(
        huggingface_hub.HfApi,
        "dataset_info",
        lambda _, repo, revision, timeout: SimpleNamespace(sha=revision or state.head),
    )
    yield state
    origin._resolve_on_hub.cache_clear()


@pytest.mark.parametrize("model", ["team/model", "team/adapter"])
def test_a_run_keeps_its_commits_when_the_hub_moves(model, lab, hub):
    named = [
        f"model.path={model}",
        "model.tokenizer=team/tokenizer",
        "data.path=team/pairs",
        "data.eval_path=team/held",
    ]
    first = lab.opened("dpo", *named, name="first")
    record = first.record()
    assert set(record["commits"].values()) == {"aaa"}
    assert len(record["commits"]) == 4 + (model == "team/adapter")
    assert (record["origin"]["revision"], record["data"]["revision"]) == ("aaa", "aaa")
    hub.move()

    def repeating(*overrides):
        return Request("dpo", [f"output_dir={lab.folder / 'second'}", *overrides], recipe_file=str(first.recipe_file))

    second, recipe, plan = jobs.decide(repeating())
    with jobs.open_run(second, recipe, plan):
        for key in ("experiment_id", "origin", "data", "commits", "weights"):
            assert second.record()[key] == record[key], key
    assert hub.tokenizers[-1] == ("team/tokenizer", "aaa")

    first.metrics_file.write_text('{"step": 1}\n')  # So that the first command resumes, and does not start afresh.
    assert lab.opened("dpo", *named, name="first").recipe().commits == record["commits"]
    assert set(lab.opened("dpo", *named, name="today").record()["commits"].values()) == {"bbb"}

    asked = gather_inputs(repeating("data.revision=bbb").compose())
    assert (asked.origin.revision, asked.data.summary["revision"]) == ("aaa", "bbb")
    assert "datasets/team/pairs@main" not in asked.commits


def rendered(name, lab, *overrides):
    """A published recipe's training rows, on a tiny model's tokenizer."""
    overlay = load_overlay(Groups(), name)
    inputs = gather_inputs(
        Request(overlay.stage, [f"published={name}", f"model.path={lab.model}", *overrides]).compose()
    )
    return inputs.data.train, inputs.chat.tokenizer.decode


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("zephyr-beta-sft-handbook-2024", "<|system|>\n</s>\n<|user|>\nHi</s>\n<|assistant|>\nHello</s>\n"),
        ("zephyr-gemma-sft", "<s><|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello<|im_end|>\n"),
        ("stackllama-sft", "Question: Hi\n\nAnswer: Hello</s>"),
    ],
)
def test_packed_sft_trains_every_token_of_every_row_in_the_published_format(name, text, lab):
    (file := lab.folder / "twice.jsonl").write_text('{"prompt": "Hi", "completion": "Hello"}\n' * 2)
    (row,), decode = rendered(name, lab, f"data.path={file}", "data.eval_fraction=0")
    assert decode(row["input_ids"]) == 2 * text
    assert row["loss_mask"].count(0) == 1  # Where the second conversation begins.


def test_the_columns_of_shp_and_sst2_are_read_as_those_sets_mean_them(lab):
    shp = {"history": "Why?", "human_ref_A": "First", "human_ref_B": "Second", "labels": 0, "score_A": 9, "score_B": 20}
    (file := lab.folder / "shp.jsonl").write_text(json.dumps(shp | {"score_ratio": 2.2, "domain": "askscience_train"}))
    source = Groups().load("data", "shp_hh")["data"]["mix"][0] | {"path": str(file)}
    (mine := lab.folder / "mine.yaml").write_text(json.dumps({"data": {"mix": [source], "eval_fraction": 0}}))
    named = ["published=kto-archangel-llama7b", f"model.path={lab.model}"]
    inputs = gather_inputs(Request("kto", named, recipe_file=str(mine)).compose())
    labels = {inputs.chat.tokenizer.decode(row["completion_ids"]): row["label"] for row in inputs.data.train}
    assert labels == {"Second</s>": True, "First</s>": False}

    (file := lab.folder / "sst2.jsonl").write_text('{"text": "dull", "label": 0, "label_text": "negative"}')
    (row,), decode = rendered("mezo-opt-full", lab, "data=sst2", f"data.path={file}", "data.eval_fraction=0")
    assert decode(row["input_ids"]) == "Question: dull\n\nAnswer: negative</s>"

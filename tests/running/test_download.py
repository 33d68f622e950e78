"""`alignment download`, then the same command with no network; and repositories that have only `.bin` weights."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from alignment import cli
from alignment.data.sources import resolve
from alignment.errors import UserError
from alignment.models.hub_kernels import hub_kernels
from alignment.models.tiny import tiny_tokenizer
from alignment.models.weight_files import download_weights, locate_weights
from alignment.recipe.data_schema import Source
from alignment.runs import Run
from tests.stand_in_hub import StandInHub
from tests.support import weights_of, write_pairs


@pytest.fixture
def hub(tmp_path, monkeypatch):
    stand_in = StandInHub(tmp_path / "hub", monkeypatch)
    yield stand_in
    stand_in.close()


def data_set(folder, seed=0):
    folder.mkdir()
    write_pairs(folder / "train.jsonl", 8, seed)
    write_pairs(folder / "test.jsonl", 6, seed + 100)
    return folder


def classifier(folder):
    config = transformers.BertConfig(
        vocab_size=512, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16, num_labels=1
    )
    transformers.BertForSequenceClassification(config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def pickled(model, folder, shards=1, **options):
    """As older releases of transformers saved it, with tied weights under both names."""
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    (name,) = json.loads((model / "config.json").read_text())["architectures"]
    tensors = getattr(transformers, name).from_pretrained(model).state_dict()
    files = [f"pytorch_model-{number}.bin" for number in range(shards)] if shards > 1 else ["pytorch_model.bin"]
    weight_map = {name: files[number % shards] for number, name in enumerate(tensors)}
    for file in files:
        torch.save({name: tensors[name] for name in tensors if weight_map[name] == file}, folder / file, **options)
    if shards > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return folder


def rows_of(source, commits=None):
    part = resolve(source, commits)[0]
    return part.revision, [row.values for row in part.tables[0](print)][: source.first_rows]


def test_the_downloaded_command_trains_and_is_judged_without_a_network(hub, lab, tmp_path):
    sharded = shutil.copytree(lab.model, tmp_path / "sharded", ignore=shutil.ignore_patterns("*.safetensors"))
    transformers.AutoModelForCausalLM.from_pretrained(lab.model).save_pretrained(sharded, max_shard_size="100KB")
    (sharded / "pytorch_model.bin").write_text("Never needed.")
    commits = {
        "owner/model@main": hub.publish("owner/model", sharded),
        "datasets/owner/pairs@main": hub.publish("owner/pairs", data_set(tmp_path / "pairs")),
    }
    judge = pickled(classifier(tmp_path / "classifier"), tmp_path / "judge")
    commits["owner/judge@main"] = hub.publish("owner/judge", judge)
    keys = ["model.path=owner/model", "data.path=owner/pairs", "data.eval_first_rows=3", "eval.judge=owner/judge"]
    keys += ["eval.samples=2", "eval.max_new_tokens=4"]
    assert cli.main(["download", "dpo", *lab.overrides(*keys, name="run")]) == 0
    assert not (tmp_path / "run").exists()
    assert "owner/model/pytorch_model.bin" not in hub.fetched

    hub.connect(False)
    assert cli.main(["download", "dpo", *lab.overrides(*keys, name="run")]) == 0
    run = lab.train("dpo", *keys, name="run")
    record = run.record()
    assert (record["commits"], record["data"]["train_rows"], record["data"]["eval_rows"]) == (commits, 8, 3)
    assert "owner/judge" in run.eval_file.read_text()


@pytest.mark.slow
def test_an_adapter_a_tokenizer_and_a_reward_from_the_hub(hub, lab, tmp_path):
    hub.publish("owner/base", lab.model)
    hub.publish("owner/tokenizer", lab.model)
    adapter = lab.train("sft", "model.path=owner/base", "eval.enabled=false").model
    hub.publish("owner/adapter", adapter)
    reward = lab.train("reward", "model.path=owner/base", "eval.enabled=false")
    shutil.rmtree(tmp_path / "hub" / "home")
    keys = ["model.path=owner/adapter", "model.tokenizer=owner/tokenizer", f"online.reward={reward.folder}"]
    keys += ["train.max_steps=1", "online.max_new_tokens=4"]
    hub.connect(True)
    assert cli.main(["download", "rloo", *lab.overrides(*keys)]) == 0
    hub.connect(False)
    assert lab.train("rloo", *keys).origin().adapter == "owner/adapter"


@pytest.mark.slow
def test_a_pipeline_downloads_for_every_stage(hub, lab, tmp_path, monkeypatch):
    monkeypatch.setattr("alignment.running.pipeline.run_apart", lambda request: cli.main(request.arguments()))
    hub.publish("owner/model", lab.model)
    hub.publish("owner/pairs", data_set(tmp_path / "pairs"))
    keys = ["model.path=owner/model", "stages=[reward,rloo]", "rloo.data.path=owner/pairs", "train.max_steps=1"]
    keys = lab.overrides(*keys, "online.max_new_tokens=4", "eval.enabled=false", name="all")
    assert cli.main(["download", "pipeline", *keys]) == 0
    hub.connect(False)
    assert cli.main(["pipeline", *keys]) == 0
    assert Run(tmp_path / "all" / "rloo").model.is_dir()


def test_a_mirror_that_does_not_say_what_is_missing(hub, tiny, tmp_path):
    hub.bare_404 = True
    transformers.AutoModelForCausalLM.from_pretrained(tiny()).save_pretrained(
        tmp_path / "model", max_shard_size="100KB"
    )
    (tmp_path / "model" / "generation_config.json").unlink()
    commit = hub.publish("owner/model", tmp_path / "model")
    shards = download_weights("owner/model", commit)
    hub.connect(False)
    assert len(shards) > 1
    assert download_weights("owner/model", commit) == shards


@pytest.mark.parametrize("key", ["model.path=owner/absent", "model.path=owner/previewed", "data.path=owner/absent"])
def test_what_was_not_downloaded_names_the_cure(hub, lab, capsys, key):
    hub.publish("owner/previewed", lab.model)
    assert cli.main(["data", "dpo", *lab.overrides("model.path=owner/previewed")]) == 0  # It fetches no weights.
    hub.connect(False)
    assert cli.main(["dpo", *lab.overrides(key)]) == 2
    assert "alignment download" in capsys.readouterr().err


@pytest.mark.parametrize("first_rows", [None, 5])
def test_offline_data_is_of_the_revision_that_is_asked_for(hub, tmp_path, first_rows):
    expected = {}
    for seed, ref in enumerate(["v1", "main"]):
        hub.publish("owner/pairs", data_set(tmp_path / ref, seed), ref)
        source = Source(path="owner/pairs", revision=ref, first_rows=first_rows)
        expected[ref] = rows_of(source)
        resolve(source)[0].download()
    hub.connect(False)
    assert expected["v1"][1] != expected["main"][1]
    for ref, (commit, rows) in expected.items():
        source = Source(path="owner/pairs", revision=ref, first_rows=first_rows)
        assert rows_of(source) == rows_of(source, {f"datasets/owner/pairs@{ref}": commit}) == (commit, rows)
    for wrong in [{"revision": "v2"}, {"first_rows": 6}][: 2 if first_rows else 1]:
        with pytest.raises(UserError, match="alignment download"):
            rows_of(Source(path="owner/pairs", **wrong))


def test_kept_rows_keep_the_names_of_their_classes(hub, tmp_path):
    import datasets

    features = datasets.Features(prompt=datasets.Value("string"), label=datasets.ClassLabel(names=["good", "bad"]))
    rows = datasets.Dataset.from_dict({"prompt": ["a", "b", "c"], "label": [0, 1, 0]}, features)
    rows.to_parquet(tmp_path / "thumbs" / "train.parquet")
    hub.publish("owner/thumbs", tmp_path / "thumbs")
    resolve(source := Source(path="owner/thumbs", first_rows=2))[0].download()
    hub.connect(False)
    assert [row["label"] for row in rows_of(source)[1]] == ["good", "bad"]


def test_data_that_an_online_run_read_whole_still_serves_its_resume(hub, tmp_path):
    commit = hub.publish("owner/pairs", data_set(tmp_path / "pairs"))
    rows = rows_of(Source(path="owner/pairs"))[1]
    hub.connect(False)
    assert rows_of(Source(path="owner/pairs"), {"datasets/owner/pairs@main": commit})[1] == rows


def test_kernels_are_fetched_without_a_gpu_and_load_without_a_network(hub, lab, tmp_path, monkeypatch, capsys):
    from kernels import get_kernel

    needed = hub_kernels(transformers.AutoModelForCausalLM.from_pretrained(lab.model))
    assert {kernel.repo.split("/")[1] for kernel in needed} == {"liger-kernels", "activation", "rotary"}
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    command = ["download", "sft", *lab.overrides("hw=h100")]
    assert cli.main(command) == 0
    assert "goes without them" in capsys.readouterr().out
    for number, kernel in enumerate(needed):
        (build := tmp_path / kernel.repo / "build" / "torch-cuda").mkdir(parents=True)
        (build / "__init__.py").write_text(f"NUMBER = {number}")
        facts = {"id": f"stand_in_{number}", "name": f"stand-in{number}", "version": kernel.version, "license": "mit"}
        (build / "metadata.json").write_text(json.dumps({**facts, "python-depends": [], "backend": {"type": "cuda"}}))
        hub.publish(kernel.repo, tmp_path / kernel.repo, f"v{kernel.version}")
    assert cli.main(command) == 0
    assert "not fetched" not in (said := capsys.readouterr().out), said
    hub.connect(False)
    assert [get_kernel(kernel.repo, version=kernel.version).NUMBER for kernel in needed] == [0, 1, 2]


def test_a_repositorys_own_code_is_fetched_and_not_run(hub, tiny, tmp_path):
    folder = pickled(tiny(), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "auto_map": {"AutoModelForCausalLM": "own.Model"}}))
    (folder / "own.py").write_text("from .layers import Model\nraise SystemExit\n")
    (folder / "layers.py").write_text("from .own import Model\n")
    (weights,) = download_weights("owner/model", hub.publish("owner/model", folder))
    assert {file.name for file in weights.parent.glob("*.py")} == {"own.py", "layers.py"}


def test_a_pinned_repository_with_only_bin_weights_trains_as_its_safetensors_do(hub, lab, tiny, tmp_path):
    lab.model = tiny("opt")
    commit = hub.publish("owner/opt", pickled(lab.model, tmp_path / "opt"))
    with pytest.raises(OSError, match="does not appear to have a file named model.safetensors"):
        transformers.AutoModelForCausalLM.from_pretrained("owner/opt", revision=commit, use_safetensors=True)
    keys = ["train.max_steps=1", "eval.enabled=false"]
    expected, run = weights_of(lab.train("sft", *keys)), lab.train("sft", "model.path=owner/opt", *keys)
    torch.testing.assert_close(weights_of(run), expected, rtol=0, atol=0)
    adapter = json.loads((run.model / "adapter_config.json").read_text())
    assert (adapter["base_model_name_or_path"], adapter["revision"]) == ("owner/opt", commit)


@pytest.mark.parametrize("options", [{}, {"shards": 3}, {"_use_new_zipfile_serialization": False}])
def test_bin_weights_are_converted_exactly_and_once(hub, tiny, tmp_path, options):
    model = tiny(tie_word_embeddings=True)
    commit = hub.publish("owner/model", pickled(model, tmp_path / "model", **options))
    folder, _ = locate_weights("owner/model", commit)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder, use_safetensors=True)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert all(loaded.state_dict()[name].equal(each) for name, each in load_file(model / "model.safetensors").items())
    for file in (tmp_path / "hub" / "home").rglob("*.bin"):
        file.unlink()
    hub.connect(False)
    assert locate_weights("owner/model", commit) == (folder, None)


def test_a_pickle_that_holds_more_than_tensors_is_refused_unrun(hub, tiny, tmp_path):
    class Touching:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    folder = pickled(tiny(), tmp_path / "model")
    torch.save({"weight": Touching()}, folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="holds more than tensors"):
        locate_weights("owner/model", hub.publish("owner/model", folder))
    assert not (tmp_path / "touched").exists()


@pytest.mark.slow
def test_the_real_model_trains_offline_from_a_fresh_home(tmp_path):
    keys = ["dpo", "hw=cpu", "method=lora", "train.max_steps=1", "train.global_batch=2", "data.eval_rows=2"]
    keys += ["eval.samples=1", "eval.max_new_tokens=4", f"output_dir={tmp_path / 'run'}"]
    variables = {**os.environ, "HF_HOME": str(tmp_path / "home")}
    subprocess.run([sys.executable, "-m", "alignment", "download", *keys], env=variables, check=True)
    variables |= {"HF_HUB_OFFLINE": "1", "XDG_CACHE_HOME": str(tmp_path / "cache")}
    subprocess.run([sys.executable, "-m", "alignment", *keys], env=variables, check=True)
    assert Run(tmp_path / "run").record()["status"] == "finished"

"""What a run and an export write, loaded by the code in docs/export.md."""

import contextlib
import json
import re
import shutil
import signal
import sys

import psutil
import pytest
import torch
from tokenizers import normalizers
from transformers import AutoConfig, AutoTokenizer

from alignment import cli
from alignment.inputs import stored_inputs
from alignment.models.portable import portable_config, tokenizer_difference, write_tokenizer
from alignment.models.tiny import tiny_model, tiny_tokenizer
from alignment.results import export as exporting
from alignment.results.card import model_card
from alignment.results.export import export
from alignment.running.worker import work
from tests.running.manual import BLOCKS, block
from tests.support import ROOT, weights_of
from tests.training.test_stages import LastLogits, logits_of

QUICK = ("train.max_steps=2", "train.lr=1e-2", "eval.enabled=false")
FOLDERS = {"my-model", "my-reward-model", "runs/dpo/model", "runs/reward/model", "runs/qlora/model"}


@pytest.fixture
def documented(lab, monkeypatch):
    """Runs the code that loads a folder, then the code that uses the model of `then`. Returns its variables."""
    monkeypatch.chdir(lab.folder)

    def run(folder, then=None):
        variables = {}
        exec(block(folder)[0] + block(then or folder)[1], variables)
        return variables

    return run


def trained(lab, stage, name, *overrides):
    run = lab.opened(stage, *QUICK, *overrides, name=name)
    work(run, (seen := LastLogits(),))
    return run, seen.last


def test_every_block_of_the_page_is_run_here():
    assert sorted(re.search('folder = "(.*)"', code)[1] for code in BLOCKS) == sorted(FOLDERS)


def test_an_adapter_and_its_export_answer_as_the_trained_model(lab, documented):
    run, logits = trained(lab, "dpo", "runs/dpo")
    export(run, lab.folder / "my-model")
    adapter, merged = documented("runs/dpo/model", then="my-model"), documented("my-model")
    for each in (adapter, merged):
        assert (logits_of(each["model"]) - logits).abs().max() < 1e-4
        assert each["model"].generation_config.eos_token_id == run.record()["tokens"]["stop_ids"]
    assert torch.equal(adapter["output"], merged["output"])


def test_a_quantized_adapter(lab, documented):
    _, logits = trained(lab, "sft", "runs/qlora", "method=qlora")
    model = documented("runs/qlora/model")["model"]
    for layer in model.modules():
        layer.support_avx512bf16_for_cpu = False  # That kernel rounds to bf16.
    assert (logits_of(model) - logits).abs().max() < 1e-4


def test_a_fully_tuned_mixture_of_experts_keeps_its_bases_layout(lab, tiny, documented):
    lab.model = tiny("qwen3_moe")
    run, logits = trained(lab, "sft", "run", "method=full")
    (lab.folder / "my-model").symlink_to(run.model)
    assert (logits_of(documented("my-model")["model"]) - logits).abs().max() < 1e-4
    assert "model.layers.0.mlp.experts.3.up_proj.weight" in weights_of(run)
    config = json.loads((run.model / "config.json").read_text())
    assert config["num_experts"] == 4 and config["use_cache"] is True


@pytest.mark.parametrize(("family", "method"), [("llama", "lora"), ("gpt2", "lora"), ("llama", "full")])
def test_a_reward_model_scores_alike_alone_and_in_a_batch(lab, tiny, documented, family, method):
    # The base pads with the token that ends an answer, so the run has to choose another.
    lab.model = tiny(family, pad_token_id=1)
    run = lab.train("reward", *QUICK, f"method={method}", "model.template=question_answer", name="runs/reward")
    (lab.folder / "my-reward-model").symlink_to(run.model)
    found = documented("runs/reward/model" if method == "lora" else "my-reward-model", then="my-reward-model")
    model, tokenizer = found["model"].eval(), found["tokenizer"]
    rows = tokenizer(found["texts"], add_special_tokens=False)["input_ids"]
    assert len(rows[0]) < len(rows[1]) and rows[0][-1] == 1
    model.config.pad_token_id = None  # One row is then scored at its last token.
    assert found["scores"].tolist() == pytest.approx(
        [model(torch.tensor([row])).logits.item() for row in rows], abs=1e-5
    )


def test_a_reward_adapter_scores_alike_in_a_batch_under_its_bases_pad_id(lab, tiny, monkeypatch, capsys):
    lab.model = tiny(pad_token_id=1)
    run = lab.train("reward", *QUICK, "model.template=zephyr")
    monkeypatch.setattr(sys, "argv", ["score_adapter.py", str(run.model)])
    exec((ROOT / "tests/faults/score_adapter.py").read_text(), script := {})
    assert script["model"].config.pad_token_id != script["tokenizer"].pad_token_id
    alone = [script["score"]([text])[0] for text in script["texts"]]
    assert script["score"](script["texts"]) == pytest.approx(alone, abs=1e-5)


def test_the_card_shows_how_to_pass_template_args_also_of_an_earlier_stage(lab):
    (template := lab.folder / "chat.jinja").write_text(
        "{{ tone }}{{ 'Think.' if enable_thinking }}{% for turn in messages %}{{ turn.content }}</s>{% endfor %}"
    )
    first = lab.train("sft", *QUICK, f"model.template={template}", "model.template_args.enable_thinking=false")
    run = lab.opened("sft", *QUICK, f"model.path={first.folder}", "model.template_args.tone=dry")
    card = model_card(run, {}, tokenizer := stored_inputs(run).chat.tokenizer)
    code, body = (re.search(f"```{language}\n(.*)", card)[1] for language in ("python", "json"))
    assert json.loads(body) == {"chat_template_kwargs": {"enable_thinking": False, "tone": "dry"}}
    prompt = eval(code, {"tokenizer": tokenizer, "messages": [{"role": "user", "content": "Hi"}]})
    assert tokenizer.decode(prompt["input_ids"]) == "dryHi</s>"


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LINEAR = {"rope_type": "linear", "factor": 8.0}


@pytest.mark.parametrize(
    ("family", "older"),
    [
        ("llama", {"rope_theta": 1e5, "rope_scaling": None}),
        ("qwen2", {"rope_theta": 1e6, "rope_scaling": YARN}),
        ("phi", {"rope_theta": 2e4, "partial_rotary_factor": 0.25, "rope_scaling": None}),
        ("gemma3_text", {"rope_theta": 2e6, "rope_local_base_freq": 2e4, "rope_scaling": LINEAR}),
    ],
)
def test_a_config_has_the_rope_keys_that_its_base_had(family, older):
    config = AutoConfig.for_model(
        family, **json.loads(json.dumps(older)), max_position_embeddings=1024, dtype="float16"
    )
    written = portable_config(config.to_diff_dict(), type(config))
    assert {key: written[key] for key in older} == older and written["torch_dtype"] == "float16"
    assert type(config).from_dict(written).rope_parameters == config.rope_parameters


@pytest.mark.parametrize(
    ("family", "older"),
    [
        ("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 500}),
        ("granitemoehybrid", {"layer_types": ["mamba", "attention"], "num_hidden_layers": 2, "rope_theta": 500}),
    ],
)
def test_a_config_is_spelt_as_its_bases_except_where_training_changed_it(family, older):
    base = {"model_type": family, "vocab_size": 100, "torch_dtype": "bfloat16", "_name_or_path": "/home/a", **older}
    config = AutoConfig.for_model(**json.loads(json.dumps(base)))
    config.vocab_size, config.dtype = 102, torch.float32
    written = portable_config(json.loads(config.to_json_string()), type(config), base)
    assert {key: written[key] for key in older} == older and "_name_or_path" not in written
    assert (written["vocab_size"], written["torch_dtype"]) == (102, "float32")


def test_older_keys_that_transformers_5_would_misread_are_left_out():
    config = AutoConfig.for_model("gemma4_text")
    written = portable_config(config.to_diff_dict(), type(config))
    assert type(config).from_dict(written).rope_parameters == config.rope_parameters


@pytest.mark.parametrize("adds_bos", [True, False])
def test_a_tokenizer_is_spelt_for_older_readers(tmp_path, adds_bos):
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|end|>"]})
    tokenizer.add_bos_token = adds_bos
    write_tokenizer(tmp_path, tokenizer)
    config = json.loads((tmp_path / "tokenizer_config.json").read_text())
    assert "extra_special_tokens" not in config and config["additional_special_tokens"] == ["<|end|>"]
    assert config["tokenizer_class"] == "PreTrainedTokenizerFast" and config["add_bos_token"] is adds_bos
    assert config["added_tokens_decoder"]["512"]["content"] == "<|end|>"
    loaded = AutoTokenizer.from_pretrained(tmp_path)
    assert loaded.encode("a 1<|end|>") == tokenizer.encode("a 1<|end|>")
    assert loaded.all_special_ids == tokenizer.all_special_ids


def test_a_tokenizer_that_would_be_loaded_as_another_is_named(tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.chat_template = "{{ messages[0].content }}"
    write_tokenizer(tmp_path, tokenizer)
    assert tokenizer_difference(tmp_path, tokenizer, False) is None
    tiny_model("qwen2").config.save_pretrained(tmp_path)  # Beside this, transformers heeds no tokenizer_class.
    assert "as a Qwen2Tokenizer" in tokenizer_difference(tmp_path, tokenizer, False)


@pytest.mark.parametrize("own", [True, False])
def test_the_sentencepiece_file_travels_only_with_its_own_vocabulary(lab, own):
    lab.model = shutil.copytree(lab.model, lab.folder / "base")
    pieces = [piece.encode() for piece in tiny_tokenizer().convert_ids_to_tokens(range(512))][:: 1 if own else -1]
    (file := lab.model / "tokenizer.model").write_bytes(b"".join(bytes([10, len(each)]) + each for each in pieces))
    saved = lab.train("sft", *QUICK).model / "tokenizer.model"
    assert saved.read_bytes() == file.read_bytes() if own else not saved.exists()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_during_an_export_leaves_no_folder_and_no_child(lab, monkeypatch, number):
    run, note = lab.train("sft", *QUICK), lab.folder / "pid"
    child = f"import os, time; open({str(note)!r}, 'w').write(str(os.getpid())); os.kill(os.getppid(), {number:d})"
    (script := lab.folder / "reload.py").write_text(f"{child}; time.sleep(600)")
    monkeypatch.setattr(exporting.reload, "__file__", str(script))
    before = signal.signal(number, signal.SIG_DFL)  # The tests may run in the background or under nohup.
    try:
        assert cli.main(["export", str(run.folder), str(lab.folder / "out")]) == 130
    finally:
        signal.signal(number, before)
    assert not list(lab.folder.glob("*out*"))
    with contextlib.suppress(psutil.NoSuchProcess):
        psutil.Process(int(note.read_text())).wait(30)

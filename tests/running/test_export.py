import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, GenerationConfig

import alignment
from alignment import cli
from alignment.errors import RunFailed, UserError
from alignment.results.card import model_card
from alignment.results.export import export
from alignment.results.reload import outputs
from alignment.running.worker import work
from tests.results.written_runs import evaluation, written
from tests.support import Lab, load_plainly
from tests.training.test_stages import IDS, LastLogits, logits_of


def test_a_qlora_chain_exports_to_a_plain_model(tmp_path, tiny, pairs, capsys, monkeypatch):
    lab = Lab(tmp_path, tiny(tie_word_embeddings=True), pairs)
    sft = lab.train("sft", "method=qlora", "train.lr=1e-2")
    dpo = lab.opened("dpo", "method=qlora", f"model.path={sft.folder}", "lora.r=8", "train.lr=1e-2")
    work(dpo, (trained := LastLogits(),))
    settings = dpo.model / "generation_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"do_sample": True, "temperature": 0.6}))
    destination = tmp_path / "it's out"
    assert cli.main(["export", str(dpo.folder), str(destination)]) == 0
    assert "Drift from the trained model" in capsys.readouterr().out

    model = AutoModelForCausalLM.from_pretrained(destination)
    assert (logits_of(model).log_softmax(-1) - trained.last.log_softmax(-1)).abs().max() < 1e-3
    assert "quantization_config" not in json.loads((destination / "config.json").read_text())
    tokenizer = AutoTokenizer.from_pretrained(destination)
    assert "<|im_start|>" in tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
    assert tokenizer.convert_tokens_to_ids("<|im_end|>") in GenerationConfig.from_pretrained(destination).eos_token_id
    assert GenerationConfig.from_pretrained(destination).temperature == 0.6
    card = (destination / "README.md").read_text()
    assert all(text in card for text in ("stage: sft", "lora.r: 8", "## Data", "## Deviations", "## Results"))
    assert str(tmp_path) not in card + (destination / "chain.json").read_text()

    assert cli.main(["eval", str(destination)]) == 2 and "--start MODEL" in capsys.readouterr().err
    monkeypatch.chdir(tmp_path)
    found = alignment.evaluate(destination, "eval.samples=0", "eval.skills=false", data=pairs, start=sft)
    assert found["rows"] == 11 and found["margin"] > 0


def test_a_lora_reward_models_scores_survive_save_reload_and_export(lab):
    run = lab.opened("reward", "train.lr=1e-2")
    work(run, (trained := LastLogits(),))
    export(run, lab.folder / "out")
    exported = AutoModelForSequenceClassification.from_pretrained(lab.folder / "out")
    for model in (load_plainly(run), exported):
        assert outputs(model, IDS.tolist(), reward=True) == pytest.approx([trained.last.item()], abs=1e-5)


@pytest.mark.slow
def test_drift_past_the_tolerance_writes_nothing(lab):
    run = lab.train("sft", "method=int8")
    with pytest.raises(RunFailed, match="too far.*--dtype fp32"):
        export(run, lab.folder / "out", "bf16", tolerance=1e-6)
    assert not list(lab.folder.glob("*out*"))


def test_an_export_never_overwrites_and_needs_a_model(lab):
    run = lab.train("sft")
    with pytest.raises(UserError, match="already exists"):
        export(run, run.model)
    shutil.rmtree(run.model)
    with pytest.raises(UserError, match="no model yet"):
        export(run, lab.folder / "out")


@pytest.mark.slow
def test_a_base_quantized_in_bf16_is_exported_with_that_rounding(lab):
    from bitsandbytes.functional import dequantize_4bit

    run = lab.opened("sft", "method=qlora", "hw.precision=bf16", "lora.targets=[q_proj]")
    trained = lab.built("sft", "method=qlora", "hw.precision=bf16", "lora.targets=[q_proj]").start.model
    work(run)
    export(run, lab.folder / "out")
    weight = trained.model.layers[0].mlp.up_proj.weight
    weight.quant_state.dtype = torch.float32
    exported = AutoModelForCausalLM.from_pretrained(lab.folder / "out").model.layers[0].mlp.up_proj.weight
    assert torch.equal(exported, dequantize_4bit(weight.data, weight.quant_state))


def test_the_card_gives_the_verdict_and_nothing_private(tmp_path):
    recipe = {
        "data.path": None,
        "data.mix": [{"path": "/home/secret/my data/a.csv"}, {"path": "~/secret/b.csv"}, {"path": "org/public"}],
        "eval.judge": "http://secret.internal:8000/v1",
        "online.vllm_url": "http://secret.internal:9000",
    }
    evaluated = evaluation(
        judge="critic at secret.internal",
        reason="The judge critic at secret.internal prefers <b>it</b> in 3/4 of prompts.",
        flags=["Replies loop."],
        notes=["Evaluated on /home/secret/other.csv, through http://secret.internal/v1."],
    )
    deviations = ["data.mix is /home/secret/my data/a.csv, not org/public."]
    card = model_card(written(tmp_path / "a", recipe, evaluated=evaluated, deviations=deviations), {})
    assert "**Verdict: better**" in card and r"The judge critic prefers \<b\>it\</b\> in 3/4 of prompts." in card
    assert "| preference accuracy | 0.812 (0.710 to 0.900) |" in card and "- Replies loop." in card
    assert "| 40.0 | -8.5 (-12.2 to -4.5) |" in card and "data.mix is a.csv, not org/public." in card
    assert "secret" not in card and "sky" not in card and str(tmp_path) not in card


def test_the_card_of_a_run_with_no_verdict(tmp_path):
    assert "Not evaluated." in model_card(written(tmp_path / "a"), {})
    card = model_card(written(tmp_path / "b", evaluated={"rows": 9, "loss": 1.5, "loss_before": 2.0}), {})
    assert "| 1.500 | 2.000 | -0.500 |" in card and "Verdict" not in card

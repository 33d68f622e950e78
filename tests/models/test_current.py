"""Tiny forms of the twenty current models, through every stage and method, and out as an export."""

import json
import math
import re

import pytest
import torch

from alignment.models.architecture import config_from
from alignment.models.tiny import tiny_tokenizer
from alignment.paths import shipped
from alignment.recipe.compose import Request
from alignment.results import export as exporting
from alignment.results import reload
from alignment.running import jobs
from tests.current_models import CURRENT, RECURRENT, config_of
from tests.support import STAGES, plan_of, weights_of

METHODS = ("lora", "qlora", "full")
SAMPLE = [("gemma4_e2b", "reward", "full"), ("qwen3_5_9b", "dpo", "qlora"), ("gpt_oss_20b", "sft", "lora")]
TWO_STEPS = ("train.max_steps=2", "train.global_batch=2", "eval.enabled=false")
TOWERS = "vis|audio|modal|connector"
CELLS = [
    pytest.param(name, stage, method, marks=[] if (name, stage, method) in SAMPLE else [pytest.mark.slow])
    for name in CURRENT
    for stage in STAGES
    for method in METHODS
]
SHIPPED = sorted(file.stem for file in (shipped("recipes") / "model").glob("*.yaml"))


@pytest.fixture(scope="module")
def nothing_new(tmp_path_factory):
    """Settings under which no token is added: the tokenizer has a pad token, and the template is plain text."""
    tokenizer, folder = tiny_tokenizer(), tmp_path_factory.mktemp("tokenizer")
    tokenizer.pad_token = tokenizer.unk_token
    tokenizer.save_pretrained(folder)
    return [f"model.tokenizer={folder}", "model.template=zephyr"]


def export_here(run, folder, monkeypatch, dtype="fp32"):
    """The check of the export runs in this process, which saves starting one."""

    def reloaded(written, job):
        exchange = folder.with_suffix(".json")
        exchange.write_text(json.dumps(job))
        reload.main(str(written), exchange)
        return json.loads(exchange.read_text())

    monkeypatch.setattr(exporting, "_reloaded", reloaded)
    exporting.export(run, folder, dtype)
    return folder


@pytest.mark.sample(1)
@pytest.mark.parametrize(("name", "stage", "method"), CELLS)
def test_trains_and_exports_whole(lab, current, nothing_new, monkeypatch, name, stage, method):
    source = current(name)
    # SFT gets ChatML, whose markers are new to the model.
    tokens = [] if stage == "sft" else nothing_new
    run = lab.train(stage, f"model.path={source}", f"method={method}", *tokens, *TWO_STEPS)
    record, figures = run.record(), run.metrics()[0]
    balancing = config_from(config_of(name)).get_text_config().to_dict().get("router_aux_loss_coef") or 0
    first = figures["loss"] - balancing * figures.get("aux_loss", 0)
    assert math.isfinite(first)
    if stage in ("dpo", "kto"):
        assert first == pytest.approx({"dpo": math.log(2), "kto": 0.5}[stage], abs=1e-4)
    assert record["fast_path"] and all(each["passed"] for each in record["self_check"]["tried"])
    assert record["self_check"]["shares_prefixes"] or name in RECURRENT

    folder = export_here(run, lab.folder / "export", monkeypatch)
    before, after = weights_of(source), weights_of(folder)
    [saved_as] = json.loads((folder / "config.json").read_text())["architectures"]
    if stage == "reward":
        assert saved_as.endswith("ForSequenceClassification")
        assert after.pop("score.weight").shape[0] == 1
        before = {key: value for key, value in before.items() if "lm_head" not in key}
    else:
        assert [saved_as] == config_of(name)["architectures"]
    assert after.keys() == before.keys()
    changed = [key for key, value in before.items() if not torch.equal(value, after[key][(*map(slice, value.shape),)])]
    assert changed and not [key for key in changed if re.search(TOWERS, key)]

    assert any(after[key].shape != value.shape for key, value in before.items()) == (stage == "sft")
    assert record["parameters"]["trainable"] == plan_of(run).trainable_parameters


def rehearsed(folder, stage, *settings):
    """Returns the run, and the config of the model that it began with."""
    quick = ("hw=cpu", "train.global_batch=2", "train.max_length=128", "eval.prompts=2", "eval.max_new_tokens=3")
    run, status = jobs.carry_out(Request(stage, [*settings, "smoke=true", *quick, f"output_dir={folder / 'run'}"]))
    assert status == 0 and run.record()["status"] == "finished"
    assert run.record()["parameters"]["total"] < 5e6
    return run, run.origin().config


@pytest.mark.parametrize(
    "name", [each if "e2b" in each else pytest.param(each, marks=pytest.mark.slow) for each in CURRENT]
)
def test_a_rehearsal_is_of_the_real_config(lab, name):
    """The folder has no weights and no tokenizer. The models take the stages and the methods in turn."""
    real, turn = config_of(name), CURRENT.index(name)
    (source := lab.folder / "real").mkdir()
    (source / "config.json").write_text(json.dumps(real))
    run, tiny = rehearsed(lab.folder, STAGES[turn % 4], f"model.path={source}", f"method={METHODS[turn % 3]}")
    assert tiny["architectures"] == real["architectures"] and ("vision_config" in tiny) == ("vision_config" in real)
    kinds = [set(each.get("text_config", each).get("layer_types") or ()) for each in (tiny, real)]
    assert kinds[0] >= kinds[1]
    assert run.recipe().model.shape.parameters == plan_of(run).parameters


@pytest.mark.slow
@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_model_is_rehearsed(lab, name):
    settings = (f"model={name}", "data=demo", "method=lora", "eval.enabled=false")
    run, _ = rehearsed(lab.folder, "dpo", *settings)
    assert run.recipe().model.shape.family == Request("dpo", [*settings]).compose().model.shape.family
    # A margin is beta times sums of log-probabilities, which fp32 rounds.
    first = run.metrics()[0]
    assert first["rewards/margins"] / run.recipe().loss.beta == pytest.approx(0, abs=1e-3) and first["grad_norm"] > 0

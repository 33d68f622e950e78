"""ORPO, SimPO and CPO: against TRL's experimental trainers, on any hardware, and from recipe to verdict."""

import json
import math
import os
import signal

import numpy as np
import pytest
import torch
from torch import tensor

from alignment import cli
from alignment.errors import UserError
from alignment.planning.planner import choose
from alignment.recipe.compose import Request
from alignment.recipe.groups import Groups
from alignment.results import charts, compare, label_metrics
from alignment.running import jobs, worker
from alignment.runs import Run
from alignment.training.stages.pairwise import Scores
from tests.running.test_resume import LONGER, At, assert_identical
from tests.support import ROOT, distance
from tests.training import test_same_experiment as same
from tests.training.test_against_trl import both, lab_for

LOSSES = {"orpo": ("orpo",), "simpo": ("simpo",), "cpo": ("simpo", "loss.type=cpo")}
POLITE = ROOT.parent / "shared/data/polite_short_pairs.json"
each_loss = pytest.mark.parametrize("loss", LOSSES)


def assert_as_trl(ours, theirs):
    assert len(ours.gradients) == len(theirs.gradients) == 2
    errors = [distance(*pair) for pair in zip(ours.gradients, theirs.gradients, strict=True)]
    assert max(errors) < 1e-4
    for mine, expected in zip(ours.losses, theirs.losses, strict=True):
        assert mine["loss"] == pytest.approx(expected["loss"], rel=1e-4)
        assert expected.keys() <= mine.keys()
        # TRL's mean logits include the prompt and the padding. It logs an NLL of 0 where that has no weight.
        for name in expected.keys() - {"epoch", "logits/chosen", "logits/rejected"}:
            if name != "nll_loss" or expected[name]:
                assert mine[name] == pytest.approx(expected[name], rel=1e-3, abs=1e-5), name


def against_trl(tmp_path, tiny, loss, family, *overrides, **config):
    """TRL takes each step as one micro-batch, which makes its NLL term a mean over the step's tokens."""
    lab = lab_for(tmp_path, tiny, family, seed=f"{loss}{family}")
    if config:
        lab.model = tiny(family, **config)
    assert_as_trl(*both(lab, *LOSSES[loss], "train.max_steps=2", *overrides))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", "hw.micro_batch=1"),
        ("gemma2", "hw.micro_batch=3 method=full train.lr=1e-5"),
        ("llama", "hw.micro_batch=2 hw.share_prefixes=false"),
    ],
)
@each_loss
@pytest.mark.sample(2)
def test_loss_gradient_and_metrics_are_trls(tmp_path, tiny, loss, family, settings):
    against_trl(tmp_path, tiny, loss, family, *settings.split())


@pytest.mark.parametrize(
    ("loss", "settings"),
    [
        ("simpo", "loss.beta=10 loss.gamma_beta_ratio=0.03 loss.nll_weight=0.2 loss.label_smoothing=0.1"),
        ("cpo", "loss.beta=0.3 loss.nll_weight=0.5 loss.label_smoothing=0.2"),
        ("orpo", "loss.beta=0.7"),
    ],
)
def test_each_setting_is_trls(tmp_path, tiny, loss, settings):
    against_trl(tmp_path, tiny, loss, "llama", "hw.micro_batch=2", *settings.split())


@pytest.mark.parametrize("asked", [False, True])
def test_a_routers_loss_is_added_where_trl_adds_it(tmp_path, tiny, asked):
    config = {"output_router_logits": asked, "router_aux_loss_coef": 0.5}
    against_trl(tmp_path, tiny, "orpo", "mixtral", "hw.micro_batch=4", "method=full", "train.lr=1e-5", **config)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mistral", "qwen2", "qwen3", "gemma", "opt", "gpt2"])
@each_loss
def test_the_other_architectures(tmp_path, tiny, loss, family):
    against_trl(tmp_path, tiny, loss, family, "hw.micro_batch=2")


@pytest.mark.slow
@each_loss
def test_the_real_model(lab, loss):
    lab.model, lab.data = "HuggingFaceTB/SmolLM2-135M-Instruct", ROOT / "recipes/data/demo.jsonl"
    settings = ("model.template=null", "train.max_steps=2", "train.lr=1e-4", "hw.micro_batch=2")
    assert_as_trl(*both(lab, *LOSSES[loss], *settings))


def test_orpo_without_the_prompt_has_the_nll_of_sft(lab):
    whole = ("train.global_batch=11", "train.max_steps=1", "eval.enabled=false")
    sft, answers, prompts = (
        lab.train(*asked, *whole).metrics()[0] for asked in (["sft"], ["orpo", "loss.nll_on_prompt=false"], ["orpo"])
    )
    assert answers["nll_loss"] == pytest.approx(sft["loss"], rel=1e-6) != prompts["nll_loss"]
    assert answers["log_odds_ratio"] == pytest.approx(prompts["log_odds_ratio"], rel=1e-5)


def test_an_answer_of_which_the_model_is_certain_has_a_finite_gradient(lab):
    log_probs, ones = tensor([[0.0, -1e-8, -3.0], [-3.0, 0.0, 0.0]], requires_grad=True), torch.ones(3)
    losses, _ = lab.built("orpo").trainer.pair_loss(*(Scores(side, ones, None, -side) for side in log_probs))
    losses.sum().backward()
    assert losses.isfinite().all() and log_probs.grad.isfinite().all()


@pytest.fixture
def ragged(monkeypatch):
    monkeypatch.setattr(same, "BATCH", {"orpo": 5, "simpo": 5})


@pytest.mark.sample(1)
@each_loss
def test_micro_batch_changes_nothing(lab, ragged, loss):
    baseline = same.alone(lab, *LOSSES[loss], "hw.micro_batch=5")
    same.assert_same(same.alone(lab, *LOSSES[loss], "hw.micro_batch=2", "hw.checkpointing=true"), baseline)


@pytest.mark.slow
@pytest.mark.parametrize(
    "sharding", ["ddp", "fsdp", *(pytest.param(f"zero{n}", marks=same.needs_deepspeed) for n in "23")]
)
def test_two_ranks_take_the_same_steps(lab, ragged, sharding):
    cases = [(*asked, f"method={method}") for asked in LOSSES.values() for method in ("full", "lora")]
    cases += [("orpo", "method=qlora"), ("orpo", "method=full", "hw.share_prefixes=false")]
    same.compare_launched(lab, ("hw.devices=2", f"hw.sharding={sharding}", "hw.micro_batch=2"), cases)


@pytest.mark.parametrize("loss", ["orpo", *(pytest.param(name, marks=pytest.mark.slow) for name in ("simpo", "cpo"))])
def test_a_stopped_run_resumes_to_the_same_bits(lab, monkeypatch, loss):
    asked, work = (*LOSSES[loss], *LONGER), worker.work
    with monkeypatch.context() as patch:
        patch.setattr(worker, "work", lambda run: work(run, (At(3, lambda: os.kill(os.getpid(), signal.SIGTERM)),)))
        lab.train(*asked, name="run", status=jobs.STOPPED)
    assert_identical(lab.train(*asked, name="run"), lab.train(*asked))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["qlora", "int8", "freeze", "galore", "mezo"])
@each_loss
def test_every_method_trains(lab, loss, method):
    more = {"freeze": ["freeze.layers=1"], "galore": ["galore.rank=4"]}.get(method, [])
    metrics = lab.train(*LOSSES[loss], f"method={method}", *more).metrics()
    assert len(metrics) == 3 and all(math.isfinite(line["loss"]) and line["grad_norm"] > 0 for line in metrics)


def composed(stage, *overrides):
    return Request(stage, ["hw=cpu", *overrides]).compose()


def test_cpo_inherits_nothing_from_simpo():
    simpo, cpo = (composed(*LOSSES[name], "model=zephyr", "method=full") for name in ("simpo", "cpo"))
    assert (simpo.loss.beta, simpo.loss.gamma_beta_ratio, simpo.loss.nll_weight) == (2.0, 0.5, None)
    assert (cpo.loss.beta, cpo.loss.gamma_beta_ratio, cpo.loss.nll_weight) == (0.1, None, 1.0)
    assert (simpo.train.lr, cpo.train.lr) == (5e-7, 1e-6)
    assert composed("simpo", "loss.type=[cpo]", "loss.beta=0.3").loss.beta == 0.3


def test_they_are_planned_as_dpo_is_but_for_the_time_of_its_reference():
    same_settings = ["model=qwen2_5_7b", "hw=a100_40g", "method=lora", "train.global_batch=32"]
    dpo, *others = (choose(Request(stage, same_settings).compose)[1] for stage in ("dpo", "orpo", "simpo"))
    for plan in others:
        assert (plan.memory_gib, plan.micro_batch_tokens) == (dpo.memory_gib, dpo.micro_batch_tokens)
        assert plan.step_seconds < dpo.step_seconds


@each_loss
def test_every_size_has_a_higher_learning_rate_for_adapters(loss):
    for size in Groups().choices("size"):
        full, lora = (composed(*LOSSES[loss], "model=zephyr", f"size={size}", f"method={m}") for m in ("full", "lora"))
        assert 0 < full.train.lr < lora.train.lr


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ("simpo loss.type=cpo loss.gamma_beta_ratio=0.5", "cpo would ignore loss.gamma_beta_ratio, which is for simpo"),
        ("orpo loss.nll_weight=0", "orpo would ignore loss.nll_weight, which is for simpo and cpo"),
        ("simpo loss.nll_on_prompt=false", "would ignore loss.nll_on_prompt, which is for orpo"),
        ("dpo loss.nll_weight=1", "sigmoid would ignore loss.nll_weight"),
        ("orpo loss.label_smoothing=0.1", "would ignore loss.label_smoothing"),
        ("simpo loss.gamma_beta_ratio=-1", "0 or more"),
        ("simpo loss.nll_weight=nan", "0 or more"),
        ("simpo loss.gamma=1", "Did you mean 'loss.gamma_beta_ratio'"),
        ("simpo trl.simpo_gamma=1", "gamma divided by loss.beta"),
        ("simpo trl.cpo_alpha=1", "set loss.nll_weight"),
        ("simpo trl.ld_alpha=1", "no field 'ld_alpha'"),
        ("simpo loss.type=cpp", "Did you mean 'cpo'"),
        ("simpo loss.type=null", "no loss.type=null"),
        ("simpo loss.type=[simpo,cpo]", "one loss.type"),
        ("orpo loss.type=cpo", "`alignment simpo loss.type=cpo`"),
    ],
)
def test_a_setting_that_would_be_ignored_or_misread_is_refused(asked, message):
    with pytest.raises(UserError, match=message):
        composed(*asked.split())


@pytest.mark.parametrize(("loss", "before", "after"), [("orpo", 0.5, 1.0), ("simpo", 0.5, 1.0), ("cpo", 0.0, 0.5)])
def test_accuracy_is_by_the_losss_own_reward_before_and_after(loss, before, after):
    recipe = composed(*LOSSES[loss], "model=zephyr")
    rows = [{"prompt_ids": [n], "chosen_ids": [1] * 4, "rejected_ids": [2] * 2} for n in range(2)]
    held = label_metrics.Labelled.of(recipe.stage, rows)
    figures = label_metrics.fit_figures(held, -np.array([2.0, 4, 6, 4]), -np.array([6.0, 4, 10, 4]), recipe.loss)
    assert (figures["accuracy"].before, figures["accuracy"].value) == (before, after)
    assert (figures["chosen_loss"].before, figures["chosen_loss"].value) == (2.0, 1.0)
    assert ("preference_loss" in figures) == (loss == "simpo")
    if loss == "simpo":  # Margins of 3 and 1, against a gamma of 1.
        assert figures["preference_loss"].value == pytest.approx((math.log1p(math.exp(-2)) + math.log(2)) / 2)


@pytest.mark.slow
def test_the_report_and_compare_know_them(lab):
    runs = [lab.train(*asked, "data.eval_fraction=0.3", "loss.beta=0.5") for asked in LOSSES.values()]
    titles = {chart.title for chart in charts.curves(runs[0].metrics())}
    assert {
        "SFT loss on the chosen answers",
        "Log odds ratio",
        "Implicit reward",
        "Accuracy on training pairs",
    } <= titles
    assert all("Loss per token of chosen answers" in (run.folder / "report.html").read_text() for run in runs)
    assert [each["text"][:23] for each in compare.compare(runs[1:])["cautions"]] == ["Each loss ranks answers"]


@pytest.mark.slow
def test_a_pipeline_leads_from_sft_to_cpo(lab):
    assert cli.main(["pipeline", "stages=[sft,simpo]", "simpo.loss.type=cpo", *lab.overrides(name="both")]) == 0
    recipe = Run(lab.folder / "both/simpo").recipe()
    assert (recipe.model.path, recipe.loss.nll_weight) == (str(lab.folder / "both/sft"), 1.0)


@pytest.mark.slow
@pytest.mark.skipif(not POLITE.is_file(), reason="the real data is not here")
@each_loss
def test_the_shipped_defaults_make_the_demo_model_better(tmp_path, loss):
    assert cli.main([*LOSSES[loss], f"data.path={POLITE}", f"output_dir={tmp_path / 'run'}"]) == 0
    evaluation = json.loads(Run(tmp_path / "run").eval_file.read_text())
    assert evaluation["verdict"] == "better", evaluation["reason"]

import importlib.util
import json
import math

import pytest
import torch

from alignment.errors import UserError
from alignment.models.sharded import trainable
from alignment.recipe.compose import Request
from alignment.results.export import export
from alignment.running import jobs
from alignment.runs import Run
from tests.support import STAGES, distance, load_plainly, weights_of
from tests.training.method_support import PLAIN, assert_resumes_to_the_same_bits, changes, launched, starting_weights
from tests.training.online_support import online_lab

LAST = ("method=freeze", "freeze.layers=1")
needs_deepspeed = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="deepspeed is not installed")


def moved(run, start):
    return {name for name, change in changes(run, start).items() if change.any()}


@pytest.mark.parametrize("stage", STAGES)
def test_only_the_last_layer_moves_and_the_rest_is_saved_unrounded(lab, capsys, stage):
    run = lab.train(stage, *LAST, *PLAIN, "hw.precision=bf16", "train.weight_decay=0.1")
    start = starting_weights(lab.model)
    assert moved(run, start) == {name for name in start if name.startswith("model.layers.1.")}
    assert weights_of(run).keys() == (
        start.keys() - {"lm_head.weight"} | {"score.weight"} if stage == "reward" else start.keys()
    )
    assert f"Training: model.layers.1 (whole){'; score' * (stage == 'reward')}." in capsys.readouterr().out
    if stage == "dpo":
        assert run.metrics()[0]["loss"] == pytest.approx(math.log(2), abs=0.01)


def test_frozen_weights_are_held_in_half_precision_and_the_others_start_unrounded(lab):
    model = lab.built("sft", *LAST, *PLAIN, "hw.precision=bf16").trainer.model
    start = starting_weights(lab.model)
    assert {each.dtype for each in model.parameters() if not each.requires_grad} == {torch.bfloat16}
    assert all(
        each.dtype == torch.float32 and torch.equal(each, start[name]) for name, each in trainable(model).items()
    )


def test_a_step_is_that_of_full_tuning_on_those_weights(lab):
    step = (*PLAIN, "train.optimizer=sgd", "train.lr=0.1", "train.max_steps=1", "train.max_grad_norm=0")
    start = starting_weights(lab.model)
    full = changes(lab.train("dpo", "method=full", *step), start)
    run = lab.train(
        "dpo", "method=freeze", "freeze.modules=[layers.0.mlp,'[qv]_proj',norm]", "hw.checkpointing=true", *step
    )
    names = moved(run, start)
    assert names == {n for n in start if any(part in n for part in ("0.mlp", "q_proj", "v_proj", "model.norm"))}
    assert distance(*({name: each[name] for name in names} for each in (changes(run, start), full))) < 1e-4


def test_the_backward_pass_stays_out_of_frozen_layers_under_checkpointing(lab):
    trainer = lab.built("sft", *LAST, *PLAIN, "hw.checkpointing=true", "train.max_steps=1").trainer
    seen = []
    trainer.model.model.layers[0].register_forward_hook(lambda layer, inputs, output: seen.append(output.requires_grad))
    trainer.train()
    assert seen and not any(seen)


@pytest.mark.parametrize(("tied", "shared"), [(True, True), (False, False)])
def test_the_rows_of_new_tokens_train_and_no_others(lab, tiny, tied, shared):
    folder = tiny(tie_word_embeddings=tied)
    settings = (f"model.path={folder}", f"hw.share_prefixes={shared}", "train.weight_decay=0.1", "eval.enabled=false")
    model, start = load_plainly(lab.train("sft", *LAST, *settings)), starting_weights(folder)
    for table, name in ((model.model.embed_tokens, "model.embed_tokens.weight"), (model.lm_head, "lm_head.weight")):
        before = start.get(name, start["model.embed_tokens.weight"])
        assert torch.equal(table.weight[: len(before)], before)
        assert (table.weight[len(before) :] - before.mean(0)).abs().amax(1).min() > 1e-4


@pytest.mark.parametrize(("family", "table"), [("gpt2", "wte"), ("opt", "embed_tokens")])
def test_an_embedding_trains_beside_half_precision_layers(lab, tiny, family, table):
    settings = ("method=freeze", f"freeze.modules=[{table}]", f"model.path={tiny(family)}", "hw.precision=bf16")
    (name,) = moved(lab.train("sft", *settings, *PLAIN), starting_weights(tiny(family)))
    assert table in name


def test_a_pattern_that_matches_nothing_is_refused_on_an_unlisted_architecture(lab, tiny):
    with pytest.raises(UserError, match="freeze.modules has 'q_proj', which matches nothing.*query_key_value"):
        lab.train("sft", "method=freeze", "freeze.modules=[mlp,q_proj]", f"model.path={tiny('gpt_neox')}")


def test_a_stopped_run_resumes_to_the_same_bits(lab):
    assert_resumes_to_the_same_bits(lab, "dpo", *LAST, "hw.precision=bf16")


def test_it_continues_an_adapter_and_is_evaluated(lab):
    earlier = lab.train("sft", "eval.enabled=false")
    run = lab.train("sft", *LAST, f"model.path={earlier.folder}", "data.eval_fraction=0.2", "train.epochs=2")
    merged = load_plainly(earlier).merge_and_unload().state_dict()
    name = "model.layers.0.mlp.up_proj.weight"
    assert torch.allclose(weights_of(run)[name], merged[name], atol=1e-7)
    result = json.loads(run.eval_file.read_text())
    assert result["loss"] < result["loss_before"]


@pytest.mark.parametrize(
    "method",
    [
        "freeze freeze.layers=8 freeze.modules=[layers.20.mlp]",
        pytest.param("galore galore.layerwise=true galore.targets=[layers.31]", marks=pytest.mark.slow),
        pytest.param("mezo hw.devices=2 hw.sharding=device_map", marks=pytest.mark.slow),
    ],
)
def test_settings_for_a_large_model_are_rehearsed_on_a_tiny_one(lab, method):
    settings = ["model=llama2_7b", "hw=a100_80g", *f"method={method}".split(), "train.global_batch=4", "train.lr=1e-5"]
    assert (
        jobs.train(Request("dpo", [*settings, "smoke=true", "eval.enabled=false", f"output_dir={lab.folder}/run"])) == 0
    )
    assert len(Run(lab.folder / "run").metrics()) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "method", ["freeze freeze.layers=1", "galore galore.update_gap=2", "galore galore.layerwise=true"]
)
@pytest.mark.parametrize("stage", ["rloo", "grpo"])
def test_an_online_stage_trains_and_resumes_with_these_methods(lab, stage, method):
    lab = online_lab(lab)
    assert_resumes_to_the_same_bits(lab, stage, *f"method={method}".split(), "hw.precision=bf16")
    kl = [line["kl"] for line in Run(lab.folder / "resumed").metrics()]
    assert kl[0] == 0 and kl[-1] != 0


@pytest.mark.slow
@pytest.mark.parametrize("method", ["freeze", "galore", "mezo", "mezo mezo.lora=true"])
@pytest.mark.parametrize("stage", ["sft", "reward"])
def test_every_method_is_evaluated_and_exports(lab, stage, method):
    run = lab.train(stage, *f"method={method}".split(), "hw.precision=bf16", "train.lr=1e-4", "data.eval_fraction=0.2")
    assert json.loads(run.eval_file.read_text())["rows"] > 0
    assert export(run, lab.folder / "out")["largest"] < 1e-3


@pytest.mark.slow
@needs_deepspeed
def test_zero3_refuses_new_tokens_on_the_plain_path(lab):
    with pytest.raises(UserError, match="hw.sharding=fsdp"):
        lab.train("sft", *LAST, "hw.devices=2", "hw.sharding=zero3", "hw.share_prefixes=false")


@pytest.mark.slow
@pytest.mark.parametrize(
    "sharding", ["ddp", "fsdp", *(pytest.param(name, marks=needs_deepspeed) for name in ("zero2", "zero3"))]
)
def test_every_strategy_takes_the_same_steps(lab, tiny, sharding):
    same = (*LAST, "train.adam_epsilon=1e-4", "train.save_steps=2", "eval.enabled=false")
    cases = [("dpo", *same, *PLAIN), ("reward", *same), ("sft", *same)]
    tied = f"model.path={tiny(tie_word_embeddings=True)}"
    plain = ("hw.share_prefixes=false", *(PLAIN if sharding == "zero3" else ()))
    cases += [("sft", *same, tied), ("sft", *same, tied, *plain)]
    for run, case in zip(launched(lab, ("hw.devices=2", f"hw.sharding={sharding}"), cases), cases, strict=True):
        assert distance(weights_of(run), weights_of(lab.train(*case))) < 1e-5

import copy
import json

import pytest
import torch
from galore_torch import GaLoreAdafactor, GaLoreAdamW

from alignment.errors import RunFailed, UserError
from alignment.models.tiny import tiny_model
from alignment.planning.planner import choose
from alignment.training.methods import galore, noise
from tests.support import STAGES, distance, weights_of
from tests.training.method_support import PLAIN, assert_resumes_to_the_same_bits, changes, launched, starting_weights

GALORE = ("method=galore", "galore.rank=8", "galore.update_gap=2")


def step_on_random_gradients(model, optimizer, step):
    generator = torch.Generator().manual_seed(step)
    for parameter in model.parameters():
        parameter.grad = torch.randn(parameter.shape, generator=generator).bfloat16().to(parameter.dtype)
    optimizer.step()


def stepped(lab, *overrides, steps=3):
    trainer = lab.built("sft", *GALORE, *PLAIN, *overrides).trainer
    start, optimizer = copy.deepcopy(trainer.model.state_dict()), trainer.create_optimizer()
    for trainer.state.global_step in range(steps):
        step_on_random_gradients(trainer.model, optimizer, trainer.state.global_step)
    return {
        name: value.double() - start[name].double() for name, value in trainer.model.state_dict().items()
    }, optimizer


@pytest.mark.parametrize(
    ("name", "library", "options"),
    [
        ("adamw", GaLoreAdamW, {"eps": 1e-8, "no_deprecation_warning": True}),
        ("adafactor", GaLoreAdafactor, {"scale_parameter": False, "relative_step": False}),
    ],
)
def test_steps_are_the_librarys(lab, monkeypatch, name, library, options):
    monkeypatch.setattr(galore, "UPDATE_BLOCK", 4096)
    ours, _ = stepped(lab, f"train.optimizer={name}", "train.weight_decay=0.1")
    model = lab.built("sft", "method=full", *PLAIN).trainer.model
    named = dict(model.named_parameters())
    projection = {"rank": 8, "update_proj_gap": 2, "scale": 2.0, "proj_type": "std"}
    groups = [
        {"params": [p for n, p in named.items() if "_proj" in n], "weight_decay": 0.1, **projection},
        {"params": [p for n, p in named.items() if "embed" in n or "head" in n], "weight_decay": 0.1},
        {"params": [p for n, p in named.items() if "norm" in n]},
    ]
    optimizer, start = library(groups, lr=1e-3, **options), starting_weights(lab.model)
    for step in range(3):
        step_on_random_gradients(model, optimizer, step)
    assert distance(ours, {name: value.detach().double() - start[name] for name, value in named.items()}) < 1e-4


def test_the_8_bit_form_follows_adamw_with_state_in_bytes(lab, monkeypatch):
    from bitsandbytes.optim import GlobalOptimManager

    # What an earlier 8-bit run in this process leaves behind, for its embedding.
    monkeypatch.setitem(GlobalOptimManager.get_instance().index2config, (0, 0), {"optim_bits": 32})
    ours, optimizer = stepped(lab, "train.optimizer=adamw_8bit", "galore.rank=32")
    exact, _ = stepped(lab, "galore.rank=32")
    assert all(distance({name: ours[name]}, {name: exact[name]}) < 0.1 for name in exact)
    assert any(getattr(state.get("state1"), "dtype", None) == torch.uint8 for state in optimizer.state.values())


def test_state_is_of_low_rank_and_only_for_the_targets(lab):
    change, optimizer = stepped(lab, "galore.targets=[mlp]", steps=1)
    projected = [state for state in optimizer.state.values() if "basis" in state]
    assert len(projected) == 6
    for state in projected:
        assert [state[name].untyped_storage().nbytes() for name in ("basis", "exp_avg")] == [4 * 8 * 64, 4 * 8 * 128]
    ranks = {
        name: int(torch.linalg.matrix_rank(change[f"model.layers.0.{name}.weight"], rtol=1e-4))
        for name in ("mlp.up_proj", "self_attn.k_proj")
    }
    assert ranks == {"mlp.up_proj": 8, "self_attn.k_proj": 32}


def test_an_update_far_below_half_precisions_grid_still_counts(lab, monkeypatch):
    monkeypatch.setattr(galore, "UPDATE_BLOCK", 4096)
    monkeypatch.setattr(noise, "noise_span", lambda weights: 3000)
    (half, optimizer), (exact, _) = (stepped(lab, "train.lr=2e-6", f"hw.precision={each}") for each in ("bf16", "fp32"))
    assert {parameter.dtype for parameter in optimizer.state} == {torch.bfloat16}
    along = sum((half[name] * exact[name]).sum() for name in exact) / sum(
        each.square().sum() for each in exact.values()
    )
    assert along == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_randomized_svd_finds_the_same_subspace(lab, side):
    recipe = lab.request("sft", *GALORE, "galore.svd=randomized").compose()
    torch.manual_seed(0)
    gradient = torch.randn(90, 8) @ torch.randn(8, 70) + 0.05 * torch.randn(90, 70)
    ours = galore._Projector(recipe, 0, lambda: None).get_orthogonal_matrix(gradient, 8, side)
    exact = galore.GaLoreProjector(8).get_orthogonal_matrix(gradient, 8, side)
    assert ours.shape == exact.shape
    assert (ours.T @ exact if side == "left" else ours @ exact.T).square().sum() == pytest.approx(8, abs=1e-3)


@pytest.mark.sample(2)
@pytest.mark.parametrize("stage", STAGES)
def test_layerwise_updates_are_the_same(lab, tiny, capsys, stage):
    settings = (*GALORE, f"model.path={tiny(tie_word_embeddings=True)}", "train.max_grad_norm=0", "eval.enabled=false")
    whole = lab.train(stage, *settings)
    assert "GaLore: projecting 14 matrices by exact SVD on cpu" in capsys.readouterr().out
    layerwise = lab.train(stage, *settings, "galore.layerwise=true", "hw.checkpointing=true")
    assert distance(weights_of(layerwise), weights_of(whole)) < 1e-6
    assert [line["grad_norm"] for line in layerwise.metrics()] == pytest.approx(
        [line["grad_norm"] for line in whole.metrics()], rel=1e-4
    )


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    "form",
    [
        "hw.precision=fp32",
        "hw.precision=bf16 galore.svd=randomized galore.layerwise=true",
        "hw.precision=bf16 train.optimizer=adamw_8bit galore.rank=32",
        pytest.param("train.optimizer=adafactor", marks=pytest.mark.slow),
    ],
)
def test_a_stopped_run_resumes_to_the_same_bits_across_a_new_projection(lab, form):
    assert_resumes_to_the_same_bits(lab, "sft", *GALORE, *form.split())


def test_it_lowers_held_out_loss_and_saves_what_it_trained(lab):
    run = lab.train("sft", *GALORE, "hw.precision=bf16", "data.eval_fraction=0.2", "train.epochs=2")
    result = json.loads(run.eval_file.read_text())
    assert result["loss"] < result["loss_before"] - 0.1
    assert json.loads((run.model / "config.json").read_text())["dtype"] == "bfloat16"
    later = lab.request("dpo", f"model.path={run.folder}", "hw.precision=bf16")
    assert choose(later.compose)[1].deviations == []


def test_a_trial_pass_updates_nothing(lab):
    trainer = lab.built("sft", *GALORE, *PLAIN, "galore.layerwise=true", "train.weight_decay=0.1").trainer
    optimizer = trainer.create_optimizer()
    trainer.try_pass(trainer.trial_batch([trainer.rows[0]]))
    assert not optimizer.state
    assert distance(trainer.model.state_dict(), starting_weights(lab.model)) == 0


def test_a_gradient_that_is_not_finite_meets_the_guard_and_not_the_svd(lab):
    from alignment.training.guards import Guards

    trainer = lab.built("sft", *GALORE, *PLAIN).trainer
    trainer.model.model.layers[0].mlp.up_proj.weight.register_hook(lambda gradient: gradient * torch.nan)
    trainer.add_callback(Guards(trainer))
    with pytest.raises(RunFailed, match="gradients are not finite at step 1"):
        trainer.train()


def test_every_target_must_match_on_an_unlisted_architecture(lab, tiny):
    with pytest.raises(UserError, match="galore.targets has 'q_proj', which matches nothing"):
        lab.train("sft", *GALORE, "galore.targets=[mlp,q_proj]", f"model.path={tiny('gpt_neox')}")


def test_stacked_experts_are_refused_whatever_the_architecture_is_called(lab):
    with pytest.raises(UserError, match="experts are stacked"):
        galore.projected_matrices(tiny_model("qwen3_moe"), lab.request("sft", *GALORE).compose())


@pytest.mark.slow
def test_two_ranks_take_the_same_steps(lab):
    same = (*GALORE, *PLAIN, "train.adam_epsilon=1e-4", "galore.update_gap=10")
    cases, start = [("sft", *same), ("dpo", *same, "galore.svd=randomized")], starting_weights(lab.model)
    for run, case in zip(launched(lab, ("hw.devices=2",), cases), cases, strict=True):
        assert distance(changes(run, start), changes(lab.train(*case), start)) < 1e-3

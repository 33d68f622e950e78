import copy
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from alignment.models.layers import device_map
from alignment.models.sharded import trainable
from alignment.models.tiny import tiny_model
from alignment.training.methods.noise import Noise
from alignment.training.methods.perturbation import Perturber
from tests.support import STAGES, distance, weights_of, write_pairs
from tests.training.method_support import PLAIN, assert_resumes_to_the_same_bits, changes, launched, starting_weights

MEZO = ("method=mezo", "train.lr=1e-4")


def noise_of(noise, parameters):
    return {
        name: torch.cat([values * sign for _, values, sign in noise.normal(number, parameter)]).view_as(parameter)
        for number, (name, parameter) in enumerate(parameters.items())
    }


def flat(tensors):
    return torch.cat([each.double().flatten() for each in tensors])


def first_step(lab, stage, *overrides):
    """A trainer before its first step, that step's passes, and their true gradient."""
    trainer = lab.built(stage, *MEZO, *PLAIN, *overrides).trainer
    trainer.create_optimizer()
    answers = [answer for batch in trainer.reference_batches() for answer in batch] if trainer.uses_reference else []
    # Away from the policy, so that KTO's KL term is not 0.
    trainer.reference = {
        answer.key: value - 3 for answer, value in zip(answers, answers and trainer.score(answers), strict=True)
    }
    batches, _ = trainer.get_batch_samples(iter(trainer.step_batches(0)), trainer.plan.accumulation, "cpu")
    trainer.model.train()
    trainer.seed_step()
    loss = sum(trainer.compute_loss(trainer.model, batch) for batch in batches)
    return trainer, batches, flat(torch.autograd.grad(loss, list(trainable(trainer.model).values())))


@pytest.mark.parametrize(
    "case",
    [
        *STAGES,
        "dpo hw.share_prefixes=false",
        "sft tied",
        "sft tied mezo.lora=true lora.dropout=0.3 model.template=chatml",
        "reward mezo.lora=true",
    ],
)
def test_the_slope_is_the_gradient_along_the_noise(lab, tiny, case):
    stage, *overrides = case.replace("tied", f"model.path={tiny(tie_word_embeddings=True)}").split()
    trainer, batches, gradient = first_step(lab, stage, "hw.micro_batch=2", "mezo.eps=1e-4", *overrides)
    for seed in range(3):
        noise = Noise(seed, 0, trainer.perturber.size)
        along = gradient @ flat(noise_of(noise, trainable(trainer.model)).values())
        assert trainer.slope_along(noise, batches) == pytest.approx(float(along), abs=0.02 * float(gradient.norm()))


def test_the_estimate_averages_to_the_true_gradient(lab, tiny):
    sizes = {
        "hidden_size": 4,
        "intermediate_size": 4,
        "num_hidden_layers": 1,
        "head_dim": 2,
        "tie_word_embeddings": True,
    }
    trainer, batches, gradient = first_step(
        lab, "sft", f"model.path={tiny(**sizes)}", "mezo.eps=1e-4", "train.global_batch=1"
    )
    seeds, total = 400, 0
    for step in range(seeds):
        noise = Noise(0, step, trainer.perturber.size)
        total += trainer.slope_along(noise, batches) * flat(noise_of(noise, trainable(trainer.model)).values())
    mean = total / seeds
    assert mean @ gradient / gradient.square().sum() == pytest.approx(1, abs=0.2)
    # What independent Gaussian noise gives in this many dimensions.
    assert torch.cosine_similarity(mean, gradient, 0) == pytest.approx((1 + len(gradient) / seeds) ** -0.5, rel=0.15)


def test_noise_is_standard_normal_and_uncorrelated_between_blocks_weights_and_steps():
    weights = {"a": torch.empty(3 * 2**16), "b": torch.empty(2**16)}
    rows = torch.cat([flat(noise_of(Noise(1, step, 1), weights).values()).view(4, -1) for step in range(3)])
    assert (rows @ rows.T / 2**16 - torch.eye(12)).abs().max() < 0.03
    assert rows.pow(4).mean() == pytest.approx(3, abs=0.1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@settings(max_examples=15)
@given(st.floats(-4, 4).filter(lambda value: abs(value) > 1e-3), st.integers(0, 99))
def test_rounding_is_unbiased_and_keeps_what_needs_none(dtype, value, step):
    weight, noise = torch.empty(70_000, dtype=dtype), Noise(0, step, 1)
    noise.round_into(0, weight, torch.full(weight.shape, value))
    assert weight.double().mean() == pytest.approx(value, rel=0.02 * torch.finfo(dtype).eps)
    kept = weight.clone()
    noise.round_into(0, weight, weight.float())
    assert torch.equal(weight, kept)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["llama", "opt", "gpt2", "qwen2_moe"])
def test_a_pass_sees_every_weight_perturbed_once_and_leaves_every_bit(family, dtype):
    model, ids = tiny_model(family).to(dtype).eval(), torch.arange(3, 12)[None]
    perturber, noise, start = Perturber(model), Noise(0, 0, 1), copy.deepcopy(model)
    with perturber.perturbed(noise, 1e-2):
        logits = model(ids).logits
    with pytest.raises(ZeroDivisionError), perturber.perturbed(noise, -1e-2):
        next(iter(perturber.layers)).register_forward_pre_hook(lambda *_: 1 / 0)
        model(ids)
    assert distance(model.state_dict(), start.state_dict()) == 0
    with torch.no_grad():
        for name, values in noise_of(noise, trainable(start)).items():
            start.get_parameter(name).copy_(start.get_parameter(name) + 1e-2 * values)
        assert distance({"": logits}, {"": start(ids).logits}) < 20 * torch.finfo(dtype).eps


def test_an_update_goes_down_the_slope_on_schedule_with_no_state(lab):
    run = lab.train("sft", *MEZO, *PLAIN, "train.schedule=linear", "train.max_grad_norm=0.5")
    parameters = trainable(tiny_model("llama"))
    expected = dict.fromkeys(parameters, 0)
    for step, line in enumerate(run.metrics()):
        assert line["learning_rate"] == pytest.approx(1e-4 * (1 - step / 3))
        size = line["learning_rate"] * max(-0.5, min(0.5, line["projected_gradient"]))
        expected = {
            name: expected[name] - size * values for name, values in noise_of(Noise(42, step, 1), parameters).items()
        }
    assert distance(changes(run, starting_weights(lab.model)), expected) < 1e-3


def sixteen(lab, stage):
    rows = write_pairs(lab.folder / "many.jsonl", 40)
    return (stage, *MEZO, *PLAIN, f"data.path={rows}", "train.global_batch=16", "train.max_steps=3")


def assert_same_steps(run, whole, lab):
    start = starting_weights(lab.model)
    assert distance(changes(run, start), changes(whole, start)) < 1e-3
    assert [line["num_tokens"] for line in run.metrics()] == [line["num_tokens"] for line in whole.metrics()]


@pytest.mark.sample(1)
@pytest.mark.parametrize("stage", ["sft", "dpo", "kto"])
def test_four_passes_of_four_are_one_batch_of_sixteen(lab, stage):
    runs = [lab.train(*sixteen(lab, stage), f"hw.micro_batch={size}") for size in (4, 16)]
    assert_same_steps(*runs, lab)
    if stage == "dpo":
        assert runs[0].metrics()[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)


@pytest.mark.slow
def test_two_ranks_are_one_batch_of_sixteen_with_no_ddp_wrapper(lab):
    looking = ("mezo.eval_steps=1", "data.eval_fraction=0.2", "train.save_steps=2")
    cases = [(*sixteen(lab, stage), *looking) for stage in STAGES] + [
        (*sixteen(lab, "dpo"), *looking, "mezo.lora=true")
    ]
    for run, case in zip(launched(lab, ("hw.devices=2", "hw.micro_batch=4"), cases), cases, strict=True):
        whole = lab.train(*case, "hw.micro_batch=16")
        if run.recipe().mezo.lora:
            assert distance(weights_of(run), weights_of(whole)) < 1e-6
        else:
            assert_same_steps(run, whole, lab)
        assert run.metrics()[-1]["eval_loss"] == pytest.approx(whole.metrics()[-1]["eval_loss"], rel=1e-4)


@pytest.mark.parametrize("case", ["kto hw.precision=bf16", "sft mezo.lora=true lora.dropout=0.1 train.schedule=cosine"])
def test_a_stopped_run_resumes_to_the_same_bits(lab, case):
    stage, *overrides = case.split()
    assert_resumes_to_the_same_bits(lab, stage, *MEZO, "mezo.eval_steps=2", "data.eval_fraction=0.2", *overrides)


def test_looking_at_held_out_loss_changes_nothing(lab, recwarn):
    settings = (*MEZO, "data.eval_fraction=0.3", "train.max_steps=4", "train.log_steps=3", "train.dropout=true")
    settings += ("eval.enabled=false",)
    looked = lab.train("sft", *settings, "mezo.eval_steps=2", "train.save_steps=1")
    assert distance(weights_of(looked), weights_of(lab.train("sft", *settings, "train.eval_steps=0"))) == 0
    losses = {line["step"]: line["eval_loss"] for line in looked.metrics() if "eval_loss" in line}
    assert list(losses) == [2, 4]
    assert not [each for each in recwarn if "adam" in str(each.message).lower() or "optimizer" in str(each.message)]


@pytest.mark.sample(1)
@pytest.mark.parametrize("family", ["llama", "opt", "gpt2"])
def test_a_device_map_places_everything_and_its_hooks_change_nothing(lab, tiny, family, monkeypatch):
    from accelerate import dispatch_model
    from accelerate.utils import check_device_map

    from alignment.training import build

    def load_with_hooks(*args):
        start = load(*args)
        placed = device_map(start.model, [0, 1, 1])
        check_device_map(start.model, placed)
        assert [card for card in placed.values() if card] == [1, 2]
        dispatch_model(start.model, dict.fromkeys(placed, "cpu"), force_hooks=True)
        return start

    load, case = build.load_start, ("dpo", *MEZO, *PLAIN, f"model.path={tiny(family)}", "train.max_steps=2")
    plain = lab.train(*case)
    monkeypatch.setattr(build, "load_start", load_with_hooks)
    assert distance(weights_of(lab.train(*case)), weights_of(plain)) < 1e-6

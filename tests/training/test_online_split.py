"""Two ranks, under every strategy, draw the samples and take the steps of one."""

import contextlib
import itertools
import json
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.integrations.deepspeed import HfDeepSpeedConfig, is_deepspeed_zero3_enabled, unset_hf_deepspeed_config
from transformers.integrations.fsdp import is_fsdp_enabled

from alignment.training import split_sampling, strategy
from tests import sampling_worker
from tests.support import plan_of
from tests.training import test_same_experiment
from tests.training.online_support import online_lab, stopping_folder
from tests.training.test_mapped_resume import SAVING, assert_resumed
from tests.training.test_ppo import pipeline
from tests.training.test_routing import UNBALANCED, listed  # noqa: F401
from tests.training.test_same_experiment import assert_same, launched, needs_deepspeed, opened

STREAMED, HALF = "online.gathered_layers=0", "online.gathered_layers=1"
SPLIT = ["fsdp", pytest.param("zero3", marks=needs_deepspeed)]
EVERY = ["ddp", pytest.param("zero2", marks=needs_deepspeed), *SPLIT]
UPDATES = "online.epochs=2 online.mini_batches=2"
LOADS_A_MODEL = """
import functools, torch, transformers

def load():
    return transformers.AutoModelForCausalLM.from_pretrained({folder!r})

early, late = load(), functools.cache(load)

def score(completions):
    ids = [torch.tensor([[2, *text.encode()]]) for text in completions]
    return [float((early(each).logits + late()(each).logits)[0, -1, 5].detach()) for each in ids]
"""


@pytest.fixture
def online(lab, monkeypatch):
    """11 prompts in steps of 5 are dealt out as 3 and 2, and end with one that leaves a rank without any."""
    monkeypatch.setattr(test_same_experiment, "BATCH", dict.fromkeys(("rloo", "grpo", "ppo"), 5))
    return online_lab(lab)


def seen(run):
    return [json.loads(file.read_text()) for file in sorted(run.folder.glob("seen-*.json"))]


def model(lab, family):
    return f"model.path={stopping_folder(lab.model.parent, family)}"


def on_two_ranks(lab, hardware, cases, worker):
    pins = f"hw.devices=2 hw.sharding={hardware}".split()
    return launched(lab, pins, [case.split() for case in cases], f"tests.{worker}")


def compare(lab, hardware, cases):
    # GRPO's KL is of second order in the reference's error, so only its gradient can show that.
    cases = [case + " loss.beta=1" * case.startswith("grpo") for case in cases]
    runs = on_two_ranks(lab, hardware, cases, "sampling_worker")
    for run, case in zip(runs, cases, strict=True):
        sampling_worker.record(alone := opened(lab, *case.split(), "hw.micro_batch=5"))
        (one,), (first, second) = seen(alone), seen(run)
        assert [] in second["samples"], case
        both = [sorted(mine + yours) for mine, yours in zip(first["samples"], second["samples"], strict=True)]
        assert both == list(map(sorted, one["samples"])), case
        assert_same(run, alone)
        if (gathered := plan_of(run).gathered_layers) is not None:
            assert first["whole"] == min(gathered + 1, one["whole"]) and not first["stray"], case
    return runs


@needs_deepspeed
def test_a_model_besides_the_policy_is_kept_from_both_ways_of_loading_split(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    for name in ("ACCELERATE_USE_FSDP", "FSDP_CPU_RAM_EFFICIENT_LOADING"):
        monkeypatch.setenv(name, "True")
    config = HfDeepSpeedConfig({"zero_optimization": {"stage": 3}})
    try:
        with strategy.loading_whole():
            assert not is_deepspeed_zero3_enabled() and not is_fsdp_enabled()
        assert config.is_zero3() and is_deepspeed_zero3_enabled() and is_fsdp_enabled()
    finally:
        unset_hf_deepspeed_config()


@given(st.lists(st.integers(0, 2), max_size=8), st.integers(0, 4))
def test_a_rank_gathers_the_same_layers_in_the_same_order_whichever_it_calls(calls, rounds_of_others):
    layers, whole, order, rounds = [torch.nn.Identity() for _ in range(3)], [], [], itertools.count()

    @contextlib.contextmanager
    def gathered(units):
        whole.extend(units), order.extend(units)
        yield
        whole.clear()

    with (
        mock.patch.object(split_sampling, "_gathered", gathered),
        mock.patch.object(torch.distributed, "all_reduce", lambda busy: busy.add_(next(rounds) < rounds_of_others)),
        split_sampling._Stream({layer: [number] for number, layer in enumerate(layers)}, torch.device("cpu")),
    ):
        for number in calls:
            layers[number](None)
            assert whole == [number]
    own = len(calls[:1]) + sum(later <= earlier for earlier, later in itertools.pairwise(calls))
    assert order == [0, 1, 2] * max(own, rounds_of_others) and not whole


@pytest.mark.slow
@pytest.mark.parametrize("sharding", EVERY)
def test_two_ranks_give_the_samples_and_steps_of_one(online, sharding):
    cases = [
        "grpo method=full hw.micro_batch=1 hw.checkpointing=true",
        f"rloo method=full {STREAMED} trl.normalize_advantages=true hw.micro_batch=2",
        "rloo method=lora hw.micro_batch=2",
        f"grpo method=lora {STREAMED}",
        "grpo method=qlora",
        f"rloo method=qlora lora.use_dora=true {HALF}",
        f"grpo lora.use_dora=true {STREAMED}",
    ]
    compare(online, sharding, cases if sharding in ("fsdp", "zero3") else cases[:4])


@pytest.mark.slow
@pytest.mark.parametrize("sharding", EVERY)
def test_ppo_and_several_updates_do_too(online, sharding):
    settings, _ = pipeline(online)
    separate = " ".join(each for each in settings if each.startswith(("model.", "online.reward", "ppo.")))
    cases = [
        f"ppo method=full {UPDATES} hw.micro_batch=1 hw.checkpointing=true",
        f"ppo {UPDATES} online.samples_per_prompt=1 ppo.value_lr=3e-4 ppo.kl_target=1e-3 ppo.kl_horizon=24 {HALF}",
        f"ppo {separate} {UPDATES} hw.micro_batch=2 hw.checkpointing=true {STREAMED}",
        f"ppo {separate} method=full online.epochs=1",
        f"grpo method=full {UPDATES} hw.micro_batch=1",
        "rloo online.epochs=3 online.stop_kl=1e-12",
    ]
    if sharding != "ddp":  # A value model of another architecture, in 4 bits, and with rows for new tokens.
        other = online.train("reward", "online.reward=null", model(online, "gpt2"), "train.max_steps=1")
        cases.append(
            f"ppo method=qlora model.template=chatml online.reward={other.folder} ppo.value=reward online.epochs=2"
        )
    compare(online, sharding, cases)


@pytest.mark.slow
@pytest.mark.parametrize("sharding", EVERY[1:])
def test_offloaded_weights_do_too(online, sharding):
    cases = [f"grpo method=qlora {HALF}", f"ppo method=qlora {UPDATES}"]
    cases += [f"grpo method=full {UPDATES}", f"rloo method=lora {STREAMED}"] * (sharding != "fsdp")
    compare(online, f"{sharding} hw.offload=true", cases)


@pytest.mark.slow
@needs_deepspeed
def test_one_device_samples_from_layers_in_host_ram(online):
    case = ("grpo", "method=qlora", "loss.beta=1", HALF)
    [run] = launched(online, ["hw.sharding=zero3", "hw.offload=true"], [case], "tests.sampling_worker")
    sampling_worker.record(alone := opened(online, *case))
    assert_same(run, alone)
    assert seen(run) == [seen(alone)[0] | {"stray": 0}]
    assert "from host RAM for every token" in plan_of(run).notes[-1]


@pytest.mark.slow
@pytest.mark.parametrize("sharding", SPLIT)
def test_other_architectures_and_paths_do_too(online, listed, sharding):  # noqa: F811
    tied = model(online, "gpt2")
    earlier = online.train("sft", tied, "online.reward=null", "model.template=chatml", "train.max_steps=1")
    cases = [
        f"grpo {model(online, 'mixtral')} method=full {UNBALANCED} {STREAMED}",
        f"rloo {model(online, 'mixtral')} method=qlora {UNBALANCED}",
        f"rloo model.path={listed} model.trust_remote_code=true lora.targets=[q_proj] online.max_new_tokens=3 {HALF}",
        f"grpo {tied} model.template=chatml {STREAMED}",
        f"rloo model.path={earlier.folder} model.template=null {HALF}",
        f"grpo {model(online, 'mamba')} method=full {STREAMED}",
        "rloo hw.share_prefixes=false method=freeze freeze.layers=1",
    ]
    compare(online, sharding, cases)


@pytest.mark.slow
@pytest.mark.parametrize("sharding", SPLIT)
def test_reward_models_are_whole_on_every_rank_and_validation_agrees(online, sharding):
    judges = [
        online.train("reward", "online.reward=null", f"method={each}", "train.max_steps=1") for each in ("full", "lora")
    ]
    (file := online.folder / "reward.py").write_text(LOADS_A_MODEL.format(folder=str(online.model)))
    validated = f"data.eval_rows=5 train.eval_rows=1 train.eval_steps=1 train.max_steps=3 {HALF}"
    cases = [f"rloo method=full online.reward={judges[0].folder}", f"grpo online.reward={judges[1].folder} {validated}"]
    runs = compare(online, sharding, [*cases, f"grpo method=full online.reward={file}:score"])
    assert "eval_reward" in runs[1].metrics()[-1]


@pytest.mark.slow
@pytest.mark.parametrize("sharding", SPLIT)
def test_in_bf16_the_reference_is_the_start_and_a_run_resumes_to_the_same_bits(online, sharding):
    settings = f"hw.precision=bf16 train.lr=1e-2 {' '.join(SAVING)}"
    cases = [f"grpo method=full {settings} {HALF}", f"rloo method=qlora lora.use_dora=true {settings} {HALF}"]
    cases.append(f"ppo method=qlora {settings} {UPDATES}")
    for run in on_two_ranks(online, sharding, cases, "resuming_worker"):
        assert_resumed(run, 2, {})
        assert abs(run.metrics()[0]["kl"]) < 1e-6 < abs(run.metrics()[-1]["kl"])


@pytest.mark.slow
@pytest.mark.parametrize("sharding", SPLIT)
def test_vllm_gets_each_steps_weights(online, sharding):
    cases = ["ppo online.epochs=2", "grpo method=full", "grpo", *["grpo lora.use_dora=true"] * (sharding == "zero3")]
    runs = on_two_ranks(online, sharding, [f"{case} train.lr=1e-2" for case in cases], "stand_in_vllm")
    assert all(abs(run.metrics()[-1]["kl"]) > 1e-4 for run in runs)
    assert all(line["sampling/sampling_logp_difference/max"] < 1e-4 for run in runs[1:] for line in run.metrics())


@pytest.mark.slow
@pytest.mark.parametrize("sharding", SPLIT)
def test_the_plan_counts_what_is_gathered(online, tiny, sharding):
    """The weights are large beside everything else, and each rank holds half of them."""
    online.model = tiny(num_hidden_layers=12, hidden_size=256, head_dim=64, intermediate_size=768)
    short = "train.max_steps=2 train.global_batch=2 online.max_new_tokens=2 train.max_length=32 model.template=raw"
    cases = [
        f"grpo {short} lora.targets=[q_proj] hw.checkpointing=true online.gathered_layers={count}" for count in (12, 6)
    ]
    for run in on_two_ranks(online, sharding, cases, "measuring_worker"):
        plan, held = plan_of(run), json.loads((run.folder / "peaks-0.json").read_text())["training"] / 2**30
        print(f"\n{sharding}, {plan.gathered_layers} layers: planned {plan.peak_gib:.3f} GiB, held {held:.3f}")
        assert 0.9 < plan.peak_gib / held < 1.2


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("sharding", SPLIT)
def test_on_two_gpus(online, sharding, offload):
    methods = ["qlora", *["full"] * (sharding == "zero3" or not offload)]
    cases = [f"grpo hw=auto method={method} train.lr=1e-2 {layers}" for method in methods for layers in ("", STREAMED)]
    runs = on_two_ranks(online, f"{sharding} hw.offload={offload}", cases, "sampling_worker")
    for gathered, streamed in zip(runs[::2], runs[1::2], strict=True):
        # The same kernels see the same weights, so even half precision leaves the first samples alike.
        assert [each["samples"][0] for each in seen(streamed)] == [each["samples"][0] for each in seen(gathered)]
        assert seen(streamed)[0]["whole"] == 1 < seen(gathered)[0]["whole"]
        assert abs(streamed.metrics()[0]["kl"]) < 1e-3 and streamed.metrics()[-1]["kl"] != 0

"""What the planner counts and refuses for rloo and grpo, and sampling through vLLM."""

import importlib.util
import json
import random
import re

import pytest
import torch
from transformers import TrainerCallback

from alignment.errors import UserError
from alignment.judging.rewarding import require_reward
from alignment.models.sampling import Sampling, Wish, sample_sharing
from alignment.planning.online import sampling_bytes
from alignment.planning.plan import Plan
from alignment.planning.planner import choose
from alignment.recipe.compose import Request
from alignment.recipe.identity import experiment_id
from alignment.running.worker import work
from scripts.memory_check.live_tensors import LiveTensors
from tests import stand_in_vllm
from tests.support import WORDS
from tests.training.online_support import ONLINE, online_lab, stopping_model

GIB = 2**30


def planned(*overrides, stage="rloo"):
    return choose(Request(stage, ["model=zephyr", "hw=a100_80g", "method=lora", *overrides]).compose)[1]


@pytest.mark.parametrize("stage", ONLINE)
def test_a_plan_needs_no_reward_and_says_what_a_step_is(stage):
    plan = planned("online.samples_per_prompt=6", "train.global_batch=10", "hw.devices=4", stage=stage)
    assert plan.fits and plan.micro_batch * plan.accumulation * 4 >= plan.global_batch == 10
    assert "10 x 6 replies" in plan.notes[0] and "needs online.reward" in plan.notes[1]


def test_the_reference_costs_a_copy_of_what_trains_and_the_reward_its_weights(tmp_path):
    config = {"model_type": "gpt2", "n_embd": 768, "n_layer": 12, "n_head": 12, "vocab_size": 50257, "n_ctx": 1024}
    (tmp_path / "config.json").write_text(json.dumps(config | {"n_positions": 1024}))
    plan = planned(f"online.reward={tmp_path}")
    assert plan.memory_gib["reference"] == pytest.approx(plan.trainable_parameters * 4 / GIB, abs=1e-3)
    assert plan.memory_gib["reward"] == pytest.approx(124_439_808 * 2 / GIB, abs=1e-3)
    assert sum(plan.memory_gib.values()) == pytest.approx(plan.peak_gib, abs=0.01)
    free = planned("online.reward=checks.py:score", "loss.beta=0").memory_gib
    assert free["reference"] == free["reward"] == 0
    assert "not counted" in planned("online.reward=./later").notes[1]


def test_sampling_can_be_the_peak_and_a_shared_prompt_is_counted_once():
    pins = ("hw.micro_batch=1", "hw.checkpointing=true", "train.global_batch=64")
    assert planned(*pins).peak_moment == "sampling" and planned(*pins).memory_gib["cache"] == pytest.approx(16, abs=1)
    shared, plain = (
        planned("hw.micro_batch=1", "train.global_batch=1", f"hw.share_prefixes={flag}") for flag in ("true", "false")
    )
    # Four samples of 256 tokens after a prompt of 768 compute 7/16 of the tokens, and each keeps a little less.
    assert 5 / 16 < shared.memory_gib["activations"] / plain.memory_gib["activations"] < 7 / 16


def test_the_cache_is_as_large_as_planned(lab):
    recipe, model, caches = lab.request("rloo").compose(), stopping_model(), []
    model.register_forward_hook(lambda model, inputs, output: caches.append(output.cache))
    sample_sharing(model, [Wish(tuple(range(80)), (number,), 11) for number in range(4)], Sampling([]))
    held = sum(layer.keys.nbytes + layer.values.nbytes for layer in caches[-1].layers)
    shape = recipe.model.shape
    working = 4 * (90 * 2 * shape.heads * shape.head_dim * 4 + 4 * shape.vocab_size * 4)
    assert sampling_bytes(recipe, 4, 90) == held + working


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("online.samples_per_prompt=1", "Set it to 2 or more"),
        ("online.temperature=0", "Set it above 0"),
        ("online.top_k=1", "so that samples can differ"),
        ("method=mezo", "Use method=lora or qlora"),
        ("hw.devices=2 hw.sharding=zero3 method=qlora online.vllm=true", "cannot send split 4-bit weights"),
        ("hw.devices=2 hw.sharding=fsdp lora.use_dora=true online.vllm=true", "cannot merge DoRA"),
        ("online.gathered_layers=-1", "Set it to 0 or more"),
        ("trl.num_generations=4", "online.samples_per_prompt"),
        ("trl.reward_clip_range=[1,0]", "the lowest reward and the highest"),
        ("online.vllm=true method=int8", "8-bit"),
        ("online.vllm=true hw=cpu", "needs a GPU"),
        ("online.vllm=true hw=a100_40g", "Set online.vllm_memory=0.4 or more"),
        ("trl.vllm_enable_sleep_mode=true", "Add online.vllm=true"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cure(overrides, message):
    with pytest.raises(UserError, match=re.escape(message)):
        planned(*overrides.split())


def test_vllm_takes_its_share_of_the_card_and_is_a_deviation_of_the_same_experiment():
    plan = planned("online.vllm=true", "online.vllm_memory=0.25")
    assert plan.memory_gib["cache"] == pytest.approx(plan.capacity_gib / 4, abs=0.01)
    assert plan.deviations[0].startswith("sampling: vLLM")
    assert plan.experiment_id == planned().experiment_id
    assert plan.experiment_id != experiment_id(Request("rloo", ["model=zephyr", "online.top_k=9"]).compose("lora"))


@pytest.mark.skipif(bool(importlib.util.find_spec("vllm")), reason="vLLM is installed")
def test_training_without_vllm_names_the_package():
    with pytest.raises(UserError, match=re.escape("pip install 'trl[vllm]'")):
        require_reward(Request("grpo", ["model=zephyr", "online.reward=a.py:f", "online.vllm=true"]).compose())


@pytest.mark.parametrize("stage", [*ONLINE, pytest.param("ppo", marks=pytest.mark.slow)])
def test_trls_vllm_path_gets_each_steps_weights(lab, stage):
    run = online_lab(lab).opened(stage, "train.lr=1e-2", "train.max_steps=2")
    with stand_in_vllm.serving(run):
        work(run)
    last = run.metrics()[-1]
    assert abs(last["kl"]) > 1e-4 and last["grad_norm"] > 0 and last["completions/clipped_ratio"] < 1
    assert stage != "grpo" or last["sampling/sampling_logp_difference/max"] < 1e-4


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA card")
@pytest.mark.parametrize("sampler", ["online.vllm=false", "online.vllm=true"])
@pytest.mark.parametrize("stage", [*ONLINE, "ppo"])
def test_on_a_card(lab, stage, sampler):
    if sampler.endswith("true"):
        pytest.importorskip("vllm")
    real = ("model.path=HuggingFaceTB/SmolLM2-135M-Instruct", "model.template=null", "train.lr=1e-4")
    model = real if sampler.endswith("true") else ()  # vLLM has no kernels for a tiny model's heads.
    lines = online_lab(lab).train(stage, "hw=auto", "hw.devices=1", sampler, *model).metrics()
    assert abs(lines[0]["kl"]) < 1e-3 and all(line["grad_norm"] > 0 for line in lines)
    assert lines[-1].get("sampling/sampling_logp_difference/mean", 0) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "moment"),
    [
        ("rloo method=full hw.micro_batch=2 train.global_batch=4", "backward"),
        ("grpo method=lora hw.micro_batch=2 train.global_batch=2", "backward"),
        ("grpo method=lora hw.micro_batch=2 train.global_batch=2 hw.checkpointing=true", "backward"),
        ("rloo method=lora hw.micro_batch=1 train.global_batch=11 hw.checkpointing=true", "sampling"),
        ("ppo method=lora hw.micro_batch=2 train.global_batch=2 online.epochs=2", "backward"),
        ("ppo method=lora hw.micro_batch=2 train.global_batch=2 online.epochs=2 ppo.value=reward", "passes of"),
        ("ppo method=full hw.micro_batch=2 train.global_batch=4 online.epochs=2 ppo.value=reward", "passes of"),
    ],
)
def test_the_estimate_is_near_the_tensors_of_a_real_step(lab, tiny, pairs, monkeypatch, case, moment):
    # Only some processors sample from copies of the weights, which would then set the peak.
    monkeypatch.setattr("alignment.models.held_weights.onednn_is_faster", lambda: moment == "sampling")
    if moment != "sampling":
        monkeypatch.setattr("alignment.planning.online.CPU_COPY_BYTES", 0)
    live = LiveTensors()

    class Watch(TrainerCallback):
        def on_train_begin(self, args, state, control, model, **kwargs):
            live.watch(model.parameters())
            live.peak = live.now

        def on_train_end(self, *args, **kwargs):
            self.peak = live.peak / GIB

    # Prompts as long as allowed that share nothing, and a model that hardly ever stops.
    words = random.Random(0)
    lab = online_lab(lab)
    lab.data, lab.model = (
        lab.folder / "long.txt",
        tiny(hidden_size=256, head_dim=64, num_hidden_layers=8, intermediate_size=768),
    )
    lab.data.write_text("\n".join(" ".join(words.choices(WORDS, k=300)) for _ in range(11)))
    lengths = ("train.max_length=256", "online.max_new_tokens=24", "online.samples_per_prompt=4", "train.max_steps=2")
    if "ppo.value=reward" in case:
        brief = ("train.max_steps=1", "train.global_batch=1", "online.reward=null", f"data.path={pairs}")
        lengths += (f"online.reward={lab.train('reward', *brief, 'model.template=raw').folder}",)
    run = lab.opened(*case.split(), *lengths, "model.template=raw")
    with live:
        work(run, (watch := Watch(),))
    plan = Plan.of(run)
    print(f"\n{case}: {plan.peak_moment}, planned {plan.peak_gib:.3f} GiB, held {watch.peak:.3f}")
    assert plan.peak_moment.startswith(moment)
    assert 0.95 < plan.peak_gib / watch.peak < 1.2

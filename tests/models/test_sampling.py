"""Whatever shares its batch, and whenever it joins, a sample is that of the model's own forward pass."""

import contextlib
import functools
import math
import random

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, TopPLogitsWarper
from trl.trainer.utils import add_fused_lm_head

from alignment.models import held_weights, kept_keys, live_batch, recurrent
from alignment.models.head import install_head
from alignment.models.live_batch import LiveBatch
from alignment.models.route import Route
from alignment.models.sampling import Sampling, Wish, _draw, _nucleus, sample_plainly, sample_sharing
from alignment.models.sampling_check import live_options
from alignment.models.sampling_queue import Queue
from alignment.models.self_check import Harness, choose_route
from alignment.models.speed import accelerate_model, unwrap_adapter
from alignment.models.tiny import tiny_form
from scripts.memory_check.live_tensors import LiveTensors
from tests.models.test_architectures import FAMILIES, config_values, expected_outcome
from tests.models.test_attention import Operations
from tests.stand_in_gpu import as_gpu
from tests.training.test_online_sampling import one_by_one

# Windows, sinks and experts; a soft cap; latent attention; a mask for images; a gated delta rule; a convolution.
QUICK = ("gpt_oss", "gemma2", "deepseek_v3", "gemma4_unified", "qwen3_5_text", "lfm2_moe")
# Their layers keep a state elsewhere than in transformers' cache.
REJECTED = ("minimax", "recurrent_gemma")


@functools.cache
def lively(family):
    """As it is drawn, a model barely attends by position."""
    model, generator = tiny_form(config_values(family)).eval(), torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn(weight.shape, generator=generator)
    return model


def accelerated(family):
    model = lively.__wrapped__(family)
    accelerate_model(model)
    return model


def random_wishes(seed, group, opening=0, prompts=5, longest=14):
    numbers = random.Random(seed)
    start = tuple(numbers.choices(range(3, 99), k=opening))
    texts = [start + tuple(numbers.choices(range(3, 6), k=numbers.randint(1, longest))) for _ in range(prompts)]
    asked = [text for text in texts for _ in range(group)]
    return [Wish(text, (seed, n), numbers.randint(1, longest)) for n, text in enumerate(asked)]


@torch.no_grad()
def room_for(model, wishes, share):
    batch = LiveBatch(model, 200)
    return share * batch.size(*batch.shelves([live_batch.Group(each.prompt, 1, each.limit) for each in wishes]))


@contextlib.contextmanager
def passes_of(model):
    shapes = []
    with model.get_input_embeddings().register_forward_hook(lambda _, given, __: shapes.append(given[0].shape)):
        yield shapes


def hold_to_own_passes(family, seed, group, opening, share, gpu=False):
    model, wishes = accelerated(family), random_wishes(seed, group, opening, prompts=5 if group == 1 else 3)
    sampling = Sampling(range(0, 4000, 16), temperature=0.2)
    expected = [one_by_one(lively(family), wish, sampling) for wish in wishes]
    with as_gpu() if gpu else contextlib.nullcontext(), torch.no_grad():
        assert (live_options(model) is None) == (family in REJECTED)
        room = 0 if family in REJECTED else room_for(model, wishes, share)
        assert sample_sharing(model, wishes, sampling, room=room) == expected


@pytest.mark.parametrize("family", QUICK)
@pytest.mark.parametrize(("group", "opening", "share"), [(3, 0, 0.8), (1, 0, 0.5), (1, 66, 0.5), (2, 9, 9)])
@pytest.mark.parametrize("gpu", [False, True])
@pytest.mark.sample(6)
def test_samples_are_those_of_the_models_own_passes(family, group, opening, share, gpu):
    hold_to_own_passes(family, group + opening, group, opening, share, gpu)


@pytest.mark.slow
@pytest.mark.parametrize("family", [each for each in FAMILIES if expected_outcome(each, "sft") == "fast"])
def test_every_architecture_on_the_fast_path(family):
    hold_to_own_passes(family, 0, 2, 0, 0.8, gpu=bool(recurrent.mixers(lively(family))))


def test_a_finished_row_gives_its_place_to_a_waiting_one():
    """In batches of four, each long sample would keep three places empty until it ends."""
    model = accelerated("llama")
    wishes = [Wish((3 + n, 4), (n,), 30) for n in range(24)]
    lengths = [30 if n % 4 == 0 else 3 for n in range(24)]
    room = room_for(model, wishes[:4], 1)
    with passes_of(model) as shapes:
        samples = sample_sharing(model, wishes, Sampling([]), lambda n, ids, over: len(ids) == lengths[n], room)
    steps = [rows for rows, tokens in shapes[1:] if tokens == 1]
    assert list(map(len, samples)) == lengths and sum(steps) == sum(lengths) - 24
    assert max(steps) == 4 and len(steps) < 80  # Of 6 x 29.


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3_5_text"])
@pytest.mark.parametrize("group", [1, 4])
@pytest.mark.sample(1)
def test_what_is_kept_between_passes_fits_its_room(family, group):
    model, wishes, held = accelerated(family), random_wishes(1, group, prompts=24 // group, longest=24), []
    room = room_for(model, wishes, 0.4)
    with LiveTensors() as live:
        live.watch([*model.parameters(), *model.buffers()])
        before = live.now
        sample_sharing(model, wishes, Sampling([]), lambda *_: held.append(live.now - before), room)
    assert room / 3 < max(held) <= room


@torch.no_grad()
def test_a_prompt_is_kept_once_for_its_samples():
    batch, prompt = LiveBatch(accelerated("llama"), 200), tuple(range(3, 163))
    batch.add(Queue(batch, [(prompt, 16)] * 8, math.inf).admit()[0])
    assert (batch.kept.own, batch.kept.prefixes) == ((8, 16), (1, 160))


@pytest.mark.parametrize("family", ["gemma2", "mistral", "lfm2_moe"])
@pytest.mark.sample(1)
def test_the_penalty_and_the_cuts_equal_those_of_generate(family, monkeypatch):
    monkeypatch.setattr(kept_keys, "_KEYS_IN_A_CALL", 4)
    monkeypatch.setattr(live_batch, "prefill_tokens", lambda on_gpu: 20)
    model, wishes = accelerated(family), random_wishes(2, 1, prompts=7)
    sampling = Sampling([1], 0.3, top_p=0.9, top_k=20, repetition_penalty=3)
    room = room_for(model, wishes, 0.6)
    assert sample_sharing(model, wishes, sampling, room=room) == sample_plainly(lively(family), wishes, sampling)


@pytest.mark.parametrize("top_p", [1e-9, 0.3, 0.95])
def test_the_nucleus_is_that_of_transformers(top_p):
    logits = 3 * torch.randn(40, 300, generator=torch.Generator().manual_seed(0))
    assert torch.equal(_nucleus(logits, top_p), TopPLogitsWarper(top_p)(None, logits))
    tied = logits.round()  # Which of equals are cut is open.
    assert torch.equal(_nucleus(tied, top_p).sort().values, TopPLogitsWarper(top_p)(None, tied).sort().values)


def test_a_wrong_kernel_is_found_and_not_taken(monkeypatch, capsys):
    model, wishes, sampling = accelerated("llama"), random_wishes(3, 2, prompts=2), Sampling([1], 0.2)
    monkeypatch.setattr(kept_keys, "_scores", lambda queries, keys: 3 * queries @ keys.mT)
    with as_gpu():
        assert sample_sharing(model, wishes, sampling, room=0) == sample_plainly(lively("llama"), wishes, sampling)
    assert capsys.readouterr().err.count("rejected the fast sampler (its logits differ") == 1


def test_prompts_are_not_padded_for_a_layer_that_reads_its_padding():
    model = accelerated("lfm2_moe")
    with as_gpu(), torch.no_grad():
        assert live_options(model) == {"pads": True}
        del model.live_options
        for mixer in recurrent.mixers(model):
            mixer.register_forward_pre_hook(lambda _, a, named: (a, named | {"attention_mask": None}), with_kwargs=True)
        assert live_options(model) == {"pads": False}


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
@pytest.mark.parametrize(("room", "split"), [(2**30, False), (70_000, False), (0, False), (2**30, True)])
def test_held_weights_compute_the_same_and_leave_nothing_behind(family, room, split, monkeypatch):
    monkeypatch.setattr(held_weights, "onednn_is_faster", torch.backends.mkldnn.is_available)
    monkeypatch.setattr(held_weights, "CPU_COPY_BYTES", room)
    config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, fan_in_fan_out=family == "gpt2")
    model, ids = unwrap_adapter(get_peft_model(lively.__wrapped__(family), config)).eval(), torch.arange(3, 12)[None]
    accelerate_model(model)
    model.chosen_route = Route("blocks", fused_layers=True)
    before = [(set(vars(layer)), layer.forward) for layer in model.modules()]
    for _ in range(2):  # An update comes between two steps' samples.
        with torch.no_grad():
            expected = model(input_ids=ids).logits
            with held_weights.weights_held(model, 99, split), Operations() as operations:
                torch.testing.assert_close(model(input_ids=ids).logits, expected, atol=1e-4, rtol=1e-4)
            for name, weight in model.named_parameters():
                weight += 0.01 * ("lora_B" in name)
        copied = any("_reorder_linear_weight" in str(name) for name in operations.counts)
        assert copied == bool(room and not split and torch.backends.mkldnn.is_available())
    assert [(set(vars(layer)), layer.forward) for layer in model.modules()] == before


@pytest.mark.gpu
@pytest.mark.parametrize("family", QUICK)
@pytest.mark.parametrize("group", [1, 3])
@torch.no_grad()
def test_a_gpu_gives_the_samples_of_the_cpu_and_passes_in_half_precision(family, group):
    model, wishes, sampling = accelerated(family).cuda(), random_wishes(4, group), Sampling([1], 0.2)
    room = room_for(model, wishes, 0.5)
    assert sample_sharing(model, wishes, sampling, room=room) == sample_plainly(lively(family), wishes, sampling)
    assert vars(model).pop("live_options") is not None
    assert live_options(model.half()) is not None


@pytest.mark.gpu
@pytest.mark.parametrize("shared", [0, 3])
@torch.no_grad()
def test_a_gpu_is_not_waited_for_within_a_step(shared):
    batch, streams = LiveBatch(accelerated("llama").cuda(), 32), [np.random.RandomState(n) for n in range(2)]
    batch.add([live_batch.Group((3, 4, 5), 3, 9, shared)])
    torch.cuda.set_sync_debug_mode("error")
    try:
        batch.keep([1, 2])
        tokens = _draw(batch.step([6, 7]), streams, Sampling([]))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert tokens.min() >= 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_trained_model_passes_the_check_in_half_precision(name):
    """GPT-2's logits lie near -100, and SmolLM2's first ids are special tokens, on which rounding errors explode."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name, dtype="bfloat16"), AutoTokenizer.from_pretrained(name)
    add_fused_lm_head(model.eval())
    accelerate_model(model)
    install_head(model)
    choose_route(Harness(model, model, tokenizer, model.device, torch.bfloat16, coarse=True))
    with as_gpu(), torch.no_grad():
        assert live_options(model) == {"pads": False}

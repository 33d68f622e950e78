"""Every attention kernel against attention over each row on its own, and which kernel a GPU gets."""

import collections
import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from alignment.models import attention, attention_kernels, head, kernel_check
from alignment.models.attention import SegmentAttention
from alignment.models.attention_kernels import Options, usable_kernels
from alignment.models.kernel_check import Heads
from alignment.models.layout import build_layout
from alignment.models.sampling import Sampling, Wish, sample_plainly, sample_sharing
from alignment.models.speed import accelerate_model
from alignment.models.tiny import tiny_model
from tests.models.test_forward import batch_of, documents
from tests.stand_in_gpu import A100, T4, as_gpu

CPU = torch.device("cpu")
KERNELS = ("flash-attn", "varlen", "efficient", "tiles", "blocks")


def layout_of(rows):
    inputs, _ = batch_of(rows, "right")
    return build_layout(inputs["input_ids"].numpy(), inputs["attention_mask"].numpy())


def row_by_row(layout, rows, query, key, value, options):
    outputs = {}
    for row, places in zip(rows, layout.gather, strict=True):
        own = torch.as_tensor(places[: len(row)])
        keys, values = (each[own].repeat_interleave(2, 1) for each in (key, value))
        scores = torch.einsum("qhd,khd->hqk", query[own], keys) * options.scale
        scores = options.softcap * torch.tanh(scores / options.softcap) if options.softcap else scores
        seen = torch.ones(len(row), len(row)).tril().triu(1 - (options.window or len(row))).bool()
        output = torch.einsum("hqk,khd->qhd", scores.masked_fill(~seen, -torch.inf).softmax(-1), values)
        outputs.update(zip(own.tolist(), output, strict=True))
    return torch.stack([outputs[place] for place in range(len(query))])


@pytest.mark.parametrize("kernel", KERNELS)
@settings(max_examples=25)
@given(rows=documents, window=st.sampled_from([None, 1, 5]), softcap=st.sampled_from([None, 1.5]))
def test_outputs_and_gradients(kernel, rows, window, softcap):
    layout, options = layout_of(rows), Options(0.3, 0.0, window, None if kernel in ("varlen", "efficient") else softcap)
    torch.manual_seed(0)
    parts = [torch.randn(len(layout.tokens), heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    upstream = torch.randn_like(parts[0])
    with as_gpu(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "QUERY_BLOCK", 7)
        patch.setattr(attention, "TILE_SCORES", 2000)
        ours = SegmentAttention(layout, CPU, kernel=kernel)(*parts, **dataclasses.asdict(options))
        results = [
            [output, *torch.autograd.grad(output, parts, upstream)]
            for output in (ours, row_by_row(layout, rows, *parts, options))
        ]
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("kind", [{"sinks": True}, {"value_width": 8}, {"sinks": True, "value_width": 24}])
def test_sinks_and_values_of_another_width(kernel, kind):
    with as_gpu() as operators:
        heads = Heads(2, 16, Options(0.3, window=50), **kind)
        assert kernel_check.attention_fault(kernel, heads, CPU, torch.float32, coarse=False) is None
    assert bool(operators.calls) == (kernel in ("varlen", "efficient"))


@pytest.mark.parametrize(
    ("capability", "dtype", "asked", "flash", "first"),
    [
        (A100, torch.bfloat16, {}, False, "varlen"),
        (A100, torch.bfloat16, {"window": 9}, False, "varlen"),
        (A100, torch.bfloat16, {}, True, "flash-attn"),
        (A100, torch.bfloat16, {"softcap": 50.0}, True, "flash-attn"),
        (A100, torch.bfloat16, {"softcap": 50.0}, False, "tiles"),
        (A100, torch.bfloat16, {"dropout": 0.1}, False, "tiles"),
        (A100, torch.float32, {}, True, "efficient"),
        (T4, torch.float16, {}, True, "efficient"),
        (7.0, torch.float16, {}, False, "efficient"),
        (None, torch.float32, {}, False, "blocks"),
    ],
)
def test_the_kernel_that_a_gpu_gets(monkeypatch, capability, dtype, asked, flash, first):
    monkeypatch.setattr(attention_kernels, "gpu_capability", lambda device: capability)
    assert usable_kernels(CPU, dtype, 128, Options(1.0, **asked), flash)[0] == first


def test_fp32_from_a_4_bit_layer_reaches_the_kernel_in_the_precision_of_autocast(monkeypatch):
    layout, seen = layout_of([[3, 4, 5]]), []
    monkeypatch.setattr(attention_kernels, "varlen", lambda *given: seen.extend(given[:3]))
    with torch.autocast("cpu", torch.bfloat16):
        SegmentAttention(layout, CPU, kernel="varlen")(*torch.ones(3, 3, 2, 8), None)
    assert [part.dtype for part in seen] == [torch.bfloat16] * 3


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.counts[str(function)] += 1
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(("capability", "operator"), [(A100, "flash"), (T4, "efficient")])
def test_a_layer_launches_as_many_kernels_for_32_pairs_as_for_one(capability, operator):
    model, generator = tiny_model("llama").train(), np.random.RandomState(0)
    accelerate_model(model)
    layers = model.config.num_hidden_layers

    def launched(pairs):
        prompts = [generator.randint(3, 99, generator.randint(3, 30)).tolist() for _ in range(pairs)]
        rows = [prompt + [first] * generator.randint(1, 20) for prompt in prompts for first in (3, 4)]
        inputs, _ = batch_of(rows, "right")
        with as_gpu(capability) as operators, Operations() as operations:
            model.model(**inputs, use_cache=False).last_hidden_state.sum().backward()
        model.zero_grad()
        assert operators.calls == {operator: layers, f"{operator} backward": layers}
        return operations.counts

    assert launched(1) == launched(32)


@pytest.mark.parametrize("sample", [sample_sharing, sample_plainly])
def test_sampling_keeps_cudnn_from_planning_for_every_token(sample):
    model, allowed = tiny_model("llama").eval(), []
    accelerate_model(model)
    model.register_forward_pre_hook(lambda *_: allowed.append(torch.backends.cuda.cudnn_sdp_enabled()))
    sample(model, [Wish((3, 4, 5), (0,), 3)], Sampling((1,)))
    assert allowed and not any(allowed)
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("softcap", [None, 2.0])
def test_trls_head_gives_the_scores_and_statistics_of_ours(softcap):
    torch.manual_seed(0)
    hidden, weight, targets = torch.randn(9, 16), torch.randn(40, 16), torch.arange(9)
    targets[0] = (hidden[0] @ weight.T).argmax()
    found = [head.score_tokens(kernel, hidden, weight, targets, softcap, True) for kernel in ("triton", "blocks")]
    torch.testing.assert_close(*found, atol=1e-5, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA card")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("asked", [{}, {"window": 50}, {"softcap": 2.0}, {"dropout": 0.25}])
@pytest.mark.parametrize("kind", [{}, {"sinks": True}, {"value_width": 64}])
def test_every_kernel_of_this_gpu(dtype, asked, kind):
    from alignment.planning.host import is_installed

    device, coarse = torch.device("cuda", 0), dtype != torch.float32
    if dtype == torch.bfloat16 and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this card lacks bf16")
    heads = Heads(4, 128, Options(0.1, **asked), **kind)
    kernels = usable_kernels(device, dtype, heads.kernel_width, heads.options, is_installed("flash_attn"))
    faults = {each: kernel_check.attention_fault(each, heads, device, dtype, coarse) for each in kernels}
    for each in head.usable_heads(device):
        faults[f"{each} head"] = kernel_check.head_fault(each, "softcap" in asked, device, dtype, coarse)
    faults["experts"] = kernel_check.experts_fault(device, dtype, coarse)
    assert faults == dict.fromkeys(faults)

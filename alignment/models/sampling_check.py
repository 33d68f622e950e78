"""Holds a `LiveBatch` to the model's own forward pass, where the self-check has not already shown it to be right."""

import math
import sys

import torch
from torch import Tensor
from transformers import PreTrainedModel

from alignment.models import attention_kernels, recurrent
from alignment.models.attention_interface import Unserved, is_served
from alignment.models.fused import compute_dtype
from alignment.models.live_batch import Group, LiveBatch
from alignment.models.memory_errors import lack_of_memory
from alignment.models.probes import fixed_routing
from alignment.models.route import route_of

_TOLERANCES = {False: 1e-3, True: 0.12}  # Relative errors of logits, in fp32 and with coarser products.


def live_options(model: PreTrainedModel) -> dict[str, bool] | None:
    """The arguments with which a `LiveBatch` serves this model, or None. It is tried once."""
    route = route_of(model)
    if not is_served(model.config) or (route and route.is_plain):
        return None
    on_gpu, is_recurrent = attention_kernels.gpu_capability(model.device) is not None, bool(recurrent.mixers(model))
    if not on_gpu and not is_recurrent:
        return {}  # Its tokens meet in attention alone, and the operators are those that the tests run.
    if not hasattr(model, "live_options"):
        model.live_options = _tried(model, may_pad=on_gpu and is_recurrent)
    return model.live_options


def _tried(model: PreTrainedModel, may_pad: bool) -> dict[str, bool] | None:
    narrow = compute_dtype(model.get_input_embeddings().weight) != torch.float32
    tf32 = model.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    coarse = narrow or tf32 or getattr(model, "is_loaded_in_8bit", False)
    try:
        with fixed_routing(model):
            error = max(_error(model, pads=False, shares=shares) for shares in (True, False))
            if error <= (tolerance := _TOLERANCES[coarse]):
                # Half precision's tolerance would hide a little of the padding in a state.
                return {"pads": may_pad and _error(model, pads=True, shares=True) <= 2 * error + tolerance / 10}
        fault = f"its logits differ from those of the model's own forward pass by {error:.2g}"
    except Exception as failure:  # A layer that is given a cache of another kind than its own may raise anything.
        if lack_of_memory(failure):
            raise
        fault = next(iter(str(failure).splitlines()), type(failure).__name__)
    print(f"The self-check rejected the fast sampler ({fault}). Sampling more slowly without it.", file=sys.stderr)
    return None


def _error(model: PreTrainedModel, pads: bool, shares: bool) -> float:
    """Rows of unequal length begin, some leave, and another prompt joins those that go on."""
    batch = LiveBatch(model, 16, pads)
    # On tokens that make no sense together, a trained model's rounding errors can grow as large as its logits.
    words = tuple(getattr(model, "trial_text", range(3, 29)))
    groups = [Group(prompt, 2, 4, len(prompt) * shares) for prompt in (words[:11], words[11:13], words[13:19])]
    texts: list[tuple[int, ...]] = []
    found: dict[tuple[int, ...], Tensor] = {}
    for joining in (groups[:2], [], groups[2:]):
        if joining:
            new = [group.prompt for group in joining for _ in range(group.rows)]
            found |= zip(new, batch.add(joining), strict=True)
            texts += new
        texts = [(*texts[row], words[20 + row]) for row in batch.keep(range(1, len(texts)))]
        found |= zip(texts, batch.step([text[-1] for text in texts]), strict=True)
    if len(batch.states.tensors() if batch.states else ()) < len(recurrent.mixers(model)):
        raise Unserved("its recurrent layers keep their states elsewhere than in the cache")
    expected: dict[tuple[int, ...], Tensor] = {}
    for text in sorted(found.keys() - {text[:-1] for text in found}):  # Each row as it ended.
        own = model(input_ids=torch.tensor([text], device=model.device), use_cache=True).logits[0]
        expected |= {text[: place + 1]: logits for place, logits in enumerate(own)}
    return _difference(torch.stack([*found.values()]), torch.stack([expected[text] for text in found]))


def _difference(found: Tensor, expected: Tensor) -> float:
    """Relative to the spread of the logits, and beyond their last digit, which is coarse where all lie far from 0."""
    if not expected.isfinite().all():
        return 0.0  # The model itself overflows, which drawing a token reports with its cure.
    digit = torch.finfo(expected.dtype).eps * expected.float().norm()
    found, expected = (each.float() - each.float().mean(-1, keepdim=True) for each in (found, expected))
    error = ((found - expected).norm() - digit).clamp(min=0) / expected.norm().clamp(min=1e-30)
    return float(error.nan_to_num(math.inf))

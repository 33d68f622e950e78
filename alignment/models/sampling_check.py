"""Holds a `LiveBatch` to the model's own forward pass, where the self-check has not already shown it to be right."""

import math
import sys

import torch
from torch import Tensor
from transformers import PreTrainedModel

from alignment.models import attention_kernels, recurrent
from alignment.models.attention_interface import Unserved, is_served
from alignment.models.fused import compute_dtype
from alignment.models.kernel_check import relative_error
from alignment.models.live_batch import Group, LiveBatch
from alignment.models.memory_errors import lack_of_memory
from alignment.models.probes import fixed_routing
from alignment.models.route import route_of

_TOLERANCES = {False: 1e-3, True: 0.12}  # Relative errors of logits, in fp32 and with coarser products.
_PROMPTS = tuple(tuple(range(start, start + length)) for start, length in ((3, 11), (20, 2), (30, 6)))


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
            if error <= _TOLERANCES[coarse]:
                # Half precision's tolerance would hide a little of the padding in a state.
                return {"pads": may_pad and _error(model, pads=True, shares=True) <= 2 * error + _TOLERANCES[False]}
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
    groups = [Group(prompt, 2, 4, len(prompt) * shares) for prompt in _PROMPTS]
    texts: list[tuple[int, ...]] = []
    found: dict[tuple[int, ...], Tensor] = {}
    for joining in (groups[:2], [], groups[2:]):
        if joining:
            new = [group.prompt for group in joining for _ in range(group.rows)]
            found |= zip(new, batch.add(joining), strict=True)
            texts += new
        texts = [(*texts[row], 40 + row) for row in batch.keep(range(1, len(texts)))]
        found |= zip(texts, batch.step([text[-1] for text in texts]), strict=True)
    if len(batch.states.tensors() if batch.states else ()) < len(recurrent.mixers(model)):
        raise Unserved("its recurrent layers keep their states elsewhere than in the cache")
    errors = [0.0]
    for text in sorted(found.keys() - {text[:-1] for text in found}):  # Each row as it ended.
        own = model(input_ids=torch.tensor([text], device=model.device), use_cache=True).logits[0].float()
        ends = [end for end in range(1, len(text) + 1) if text[:end] in found]
        pair = torch.stack([found[text[:end]].float() for end in ends]), own[[end - 1 for end in ends]]
        if own.isfinite().all():  # If the model itself overflows, drawing a token reports that with its cure.
            errors.append(relative_error(*(each - each.mean(-1, True) for each in pair)))
    return max(math.inf if math.isnan(each) else each for each in errors)

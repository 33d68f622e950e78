"""The values that the `trl.*` keys take. TRL checks few of them, and the rest would fail only once a model has loaded.

tests/recipe/test_trl_values.py holds these tables against the installed packages.
"""

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from alignment.errors import UserError


@dataclass(frozen=True)
class Kind:
    text: str
    admits: Callable[[Any], bool]

    def __or__(self, other: "Kind") -> "Kind":
        return Kind(f"{self.text}, or {other.text}", lambda value: self.admits(value) or other.admits(value))


def _number(text: str, within: Callable[[float], bool]) -> Kind:
    return Kind(text, lambda value: type(value) in (int, float) and math.isfinite(value) and within(value))


def _whole(least: int) -> Kind:
    return Kind(f"a whole number from {least}", lambda value: type(value) is int and value >= least)


def _word(*words: str) -> Kind:
    return Kind(" or ".join(words), lambda value: value in words)


_PAIRS = r"([^=,]+=[^=,]+(,[^=,]+=[^=,]+)*)?"
_NULL = Kind("null", lambda value: value is None)
_FLAG = Kind("true or false", lambda value: value in (True, False))
_TEXT = Kind("text", lambda value: type(value) in (str, int, float))
_KEYS = Kind("keys with values", lambda value: isinstance(_mapping(value), dict))
_NUMBER = _number("a number", lambda value: True)
_POSITIVE = _number("a number above 0", lambda value: value > 0)
_NOT_NEGATIVE = _number("a number from 0", lambda value: value >= 0)
_SHARE = _number("a number from 0 to 1", lambda value: 0 <= value <= 1)
_RANGE = Kind(
    "the lowest reward and the highest, as in [-5,5]",
    lambda ends: isinstance(ends, list) and len(ends) == 2 and all(map(_NUMBER.admits, ends)) and ends[0] < ends[1],
)


def _by_name(*groups: tuple[Kind, str]) -> dict[str, Kind]:
    return {name: kind for kind, names in groups for name in names.split()}


FIELD_KINDS = _by_name(
    (
        _FLAG,
        "full_determinism activation_offloading logging_first_step log_on_each_node skip_memory_metrics torch_compile "
        "dataloader_pin_memory use_weighting mask_truncated_completions vllm_enable_sleep_mode normalize_advantages "
        "use_bias_correction_kl vllm_importance_sampling_correction",
    ),
    (_FLAG | _NULL, "tf32 disable_tqdm ddp_find_unused_parameters"),
    (_number("a number from 0 to below 1", lambda value: 0 <= value < 1), "adam_beta1 adam_beta2"),
    (_NUMBER, "f_alpha_divergence_coef vespo_k_pos vespo_lambda_pos vespo_k_neg vespo_lambda_neg"),
    (_POSITIVE, "discopop_tau ddp_timeout vllm_server_timeout sapo_temperature_neg sapo_temperature_pos"),
    (_POSITIVE | _NULL, "ddp_bucket_cap_mb vllm_importance_sampling_clip_max"),
    (
        _NOT_NEGATIVE | _NULL,
        "neftune_noise_alpha router_aux_loss_coef center_rewards_coefficient off_policy_mask_threshold "
        "vllm_importance_sampling_clip_min",
    ),
    (_SHARE | _NULL, "ld_alpha"),
    (_RANGE | _NULL, "reward_clip_range"),
    (_whole(0), "dataloader_num_workers vllm_group_port"),
    (_whole(1), "vllm_tensor_parallel_size"),
    (_whole(1) | _NULL, "torch_empty_cache_steps dataloader_prefetch_factor"),
    (_whole(1) | _word("auto") | _NULL, "pad_to_multiple_of"),
    (_TEXT, "project vllm_model_impl"),
    (Kind("'name=value,name=value'", lambda value: bool(re.fullmatch(_PAIRS, str(value)))) | _NULL, "optim_args"),
    (_TEXT | _NULL, "run_name torch_compile_backend torch_compile_mode"),
    (_KEYS | _NULL, "lr_scheduler_kwargs activation_checkpointing_kwargs"),
    (_word("passive", "detail", "debug", "info", "warning", "error", "critical"), "log_level log_level_replica"),
    (_word("no", "all", "non_padding") | _FLAG, "include_num_input_tokens_seen"),
    (
        Kind("underflow_overflow", lambda value: value in ("", [], "underflow_overflow", ["underflow_overflow"])),
        "debug",
    ),
    (_word("reverse_kl", "forward_kl", "js_divergence", "alpha_divergence"), "f_divergence_type"),
    (_word("group", "batch", "none") | _FLAG, "scale_rewards"),
    (_word("token", "sequence"), "importance_sampling_level"),
    (_word("token_truncate", "token_mask", "sequence_truncate", "sequence_mask"), "vllm_importance_sampling_mode"),
)

# What each schedule reads of `trl.lr_scheduler_kwargs`. The others read none.
SCHEDULE_ARGUMENTS = {
    "cosine": "num_cycles",
    "cosine_with_restarts": "num_cycles",
    "polynomial": "lr_end power",
    "inverse_sqrt": "timescale",
    "cosine_with_min_lr": "num_cycles min_lr min_lr_rate",
    "cosine_warmup_with_min_lr": "num_cycles min_lr min_lr_rate warmup_lr_rate",
    "warmup_stable_decay": "num_decay_steps num_stable_steps warmup_type decay_type min_lr_ratio num_cycles",
}
_ARGUMENT_KINDS = _by_name(
    (_NOT_NEGATIVE, "num_cycles lr_end power"),
    (_NOT_NEGATIVE | _NULL, "min_lr"),
    (_POSITIVE | _NULL, "timescale"),
    (_SHARE, "min_lr_ratio"),
    (_SHARE | _NULL, "min_lr_rate warmup_lr_rate"),
    (_whole(0), "num_decay_steps"),
    (_whole(0) | _NULL, "num_stable_steps"),
    (_word("linear", "cosine", "1-sqrt"), "warmup_type decay_type"),
)
_PREFIX = "trl.lr_scheduler_kwargs"
_POLYNOMIAL_END = 1e-7


def check_values(trl: dict[str, Any]) -> None:
    _check_kinds(trl, FIELD_KINDS, "trl")


def check_schedule(schedule: str, lr: float, trl: dict[str, Any]) -> None:
    if schedule.startswith("constant"):
        return
    given = _mapping(trl.get("lr_scheduler_kwargs")) or {}
    read = SCHEDULE_ARGUMENTS.get(schedule, "").split()
    for name in given:
        if name not in read:
            instead = f"It takes {', '.join(read)}" if read else "Remove it"
            raise UserError(f"train.schedule={schedule} does not read {_PREFIX}.{name}. {instead}.")
    _check_kinds(given, _ARGUMENT_KINDS, _PREFIX)
    floors = sum(given.get(name) is not None for name in ("min_lr", "min_lr_rate"))
    if "min_lr" in read and floors != 1:
        raise UserError(
            f"train.schedule={schedule} needs one lowest learning rate: as a share of train.lr, with "
            f"{_PREFIX}.min_lr_rate=0.1, or in its place as a value, with min_lr."
        )
    if "num_decay_steps" in read and "num_decay_steps" not in given:
        raise UserError(
            f"train.schedule={schedule} needs the length of its decay, as in {_PREFIX}.num_decay_steps=100."
        )
    if "lr_end" in read and not (end := given.get("lr_end", _POLYNOMIAL_END)) < lr:
        raise UserError(f"train.schedule={schedule} would end at {end:g}, not below train.lr. Add {_PREFIX}.lr_end=0.")


def _check_kinds(values: dict[str, Any], kinds: dict[str, Kind], prefix: str) -> None:
    for name, value in values.items():
        if name in kinds and not kinds[name].admits(value):
            raise UserError(f"{prefix}.{name} is {value}. Set it to {kinds[name].text}.")


def _mapping(value: Any) -> Any:
    """transformers also takes one as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value

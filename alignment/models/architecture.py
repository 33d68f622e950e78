"""Which class a config is loaded as, and which of its weights text reaches."""

import copy
from typing import Any

import torch
import transformers
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedModel
from transformers.core_model_loading import build_glob_alternation
from transformers.modeling_layers import GenericForSequenceClassification

from alignment.errors import UserError
from alignment.models.cross_attention import serve_text
from alignment.models.parts import changed_weights, frozen_weights, textless_weights
from alignment.models.reward_head import name_backbone, with_reward_head

REWARD_MODULE = "modeling_reward"  # The name of `reward_head` in an export.
# The whole of a multimodal model comes first, so that it can be saved whole.
_WRITERS = {
    transformers.AutoModelForImageTextToText: transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    transformers.AutoModelForMultimodalLM: transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoModelForCausalLM: transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
}


def config_from(values: dict[str, Any]) -> Any:
    """transformers' object for the contents of a config.json."""
    return own_config(CONFIG_MAPPING[values["model_type"]].from_dict(_decoded(values)))


def _decoded(value: Any) -> Any:
    """A copy. transformers has a spelling of its own for infinity, which it decodes only when it reads a file."""
    if isinstance(value, dict):
        return float(value["__float__"]) if "__float__" in value else {key: _decoded(value[key]) for key in value}
    return type(value)(map(_decoded, value)) if isinstance(value, list | tuple) else value


def own_config(config: Any) -> Any:
    """That of the language model alone, where a checkpoint of a multimodal family holds nothing else."""
    text = config.get_text_config()
    if text is not config and causal_class_name(text) in (config.architectures or []):
        text.architectures, text.name_or_path = config.architectures, config.name_or_path
        text.dtype = text.dtype or config.dtype
        if quantization := getattr(config, "quantization_config", None):
            text.quantization_config = quantization
        return text
    return config


def causal_class_name(config: Any) -> str | None:
    causal = _WRITERS[AutoModelForCausalLM].get(type(config), None)
    return causal and causal.__name__


def auto_class(config: Any, scorer: bool = False, trust_remote_code: bool = False) -> Any:
    """What has the `from_pretrained` and `from_config` for this checkpoint. A `scorer` gives a row one output."""
    remote = (getattr(config, "auto_map", None) or {}) if trust_remote_code else {}
    if scorer:
        own_code = remote.get(AutoModelForSequenceClassification.__name__, REWARD_MODULE)
        if not own_code.startswith(REWARD_MODULE) or _has_classifier(config):
            return AutoModelForSequenceClassification
        auto = auto_class(config, trust_remote_code=trust_remote_code)
        is_remote = auto.__name__ in remote
        causal: Any = type(skeleton(config, False, True)) if is_remote else _WRITERS[auto][type(config)]
        return with_reward_head(causal)
    known = [auto for auto, classes in _WRITERS.items() if type(config) in classes or auto.__name__ in remote]
    if not known or config.is_encoder_decoder:
        if getattr(config, "auto_map", None) and not trust_remote_code:
            raise UserError("This model needs its own Python code. Read it, then add model.trust_remote_code=true.")
        raise UserError(
            f"This model (type '{config.model_type}') is not a decoder-only language model. Point model.path at a "
            "causal language model."
        )
    is_causal = AutoModelForCausalLM in known and causal_class_name(config) in (config.architectures or [])
    return AutoModelForCausalLM if is_causal or AutoModelForCausalLM.__name__ in remote else known[0]


def _has_classifier(config: Any) -> bool:
    """Whether transformers has a class that this checkpoint was saved from, or that is a backbone and a `score`."""
    found = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING.get(type(config), None)
    if found is None or REWARD_MODULE in str(getattr(config, "auto_map", "")):
        return False
    saved_as_one = any(name.endswith("ForSequenceClassification") for name in config.architectures or [])
    if saved_as_one or issubclass(found, GenericForSequenceClassification):
        return True
    with torch.device("meta"):
        return hasattr(found(copy.deepcopy(config)), "score")


def skeleton(config: Any, scorer: bool = False, trust_remote_code: bool = False, **options: Any) -> PreTrainedModel:
    """The model as it would be loaded, on the meta device."""
    config = copy.deepcopy(config)
    if scorer:
        config.num_labels = 1
    auto = auto_class(config, scorer, trust_remote_code)
    with torch.device("meta"):
        return serve_text(name_backbone(auto.from_config(config, trust_remote_code=trust_remote_code, **options)))


def attention_for(config: Any) -> str | None:
    """SDPA would silently leave out a soft cap. None is SDPA wherever the architecture supports it."""
    return "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None


def idle_weights(model: PreTrainedModel) -> set[str]:
    """By name, the parameters that text never reaches and that stay as the checkpoint has them, such as a tower's."""
    return (textless_weights(model) & frozen_weights(model)) - changed_weights(model)


def kept_in_fp32(model: Any, dtype: torch.dtype) -> set[str]:
    """By name, the weights and buffers that transformers loads in fp32 beside this dtype, such as a router's bias."""
    if not (patterns := list(model._get_dtype_plan(dtype))):
        return set()
    pattern = build_glob_alternation(patterns)[0]
    return {name for name, _ in (*model.named_parameters(), *model.named_buffers()) if pattern.search(name)}


def name_in_whole(model: PreTrainedModel, name: str) -> str:
    """The name in a multimodal `model` of what its language model, loaded alone as a causal one, calls `name`."""
    first, _, rest = name.partition(".")
    if model.config.get_text_config() is model.config or first != "model":
        return name
    decoder = model.get_decoder()
    decoder = getattr(decoder, "model", decoder)
    if rest.partition(".")[0] not in dict(decoder.named_children()):
        return name
    return next(f"{prefix}.{rest}" for prefix, module in model.named_modules() if module is decoder)

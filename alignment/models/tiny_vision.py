"""The tiny form of a model that sees images, with its real processor class and chat template. Nothing is downloaded.

A config does not say what its processor is like, so each kind of processor is described here. The towers are small and
an image is a few tokens, but tiles and variable grids stay.
"""

import json
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

from alignment.data.vision_processor import IMAGE, WHOLE
from alignment.errors import UserError
from alignment.models.architecture import config_from
from alignment.models.tiny import INSTEAD, VOCABULARY, cached_form, tiny_tokenizer, tried_form
from alignment.models.tiny_config import tiny_config


@dataclass(frozen=True)
class _Kind:
    template: str | None  # Among those that TRL ships.
    image_processor: dict[str, Any]
    config: dict[str, Any]
    tokens: dict[str, str]  # By the name under which a config or a processor asks for each.
    markers: tuple[str, ...]
    processor: dict[str, Any] = field(default_factory=dict)
    words: tuple[str, ...] = ()  # Added tokens that are not special.


_AROUND, _END = "<fake_token_around_image>", "<end_of_utterance>"
_TILES = ("<global-img>", *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)))
_TOWER = {"image_size": 32, "patch_size": 8}
_GEMMA4_PAIRS = ("turn", "channel", "tool", "tool_call", "tool_response")


def _tiled(name: str, template: str) -> _Kind:
    image = {"image_processor_type": name, "size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    config = {"scale_factor": 2, "vision_config": _TOWER}
    markers = ("<|im_start|>", _AROUND, _END, *_TILES)
    return _Kind(template, image, config, {"image": "<image>"}, markers, {"image_seq_len": 4})


_KINDS = {
    "Idefics3Processor": _tiled("Idefics3ImageProcessor", "smolvlm"),
    "SmolVLMProcessor": _tiled("SmolVLMImageProcessor", "smolvlm_v2"),
    "Idefics2Processor": _Kind(
        "idefics2",
        {
            "image_processor_type": "Idefics2ImageProcessor",
            "size": {"shortest_edge": 24, "longest_edge": 48},
            "do_image_splitting": True,
        },
        {"vision_config": _TOWER | {"image_size": 48}, "perceiver_config": {"resampler_n_latents": 4}},
        {"image": "<image>", "image_boundary": _AROUND},
        (_END,),
        {"image_seq_len": 4},
    ),
    "IdeficsProcessor": _Kind(
        None,
        {"image_processor_type": "IdeficsImageProcessor", "image_size": 32},
        {
            "num_hidden_layers": 4,
            "cross_layer_interval": 2,
            "additional_vocab_size": 3,
            "vision_config": _TOWER,
            "perceiver_config": {"resampler_n_latents": 4},
        },
        {},
        (_AROUND, "<image>", _END),
    ),
    "Qwen3VLProcessor": _Kind(
        "qwen3_vl",
        {
            "image_processor_type": "Qwen2VLImageProcessor",
            "patch_size": 8,
            "size": {"shortest_edge": 32**2, "longest_edge": 64**2},
        },
        {"vision_config": {"patch_size": 8}},
        {name: f"<|{name}|>" for name in ("vision_start", "vision_end")}
        | {name: f"<|{name}_pad|>" for name in ("image", "video")},
        ("<|im_start|>", "<|im_end|>"),
        words=("<think>", "</think>", "<tool_call>", "</tool_call>"),
    ),
    "Gemma3Processor": _Kind(
        "gemma3",
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 48, "width": 48}},
        {"mm_tokens_per_image": 9, "vision_config": _TOWER | {"image_size": 48}},
        {"image": "<image_soft_token>", "boi": "<start_of_image>", "eoi": "<end_of_image>"},
        ("<start_of_turn>", "<end_of_turn>"),
        {"image_seq_length": 9},
    ),
    "Gemma4Processor": _Kind(
        "gemma4",
        # It takes no fewer tokens than 70.
        {
            "image_processor_type": "Gemma4ImageProcessor",
            "patch_size": 4,
            "pooling_kernel_size": 2,
            "max_soft_tokens": 70,
        },
        {"vision_config": {"patch_size": 4, "pooling_kernel_size": 2, "position_embedding_size": 140}},
        {name: f"<|{name}|>" for name in ("image", "audio", "video")}
        | {"boi": "<|image>", "eoi": "<image|>", "boa": "<|audio>", "eoa": "<audio|>"},
        ('<|"|>', "<|think|>", *(marker for name in _GEMMA4_PAIRS for marker in (f"<|{name}>", f"<{name}|>"))),
        {"image_seq_length": 70},
    ),
}
_OTHER_TEMPLATES = {"qwen3_5": "qwen3_5_think", "qwen3_5_moe": "qwen3_5_think"}


def write_seeing_form(folder: Path, values: dict[str, Any], seed: int = 0, **changes: Any) -> None:
    """Of the model whose config.json has these values. `changes` are made to its language model."""
    family = values["model_type"]
    name = PROCESSOR_MAPPING_NAMES.get(family)
    if name not in _KINDS:
        raise UserError(
            f"There are images to show, and no tiny form of a '{family}' model sees any. Choose a model of "
            f"docs/images.md. For another that sees images: {INSTEAD}"
        )
    kind = _KINDS[name]
    tokenizer = _tokenizer(kind, _OTHER_TEMPLATES.get(family, kind.template))
    ids = {key: tokenizer.convert_tokens_to_ids(token) for key, token in kind.tokens.items()}
    model = tried_form(family, lambda: _config(values, kind, ids, changes), seed)
    _open_gates(model, seed)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    for file, settings in ((WHOLE, kind.processor), (IMAGE, kind.image_processor)):
        (folder / file).write_text(json.dumps(settings | {"processor_class": name}, indent=2))


def cached_seeing_form(values: dict[str, Any]) -> Path:
    """As `cached_tiny_form`, with a processor."""

    def write(folder: Path, **changes: Any) -> None:
        write_seeing_form(folder, values)
        config = folder / "config.json"
        config.write_text(json.dumps(json.loads(config.read_bytes()) | changes, indent=2))

    return cached_form(values, "-seeing", write)


def marker_tokenizer(processor_class: str) -> Any:
    """A tiny one with the tokens that this kind of processor asks for."""
    return _tokenizer(_KINDS[processor_class], None)


def _tokenizer(kind: _Kind, template: str | None) -> Any:
    special = [*kind.tokens.values(), *kind.markers]
    beyond = kind.config.get("additional_vocab_size", 0)  # Idefics 1 has a second table for these tokens.
    named = {f"{name}_token": token for name, token in kind.tokens.items()}
    tokenizer = tiny_tokenizer(VOCABULARY + beyond - len(special) - len(kind.words), extra_special_tokens=named)
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.add_tokens(list(kind.words))
    tokenizer.pad_token = tokenizer.unk_token
    if template:
        tokenizer.chat_template = (files("trl") / "chat_templates" / f"{template}.jinja").read_text(encoding="utf-8")
    return tokenizer


def _config(values: dict[str, Any], kind: _Kind, ids: dict[str, int], changes: dict[str, Any]) -> Any:
    small = tiny_config(values, **changes).to_dict()
    for name, value in kind.config.items():
        small[name] = small[name] | value if isinstance(value, dict) else changes.get(name, value)
    for name, index in ids.items():
        small |= {key: index for key in (f"{name}_token_id", f"{name}_token_index") if key in small}
    if small["vision_config"].get("deepstack_visual_indexes"):
        small["vision_config"] |= {"depth": 3, "deepstack_visual_indexes": [0, 1]}
    return config_from(small)


def _open_gates(model: torch.nn.Module, seed: int) -> None:
    """Gemma 3's projector, a perceiver's latents and Idefics 1's gates start where an image would change little."""
    draws = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        if name.endswith(("mm_input_projection_weight", "latents")):
            weight.data.normal_(std=0.02, generator=draws)
        elif ".alpha_" in name:
            weight.data.uniform_(0.5, 1, generator=draws)

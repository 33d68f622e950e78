"""Random weights, a tokenizer and rows, in place of downloads."""

import itertools
import json
import string
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from alignment.models.architecture import causal_class_name
from alignment.models.tiny_config import tiny_config
from alignment.recipe.shape import Shape, config_of

# Each letter is one token, so a text has exactly the length that it is given.
_LETTERS = [chr(0x4E00 + number) for number in range(2000)]
_LATIN = f"{string.ascii_lowercase} ,."  # For the text of the run's own self-check.
SAMPLES = 4  # To each prompt, in an online stage.
_SPECIAL = ("<s>", "</s>", "<unk>", "<pad>")
_VOCABULARY = 2048
_INDEX = "model.safetensors.index.json"  # Written last.
_SHARES = (0, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97, 1)


@dataclass(frozen=True)
class Lengths:
    """Tokens at each of `_SHARES`, where the last is the 99.5th percentile."""

    prompt: tuple[int, ...]
    chosen: tuple[int, ...]
    rejected: tuple[int, ...]
    # Rank correlations: prompt with chosen, prompt with rejected, chosen with rejected. Padding depends on them.
    correlations: tuple[float, float, float]


# Measured with SmolLM2's tokenizer and the zephyr template.
LENGTHS = {
    # 1,982 pairs of the helpful-base test split of Anthropic's HH-RLHF (Bai et al., 2022).
    "hh": Lengths(
        (16, 25, 35, 119, 223, 331, 481, 741),
        (3, 12, 23, 44, 77, 126, 205, 291),
        (3, 10, 17, 33, 60, 95, 153, 257),
        (0.01, 0.11, 0.26),
    ),
    # 884 pairs of OpenBMB's UltraFeedback (Cui et al., 2023), as trl-lib/ultrafeedback_binarized has it, without ties.
    "ultrafeedback": Lengths(
        (19, 27, 37, 95, 228, 495, 926, 1300),
        (2, 19, 62, 217, 450, 657, 865, 1061),
        (2, 20, 64, 188, 388, 569, 794, 959),
        (-0.27, -0.14, 0.56),
    ),
}


def drawn_lengths(name: str, count: int, max_length: int) -> np.ndarray:
    """[count, 3]: prompt, chosen and rejected, scaled as `max_length` is to 1,024.

    Each column holds evenly spaced quantiles, so that a few rows have the spread of many.
    """
    lengths = LENGTHS[name]
    first, second, third = lengths.correlations
    mixing = np.linalg.cholesky([[1, first, second], [first, 1, third], [second, third, 1]])
    draws = np.random.RandomState(0).standard_normal((count, 3)) @ mixing.T
    shares = (draws.argsort(0).argsort(0) + 0.5) / count
    columns = (lengths.prompt, lengths.chosen, lengths.rejected)
    tokens = np.stack([np.interp(own, _SHARES, column) for own, column in zip(shares.T, columns, strict=True)], 1)
    return np.maximum(2, np.round(tokens * max_length / 1024)).astype(int)


def write_pairs(file: Path, lengths: np.ndarray) -> None:
    """An answer's length counts its terminator. No two texts open alike, so only a pair's prompt can be shared."""
    generator = np.random.RandomState(0)
    openings = itertools.cycle(_LETTERS)

    def text(tokens: int) -> str:
        return next(openings) + "".join(generator.choice(_LETTERS, tokens - 1))

    rows = [{"prompt": text(p), "chosen": text(c - 1), "rejected": text(r - 1)} for p, c, r in lengths]
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def reward(completions: list[str]) -> list[float]:
    """By a sample's place among its prompt's, which neither rounding nor the number of ranks can change."""
    return [float(place % SAMPLES % 3) for place in range(len(completions))]


def write_tokenizer(folder: Path) -> None:
    vocabulary = {token: number for number, token in enumerate((*_SPECIAL, *_LETTERS, *_LATIN))}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    tokenizer.decoder = decoders.Fuse()
    names = dict(zip(("bos_token", "eos_token", "unk_token", "pad_token"), _SPECIAL, strict=True))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **names).save_pretrained(folder)


def write_config(folder: Path, shape: Shape) -> None:
    """For a family with Llama's names. It is all that a plan needs."""
    AutoConfig.for_model(
        shape.family,
        hidden_size=shape.hidden_size,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.head_dim,
        intermediate_size=shape.intermediate_size,
        vocab_size=shape.vocab_size,
        max_position_embeddings=shape.max_positions,
        tie_word_embeddings=shape.tied_embeddings,
        sliding_window=shape.sliding_window,
        bos_token_id=0,
        eos_token_id=1,
        dtype="bfloat16",
    ).save_pretrained(folder)


def write_tiny_config(folder: Path, shipped: str, sizes: dict[str, Any]) -> None:
    """Of a shipped config's language model alone."""
    config = tiny_config(config_of(Shape(config=shipped)), vocab_size=_VOCABULARY, **sizes).get_text_config()
    config.architectures, config.dtype = [causal_class_name(config)], torch.bfloat16
    config.save_pretrained(folder)


def has_weights(folder: Path) -> bool:
    return (folder / _INDEX).is_file()


def write_weights(folder: Path, device: str) -> None:
    """Beside a config, a layer to a file, so that neither the device nor the host ever holds the model."""
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    files: dict[str, str] = {}
    buffers = dict(skeleton.named_buffers())
    stored = [
        *skeleton.named_parameters(),
        *((name, buffers[name]) for name in skeleton.state_dict() if name in buffers),
    ]
    layers = itertools.groupby(stored, lambda named: named[0].split(".")[:3])
    for number, (_, named) in enumerate(layers):
        weights = {name: _random_weight(name, parameter.shape, device) for name, parameter in named}
        file = f"model-{number:05}.safetensors"
        save_file(weights, folder / file, {"format": "pt"})
        files |= dict.fromkeys(weights, file)
    (folder / _INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}))


def _random_weight(name: str, shape: torch.Size, device: str) -> torch.Tensor:
    """Scaled so that scores are near 1 at any width. With smaller ones attention is a mean, which hides its faults."""
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    values = torch.randn(shape, generator=generator, device=device)
    if len(shape) > 1:
        values *= shape[-1] ** -0.5
    elif name.endswith("A_log"):
        values = 0.1 * values - 4  # A recurrent state then lasts long enough for a wrong one to show.
    else:
        values = 0.1 * values + name.endswith("weight")
    return values.bfloat16().cpu()

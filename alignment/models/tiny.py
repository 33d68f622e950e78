"""A tiny random model of a real architecture, with a tokenizer of its own. Nothing is downloaded."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import CONFIG_MAPPING, PreTrainedModel, PreTrainedTokenizerFast

from alignment.errors import UserError
from alignment.files import building
from alignment.models.architecture import auto_class, skeleton
from alignment.models.cross_attention import serve_text
from alignment.models.tiny_config import VOCABULARY as VOCABULARY
from alignment.models.tiny_config import limited, tiny_config
from alignment.paths import cache_dir, shipped
from alignment.recipe.weights_identity import digest

_MOST_PARAMETERS = 50e6
_NAME = "tiny_form"  # In a cached form's config, its folder.
INSTEAD = "Use train.max_steps=2."


def tiny_model(family: str, seed: int = 0, **changes: Any) -> PreTrainedModel:
    """With the family's default settings, from which its config derives the rest."""
    config_class = _config_class(family)
    default = config_class()
    names = {*default.to_dict(), *default.attribute_map} - {"sliding_window", "n_inner", *default.sub_configs}
    given = {name: getattr(default, name, 0) for name in names}
    large = {
        name: sys.maxsize if size is None else size for name, size in given.items() if isinstance(size, int | None)
    }
    sizes = {name: limited(name, size) for name, size in large.items() if limited(name, size) < size}
    tokens = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    return _drawn(config_class(**sizes | tokens | changes), seed)


def tiny_form(values: dict[str, Any], seed: int = 0, **changes: Any) -> PreTrainedModel:
    """Of the model whose config.json has these values."""
    return tried_form(values["model_type"], lambda: tiny_config(values, **changes), seed)


def tried_form(family: str, configure: Callable[[], Any], seed: int) -> PreTrainedModel:
    """A random model of a shrunken config, which has made one forward pass."""
    _config_class(family)
    try:
        config = configure()
        if (count := skeleton(config).num_parameters()) > _MOST_PARAMETERS:
            raise ValueError(f"it would still have {count:,} parameters")
        model = _drawn(config, seed)
        with torch.no_grad():
            model.eval()(input_ids=torch.arange(3, 11)[None], use_cache=False)
    except UserError:
        raise
    except Exception as error:  # An architecture's checks of its sizes share no base class.
        reason = " ".join(str(error).split())
        raise UserError(f"No tiny form of this '{family}' model can be made ({reason}). {INSTEAD}") from None
    return model.train()


def cached_tiny_form(values: dict[str, Any]) -> Path:
    """The folder of `tiny_form(values)` and a tokenizer. The tiny form of such a model is that model."""

    def write(folder: Path, **changes: Any) -> None:
        model = tiny_form(values)
        model.config.update(changes)
        model.save_pretrained(folder)
        tiny_tokenizer().save_pretrained(folder)

    return cached_form(values, "", write)


def cached_form(values: dict[str, Any], suffix: str, write: Callable[..., None]) -> Path:
    """`write` fills a folder, and enters its keyword arguments in the config."""
    folder = cache_dir("tiny") / Path(values.get(_NAME) or digest(values) + suffix).name
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.parent / ".lock"):
        if not folder.is_dir():
            with building(folder) as partial:
                write(partial, **{_NAME: folder.name})
    return folder


def _config_class(family: str) -> Any:
    if family not in CONFIG_MAPPING:
        raise UserError(f"transformers has no '{family}' architecture to make a tiny model of. {INSTEAD}")
    return CONFIG_MAPPING[family]


def _drawn(config: Any, seed: int) -> PreTrainedModel:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return serve_text(auto_class(config).from_config(config))


def tiny_tokenizer(size: int = VOCABULARY, **options: Any) -> PreTrainedTokenizerFast:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["<s>", "</s>", "<unk>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train([str(shipped("recipes") / "data" / "demo.jsonl")], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", unk_token="<unk>", **options
    )


def write_tiny(folder: Path, family: str, **changes: Any) -> None:
    tiny_model(family, **changes).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)

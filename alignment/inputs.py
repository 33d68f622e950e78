"""What a recipe starts from and trains on: the model's origin, its tokenizer, and the prepared rows."""

import dataclasses
import glob
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from alignment.data.prepare import Prepared, open_prepared, prepare
from alignment.data.tokenizer import Chat, load_chat
from alignment.files import building
from alignment.paths import cache_dir
from alignment.recipe.data_schema import Data
from alignment.recipe.origin import Origin, resolve_origin
from alignment.recipe.quantization import base_quantization
from alignment.recipe.schema import Recipe
from alignment.recipe.shape import shape_from_config
from alignment.runs import Run

SMOKE_STEPS = 2


@dataclass
class Inputs:
    origin: Origin
    chat: Chat
    data: Prepared


def gather_inputs(recipe: Recipe) -> Inputs:
    """Downloads a config, a tokenizer and data, and no weights."""
    if recipe.smoke:
        recipe = rehearsal(recipe)
        origin = _tiny_origin(recipe)
    else:
        origin = resolve_origin(str(recipe.model.path), recipe.model.revision)
    base_quantization(recipe, origin)
    source, revision = (recipe.model.tokenizer, None) if recipe.model.tokenizer else origin.tokenizer_source()
    chat = load_chat(recipe, source, revision)
    return Inputs(origin, chat, prepare(recipe, chat))


def stored_inputs(run: Run) -> Inputs:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(run.tokenizer, trust_remote_code=run.recipe().model.trust_remote_code)
    return Inputs(run.origin(), Chat(tokenizer, **run.record()["tokens"]), open_prepared(run.data))


def rehearsal(recipe: Recipe) -> Recipe:
    """The recipe as `smoke=true` runs it: two steps of a tiny model, on the bundled data unless its own is local."""
    paths = [str(source.path) for source in recipe.data.mix or [recipe.data]]
    local = all(glob.glob(path) or Path(path).exists() for path in paths)  # noqa: PTH207
    shape = shape_from_config(_tiny_origin(recipe).config)
    train = dataclasses.replace(
        recipe.train,
        max_steps=SMOKE_STEPS,
        warmup_steps=recipe.train.warmup_steps and 1,
        max_length=min(recipe.train.max_length, shape.max_positions or recipe.train.max_length),
    )
    model = dataclasses.replace(recipe.model, tokenizer=None, shape=shape)
    return dataclasses.replace(recipe, model=model, train=train, data=recipe.data if local else Data("bundled:demo"))


def _tiny_origin(recipe: Recipe) -> Origin:
    from alignment.models.tiny import write_tiny

    assert recipe.model.shape is not None, "compose fills it in"
    family, tied = recipe.model.shape.family, recipe.model.shape.tied_embeddings
    folder = cache_dir("tiny") / f"{family}-{'tied' if tied else 'untied'}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.parent / ".lock"):
        if not folder.is_dir():
            with building(folder) as partial:
                write_tiny(partial, family, tie_word_embeddings=tied)
    return resolve_origin(str(folder))

"""What a recipe starts from and trains on: the model's origin, its tokenizer, and the prepared rows."""

import contextlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from alignment.data import store
from alignment.data.prepare import Prepared, open_prepared, prepare
from alignment.data.tokenizer import Chat, has_vocabulary, load_chat, read_tokenizer, stop_as_declared
from alignment.data.vision import Vision, load_vision, places_of
from alignment.errors import UserError
from alignment.hub import fetch
from alignment.recipe.address import Address, lasting, locate, step_at
from alignment.recipe.commits import commit_key, resolve_pinned
from alignment.recipe.origin import Origin, resolve_origin
from alignment.recipe.quantization import base_quantization
from alignment.recipe.rehearsal import SMOKE_STEPS as SMOKE_STEPS
from alignment.recipe.rehearsal import has_images, shrunk
from alignment.recipe.schema import Recipe
from alignment.recipe.shape import config_of, shape_from_config
from alignment.runs import Run


@dataclass
class Inputs:
    origin: Origin
    chat: Chat
    data: Prepared
    commits: dict[str, str] = field(default_factory=dict)  # Of what was read from the Hub.
    own_tokenizer: Any = None  # The model's, where the recipe changes it.


def gather_inputs(recipe: Recipe, origin: Origin | None = None) -> Inputs:
    """Downloads a config, a tokenizer and data, and no weights. `origin` stands in for `model.path`."""
    commits: dict[str, str] = {}
    if recipe.smoke:
        recipe = rehearsal(recipe)
        origin = _tiny_origin(recipe)
    origin = origin or pinned_origin(recipe, commits)
    base_quantization(recipe, origin)
    named = recipe.model.tokenizer
    own = None
    if named or ((recipe.model.template or recipe.model.template_args) and (origin.chain or origin.adapter)):
        with contextlib.suppress(UserError):  # Having none is a reason to name another.
            own = _tokenizer_or_none(recipe, *origin.tokenizer_source())
    source, revision = _pinned_tokenizer(named, recipe, commits) if named else origin.tokenizer_source()
    try:
        chat = load_chat(recipe, source, revision, origin)
    except UserError as error:
        if error.__cause__ and source == origin.base:  # A tokenizer reads the config too, which may be what failed.
            from alignment.models.loading import load_config

            load_config(recipe, origin)
        raise
    stop_as_declared(chat, origin)
    data = prepare(recipe, chat)
    return Inputs(origin, chat, data, commits | _data_commits(recipe, data), own)


def stored_inputs(run: Run) -> Inputs:
    if name := data_damage(run):
        raise UserError(
            f"{run.data / name} is missing or damaged. Restore it, or run the training command again while its data "
            "is in place, which prepares the same rows anew."
        )
    return Inputs(run.origin(), stored_chat(run), open_prepared(run.data))


def data_damage(run: Run) -> str | None:
    """The file in data/ that is not the run's own any more, if there is one."""
    if name := store.damage(run.data):
        return name
    summary = json.loads((run.data / "summary.json").read_bytes())
    return None if summary["digest"] == run.record()["data"]["digest"] else "train.arrow"


def stored_chat(run: Run) -> Chat:
    if chat := getattr(run, "chat", None):  # The stand-in for an export's run has the export's.
        return chat
    tokenizer = _tokenizer_or_none(run.recipe(), str(run.tokenizer))
    if tokenizer is None or not tokenizer.chat_template:
        raise UserError(
            f"{run.tokenizer} is missing or damaged. Restore it; a finished run has the same files in model/."
        )

    def vision() -> Vision:  # A run on text alone has no copy of its own.
        return load_vision(run.recipe(), tokenizer, [(str(run.tokenizer), None), *places_of(run.origin())])

    return Chat(tokenizer, **run.record()["tokens"], load_vision=vision)


def written(address: Address) -> Path:
    """The model folder, which is first written if it is still a checkpoint."""
    if address.run and address.checkpoint:
        from alignment.models.restoring import restore

        restore(address, stored_chat(Run(address.run)))
    return address.model


def resolved(path: str, revision: str | None = None) -> Origin:
    """`resolve_origin`, for a path that may also be a checkpoint or an unfinished run."""
    if step_at(path := lasting(path)):
        written(locate(path))
    return resolve_origin(path, revision)


def rehearsal(recipe: Recipe) -> Recipe:
    """The recipe as `smoke=true` runs it: two steps of a tiny model, on the bundled data unless its own is local."""
    return shrunk(recipe, shape_from_config(_tiny_origin(recipe).config))


def pinned_origin(recipe: Recipe, commits: dict[str, str]) -> Origin:
    """The starting model at the recipe's commits, if it has any. What was read is entered in `commits`."""
    return resolve_pinned(str(recipe.model.path), recipe.model.revision, recipe.commits, commits, resolved)


def _tokenizer_or_none(recipe: Recipe, source: str, revision: str | None = None) -> Any:
    try:
        found = read_tokenizer(source, revision, recipe.model.trust_remote_code)
    except Exception:  # The Hub client and the tokenizers library share no base class.
        return None
    return found if has_vocabulary(found) else None


def _pinned_tokenizer(source: str, recipe: Recipe, commits: dict[str, str]) -> tuple[str, str | None]:
    key = commit_key(source, None)
    if not Path(source).exists() and (file := fetch(source, "tokenizer_config.json", recipe.commits.get(key))):
        commits[key] = file.parent.name
        return source, commits[key]
    return source, None


def _data_commits(recipe: Recipe, data: Prepared) -> dict[str, str]:
    parts, commits = data.summary["sources"], {}
    # The training parts come first, one for each source.
    for source, part in zip(recipe.data.mix or [recipe.data], parts, strict=False):
        commits[commit_key(str(source.path), source.revision, data=True)] = part["revision"]
        if source.eval_path not in (None, source.path):
            starts = (f"{source.eval_path} [", f"{source.eval_path}/")
            held = (each["revision"] for each in parts if each["split"] == "eval" and each["name"].startswith(starts))
            commits[commit_key(str(source.eval_path), None, data=True)] = next(held, None)
    return {key: commit for key, commit in commits.items() if commit}


def _tiny_origin(recipe: Recipe) -> Origin:
    from alignment.models.tiny import cached_tiny_form
    from alignment.models.tiny_vision import cached_seeing_form

    earlier = Run(str(recipe.model.path))
    if earlier.exists() and earlier.recipe().smoke:
        return resolve_origin(str(earlier.folder))
    assert recipe.model.shape is not None, "compose fills it in"
    form = cached_seeing_form if has_images(recipe) else cached_tiny_form
    return resolve_origin(str(form(config_of(recipe.model.shape))))

"""Holds a new run's tokenizer and template to the model that it starts from."""

import pyarrow as pa
import pyarrow.compute as pc

from alignment.data import store
from alignment.data.template import without_image_parts
from alignment.errors import UserError
from alignment.inputs import Inputs
from alignment.judging.value_source import value_origin
from alignment.recipe.schema import Recipe
from alignment.recipe.shape import vocabulary_size
from alignment.recipe.value import is_separate

# Relatives of a tokenizer rename a few spare tokens. An unrelated one agrees on little but single bytes.
_MOST_REDEFINED = 0.05


def examine_start(recipe: Recipe, inputs: Inputs) -> list[str]:
    """Returns the deviations. Markers that the weights never learnt join the chat's `new_ids`."""
    model, own = recipe.model, inputs.own_tokenizer
    deviations = _vocabulary_deviations(recipe, inputs)
    follows = inputs.origin.chain or inputs.origin.adapter
    earlier = None if own is None else without_image_parts(own.chat_template)
    if follows and earlier not in (None, without_image_parts(inputs.chat.tokenizer.chat_template)):
        keys = [f"model.{name}" for name in ("template", "template_args", "tokenizer") if getattr(model, name)]
        deviations.append(f"template: not the one that {model.path} was trained with, because of {' and '.join(keys)}")
    if is_separate(recipe):
        value_origin(recipe, inputs.chat)
    if recipe.has_frozen_weights:  # The other methods train every row.
        _add_untrained_markers(inputs)
    return deviations


def _vocabulary_deviations(recipe: Recipe, inputs: Inputs) -> list[str]:
    tokenizer, own, named = inputs.chat.tokenizer, inputs.own_tokenizer, recipe.model.tokenizer
    if named and own is not None:
        ours, added = tokenizer.get_vocab(), own.added_tokens_decoder
        words = {token: index for token, index in own.get_vocab().items() if index not in added}
        redefined = sum(ours.get(token) != index for token, index in words.items())
        if redefined > _MOST_REDEFINED * len(words):
            raise UserError(
                f"model.tokenizer={named} is unrelated to the tokenizer of {recipe.model.path}: {redefined:,} of that "
                f"one's {len(words):,} tokens have another id in it, or none, so the model would read nonsense. Leave "
                "model.tokenizer out; model.template changes the chat format alone."
            )
        if redefined:
            return [f"tokenizer: {named} changes or lacks {redefined:,} tokens of the model's own"]
    rows = vocabulary_size(inputs.origin.config)
    # An adapter may hold the rows that its base lacks. Tables are padded, but not by a tenth.
    larger = tokenizer.vocab_size > rows and not inputs.origin.adapter
    if larger or (named and own is None and len(tokenizer) < 0.9 * rows):
        return [f"tokenizer: it has {len(tokenizer):,} tokens and the model has {rows:,}, so they may not be related"]
    return []


def _add_untrained_markers(inputs: Inputs) -> None:
    from alignment.models.untrained import untrained_markers

    chat = inputs.chat
    used = set(chat.stop_ids[:1])
    for batch in store.batches(inputs.data.folder / "train.arrow"):
        for name in batch.schema.names:
            if name.endswith("_ids") and pa.types.is_list(batch[name].type):
                used.update(pc.unique(batch[name].flatten()).to_pylist())
    added = chat.tokenizer.added_tokens_decoder
    markers = {index for index in used & added.keys() if added[index].content.strip()} - {*chat.new_ids}
    if untrained := untrained_markers(inputs.origin, chat, markers):
        chat.new_ids = sorted([*chat.new_ids, *untrained])
        names = " ".join(chat.tokenizer.convert_ids_to_tokens(untrained))
        chat.notes.append(f"The model's weights show that it never learnt these, so their rows train: {names}")

"""Partial fine-tuning: the last layers, or the modules that the recipe names."""

from typing import Any

from alignment.errors import UserError
from alignment.planning.methods import distinct, frozen_language, picked_weights, weights_of
from alignment.planning.step_sizes import Subset, short_name
from alignment.recipe.image_schema import LANGUAGE
from alignment.recipe.schema import Recipe
from alignment.specs import Method, Trains


class _Freeze(Method):
    def check(self, recipe: Recipe) -> None:
        freeze, shape = recipe.freeze, recipe.model.shape
        if LANGUAGE not in recipe.images.parts and (freeze.layers or freeze.modules):
            raise UserError(
                "freeze.layers and freeze.modules pick weights of the language model, which images.train leaves "
                "frozen. Add `language` to images.train, or set freeze.layers=0 freeze.modules=null."
            )
        if freeze.last_layers < 0 or not (freeze.last_layers or freeze.modules or recipe.images.parts != (LANGUAGE,)):
            raise UserError(
                f"freeze.layers is {freeze.layers}, so nothing would train. Set it above 0, or name freeze.modules."
            )
        if shape and (freeze.layers or 0) > shape.layers:
            raise UserError(
                f"freeze.layers={freeze.layers} is more than this model's {shape.layers} layers. Lower it, or use "
                "method=full."
            )

    def step_fields(self, recipe: Recipe, compute: int, gpus: int) -> dict[str, Any]:
        return {"subset": _subset(recipe) if LANGUAGE in recipe.images.parts else frozen_language(recipe)}

    def notes(self, recipe: Recipe, precision: str, sharding: str) -> list[str]:
        held = f"Frozen weights are held in {precision}, and are saved as they were. What trains is in fp32."
        return [held] * (precision != "fp32")


def _subset(recipe: Recipe) -> Subset:
    shape, weights = recipe.model.shape, list(weights_of(recipe))
    assert shape is not None
    picked = picked_weights(recipe, weights, recipe.freeze.modules or [], "freeze.modules")
    first = shape.layers - recipe.freeze.last_layers
    last = [each for each in weights if each.name == "score.weight" or (each.layer is not None and each.layer >= first)]
    trained = list(dict.fromkeys([*picked, *last]))
    roles = {each.role for each in trained}
    if shape.tied_embeddings and roles & {"embedding", "head"}:
        roles |= {"embedding", "head"}
    per_layer = [0] * shape.layers
    for each in trained:
        if each.layer is not None:
            per_layer[each.layer] += each.size
    return Subset(
        parameters=sum(each.size for each in distinct(trained)),
        per_layer=tuple(per_layer),
        linears=tuple(dict.fromkeys(short_name(each) for each in trained if each.layer is not None and each.sizes[1:])),
        embedding="embedding" in roles,
        inputs=bool(roles & {"embedding", "input"}),
        head="head" in roles,
    )


FREEZE = _Freeze(
    name="freeze",
    trains=Trains.CHOSEN,
    mixin="alignment.training.methods.freeze:FreezeSteps",
    section="freeze",
    leaner=("lora", "qlora"),
)

"""Writes the model that a run is training, as model/ or as one of another step. Only the main rank touches the disk."""

import shutil
from pathlib import Path

import torch
from safetensors import SafetensorError
from transformers.integrations.deepspeed import set_hf_deepspeed_config

from alignment.errors import RunFailed, UserError
from alignment.files import building, partial_folder
from alignment.inputs import Inputs
from alignment.models import subset
from alignment.models.architecture import idle_weights
from alignment.models.loading import load_unrounded
from alignment.models.model_folder import write_trained
from alignment.models.parts import frozen_weights
from alignment.models.portable import find_sentencepiece, tokenizer_difference
from alignment.models.saving import NotFinite, stand_in_weights
from alignment.models.sharded import trainable, whole
from alignment.models.value import without_values
from alignment.recipe.schema import Recipe
from alignment.runs import Run
from alignment.training import ranks
from alignment.training.build import Built


class ModelWriter:
    def __init__(self, run: Run, built: Built, inputs: Inputs) -> None:
        self.run, self.built, self.inputs = run, built, inputs
        self.trainer, self.recipe = built.trainer, built.trainer.recipe
        self.sentencepiece: Path | None = None

    def rehearse(self) -> None:
        """The last save without the trained values, so that what would fail there fails before any work is done."""
        tokenizer, folder, model = self.inputs.chat.tokenizer, partial_folder(self.run.model), self.trainer.model
        self.sentencepiece = find_sentencepiece(self.recipe, [self.inputs.origin], tokenizer)
        try:
            with without_values(model):
                self._write(folder, model, stand_in_weights(model))
            if warning := tokenizer_difference(folder, tokenizer, self.recipe.model.trust_remote_code):
                ranks.say(f"Warning: {warning}")
        except Exception as error:  # transformers' checks of a config share no base class.
            raise RunFailed(f"A trial save before the first step failed. {_explained(error)}") from None
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def save(self, folders: list[Path], step: int) -> str | None:
        """Writes the weights as they are now into each folder. Every rank must call this, and gets what went wrong."""
        with without_values(self.trainer.model):
            return ranks.meet(self._try_to_save(folders, step))[0] if folders else None

    def _try_to_save(self, folders: list[Path], step: int) -> str | None:
        """Returns what went wrong in writing, and so lets go of the gathered weights."""
        trainer, inputs = self.trainer, self.inputs
        model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        weights = {}
        for name, parameter in trainable(model).items():
            value = whole(parameter)
            if ranks.is_main():
                weights[name] = value.cpu()
        if not ranks.is_main():
            return None
        try:
            if self.recipe.trains_subset or _has_unsaved_weights(model, self.recipe):
                # Frozen weights may have been rounded as they loaded, so they are read again.
                model = load_unrounded(self.recipe, trainer.plan, inputs.origin, inputs.chat)
                if trainer.is_deepspeed_enabled:  # Loading set this aside, and training may go on.
                    set_hf_deepspeed_config(trainer.args.hf_deepspeed_config)
                subset.overlay(model, weights, self.built.start.new_ids)
                weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
            for folder in folders:
                is_last = folder == self.run.model and step == trainer.schedule.steps
                with building(folder) as partial:
                    self._write(partial, model, weights, None if is_last else step)
        except NotFinite:
            raise
        except Exception as error:  # Whatever it is, the training must outlast it.
            return _explained(error)
        return None

    def _write(
        self, folder: Path, model: torch.nn.Module, weights: dict[str, torch.Tensor], step: int | None = None
    ) -> None:
        inputs, precision = self.inputs, self.trainer.plan.precision
        begun = self.run, precision, self.built.start, inputs.origin, inputs.chat.tokenizer
        write_trained(folder, *begun, model, weights, self.sentencepiece, step)


def _has_unsaved_weights(model: torch.nn.Module, recipe: Recipe) -> bool:
    """Whether there are frozen ones that the source's files cannot give, such as a tower with an adapter merged in."""
    return not recipe.uses_adapter and bool(frozen_weights(model) - idle_weights(model))


def _explained(error: Exception) -> str:
    if isinstance(error, UserError | RunFailed):
        return str(error)
    if isinstance(error, OSError | SafetensorError):
        return f"Cannot write the model ({error}). Free some disk space."
    reason = " ".join(str(error).split())
    return f"Cannot write the model ({type(error).__name__}: {reason}). Check the starting model's config files."

"""Writes a checkpoint of any method and strategy as a kept model. It runs on the CPU, also while the run trains."""

import contextlib
import dataclasses
import io
import shutil
import sys
from pathlib import Path

from filelock import FileLock
from peft import get_peft_model
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from alignment import checkpoints
from alignment.data.tokenizer import Chat
from alignment.errors import UserError
from alignment.files import publish
from alignment.models import subset
from alignment.models.loading import load_start, lora_config, release_memory
from alignment.models.model_folder import as_begun, write_trained
from alignment.models.portable import find_sentencepiece
from alignment.models.sharded import trainable
from alignment.models.value import is_value_weight
from alignment.planning import host
from alignment.planning.evaluation import footprint
from alignment.planning.plan import Plan
from alignment.planning.settings import INSTALL_DEEPSPEED
from alignment.recipe.address import Address, choices
from alignment.recipe.origin import CHAIN_FILE
from alignment.recipe.quantization import base_quantization
from alignment.runs import Run


def restore(address: Address, chat: Chat) -> None:
    """`chat` is the run's. The folder appears whole or not at all, and one that is there is never replaced."""
    assert address.run is not None
    folder = address.model
    partial = folder.with_name(f".{folder.name}.restoring")
    try:
        folder.parent.mkdir(exist_ok=True)
        with FileLock(folder.with_name(".restoring.lock")):
            if not (checkpoint := address.checkpoint):
                return
            print(f"Writing the checkpoint of step {address.step} as a model, in {folder}.", file=sys.stderr)
            try:
                shutil.rmtree(partial, ignore_errors=True)
                if (checkpoint / CHAIN_FILE).is_file():  # The best so far, which is a model already.
                    shutil.copytree(checkpoint, partial)
                else:
                    _write(Run(address.run), checkpoint, chat, partial)
                if not folder.is_dir():
                    publish(partial, folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"Cannot write '{folder}' ({error}). Free some disk space, or work on a copy of the run."
        ) from None
    release_memory()


def _write(run: Run, checkpoint: Path, chat: Chat, folder: Path) -> None:
    recipe, trained_by = run.recipe(), Plan.of(run)
    origin = as_begun(run, run.checked_origin())
    # An adapter's base is rounded as it was in training, since DoRA's magnitudes were measured on that.
    precision = trained_by.precision if recipe.uses_adapter else "fp32"
    plan = dataclasses.replace(trained_by, device="cpu", sharding="none", attention="sdpa", precision=precision)
    needed = footprint(recipe, precision, base_quantization(recipe, origin)).weights / host.GIB
    if needed > host.ram_gib():
        raise UserError(f"Reading that checkpoint needs {needed:.0f} GiB of RAM. Do it on a larger machine.")
    saved, step = _weights_in(checkpoint), int(checkpoint.name.removeprefix("step-"))
    start = load_start(recipe, plan, origin, chat)
    model = get_peft_model(start.model, lora_config(recipe, start)) if recipe.uses_adapter else start.model
    saved = {name: value for name, value in saved.items() if not is_value_weight(name)}
    weights = _trained(model, saved, checkpoint)
    if recipe.trains_subset:
        subset.overlay(model, weights | subset.token_rows(saved), start.new_ids)
        weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
    sentencepiece = find_sentencepiece(recipe, [origin], chat.tokenizer)
    write_trained(folder, run, trained_by.precision, start, origin, chat.tokenizer, model, weights, sentencepiece, step)


def _weights_in(checkpoint: Path) -> dict[str, Tensor]:
    """They are mapped from their files, and so outlast the checkpoint's rotation."""
    if damage := checkpoints.damage(checkpoint):
        fault = f"cannot be used: {damage}" if checkpoint.is_dir() else "has just been replaced by a later one"
        raise UserError(f"The checkpoint '{checkpoint}' {fault}. Give another step. {choices(checkpoint.parents[1])}")
    if not (checkpoint / "deepspeed").is_dir():
        files = checkpoint.glob("weights-*.safetensors")
        return {name: value for file in files for name, value in load_file(file).items()}
    if not host.is_installed("deepspeed"):
        raise UserError(f"'{checkpoint}' holds DeepSpeed's shards, which only it reads: {INSTALL_DEEPSPEED}")
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

        found = get_fp32_state_dict_from_zero_checkpoint(str(checkpoint), "deepspeed", exclude_frozen_parameters=True)
    return {name.replace("_orig_mod.", ""): value.detach() for name, value in found.items()}


def _trained(model: nn.Module, saved: dict[str, Tensor], checkpoint: Path) -> dict[str, Tensor]:
    """DeepSpeed's files also hold buffers and the other names of tied weights. Nothing else may be over or lacking."""
    wanted = {name: weight.shape for name, weight in trainable(model).items()}
    known = {*dict(model.named_parameters(remove_duplicate=False)), *dict(model.named_buffers(remove_duplicate=False))}
    strays = saved.keys() - known - subset.token_rows(saved).keys()
    if wrong := strays | {name for name in wanted if name not in saved or saved[name].shape != wanted[name]}:
        raise UserError(
            f"The checkpoint '{checkpoint}' and the model of the run's recipe.yaml differ in {min(wrong)}. Restore "
            "the recipe that the run began with."
        )
    return {name: saved[name] for name in wanted}

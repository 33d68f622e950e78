"""Where a model's weights are to be loaded from, as safetensors.

transformers has the Hub convert a repository's `.bin` files, but only at its newest commit, and a run pins one. So they
are converted here, once for each commit.
"""

import json
import shutil
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from huggingface_hub import is_offline_mode

from alignment.errors import UserError
from alignment.files import building
from alignment.hub import DOWNLOAD_FIRST, fetch, kept_dir

_SAFE, _PICKLED, _INDEX = "model.safetensors", "pytorch_model.bin", ".index.json"
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def locate_weights(source: str, revision: str | None) -> tuple[str, str | None]:
    """The path and revision to give `from_pretrained(..., use_safetensors=True)` for `source` at `revision`."""
    if Path(source).is_dir():
        return source, revision
    commit = _required(source, "config.json", revision).parent.name
    folder = kept_dir("safetensors", source) / commit
    if not folder.is_dir():
        if _first_file(source, commit, _safe_name(source, commit)):
            return source, revision
        if not (pickles := _files(source, commit, _PICKLED)):
            if is_offline_mode():
                raise UserError(f"The weights of '{source}' are not in the cache. {DOWNLOAD_FIRST}")
            raise UserError(f"'{source}' has no {_SAFE} or {_PICKLED}. Give a model that transformers has saved.")
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_suffix(".lock")):  # Every rank comes here.
                if not folder.is_dir():
                    print(f"Converting the .bin weights of {source} to safetensors, once.", file=sys.stderr, flush=True)
                    _convert(pickles, _companions(source, commit), folder)
        except OSError as error:
            raise UserError(
                f"Cannot convert the weights of '{source}': {error}. HF_HOME moves {folder.parent}."
            ) from None
    return str(folder), None


def download_weights(source: str, revision: str | None) -> list[Path]:
    """Fetches all that `from_pretrained` reads, and returns the files that hold the weights."""
    source, revision = locate_weights(source, revision)
    _companions(source, revision)
    if not (files := _files(source, revision, _safe_name(source, revision))):
        raise UserError(f"'{source}' has no {_SAFE}. Check that it is a whole model, with weights in safetensors.")
    return files


def files_with(source: str, revision: str | None, wanted: Callable[[str], bool]) -> list[Path]:
    """Fetches only the files that hold a weight with a `wanted` name."""
    source, revision = locate_weights(source, revision)
    return _files(source, revision, _safe_name(source, revision), wanted)


def processor_files(source: str, revision: str | None) -> list[Path]:
    """What turns images and sound into a multimodal model's inputs. Only a config with parts can have any."""
    config = _config(source, revision)
    has_parts = any(name.endswith("_config") and name != "quantization_config" for name in config)
    return [file for name in PROCESSOR_FILES if has_parts and (file := fetch(source, name, revision, known=True))]


def _required(source: str, name: str, revision: str | None) -> Path:
    if file := fetch(source, name, revision):
        return file
    raise UserError(f"'{source}' has no {name}, so it is not a whole model. Check the id and model.revision.")


def _config(source: str, revision: str | None) -> dict:
    return json.loads(_required(source, "config.json", revision).read_text(encoding="utf-8-sig"))


def _safe_name(source: str, revision: str | None) -> str:
    return (_config(source, revision).get("transformers_weights") or _SAFE).removesuffix(_INDEX)


def _first_file(source: str, revision: str | None, name: str) -> Path | None:
    """The one file of weights, or the index of several."""
    return fetch(source, name, revision, known=True) or fetch(source, name + _INDEX, revision, known=True)


def _files(source: str, revision: str | None, name: str, wanted: Callable[[str], bool] = bool) -> list[Path]:
    first = _first_file(source, revision, name)
    if first is None or not first.name.endswith(_INDEX):
        return [first] if first else []
    shards = {shard for weight, shard in json.loads(first.read_text())["weight_map"].items() if wanted(weight)}
    return [_required(source, shard, revision) for shard in sorted(shards)]


def _companions(source: str, revision: str | None) -> list[Path]:
    """The configs, and the repository's own Python code, which is read and not run."""
    from transformers.dynamic_module_utils import get_relative_imports

    classes = _config(source, revision).get("auto_map", {}).values()
    modules = [each.rpartition(".")[0] for each in classes if isinstance(each, str) and "--" not in each]
    names = ["config.json", "generation_config.json", *(f"{module}.py" for module in set(modules))]
    found = processor_files(source, revision)
    for name in names:
        if file := fetch(source, name, revision, known=True):
            found.append(file)
            if file.suffix == ".py":
                names += {f"{module}.py" for module in get_relative_imports(file)} - {*names}
    return found


def _convert(pickles: list[Path], companions: list[Path], folder: Path) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    with building(folder) as partial:
        weight_map, size = dict[str, str](), 0
        for number, file in enumerate(pickles, 1):
            name = _SAFE if len(pickles) == 1 else f"model-{number:05}-of-{len(pickles):05}.safetensors"
            tensors = _read_tensors(file)
            try:
                save_file(tensors, partial / name, metadata={"format": "pt"})
            except SafetensorError as error:  # Its form of a full disk.
                raise OSError(str(error)) from None
            weight_map |= dict.fromkeys(tensors, name)
            size += sum(tensor.nbytes for tensor in tensors.values())
            del tensors
        if len(pickles) > 1:
            (partial / (_SAFE + _INDEX)).write_text(
                json.dumps({"metadata": {"total_size": size}, "weight_map": weight_map})
            )
        for file in companions:
            shutil.copyfile(file, partial / file.name)


def _read_tensors(file: Path) -> dict:
    """`weights_only` builds tensors and plain containers, and refuses a pickle that would call anything else."""
    import torch

    try:
        stored = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
        # Tied weights share their storage, which safetensors cannot express.
        owners = {tensor.untyped_storage().data_ptr(): name for name, tensor in stored.items()}
    except Exception as error:  # A damaged pickle can raise anything.
        raise UserError(
            f"{file} is damaged or holds more than tensors ({type(error).__name__}), so it is not loaded. Download it "
            "again, or use a copy of the model in safetensors."
        ) from None
    own = set(owners.values())
    return {name: (tensor if name in own else tensor.clone()).contiguous() for name, tensor in stored.items()}

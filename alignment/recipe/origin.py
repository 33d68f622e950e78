"""What `model.path` points at: base weights, perhaps an adapter on them, and a tokenizer. Reads JSON files only."""

import functools
import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from alignment.errors import UserError
from alignment.hub import fetch

# Written into every model/ folder: the runs that it descends from, and how its base was quantized.
CHAIN_FILE = "chain.json"


@dataclass(frozen=True)
class Origin:
    base: str  # Hub id or absolute folder of the full weights.
    revision: str | None = None  # The commit that `base` resolved to.
    adapter: str | None = None  # Hub id or absolute folder of a LoRA adapter on `base`.
    adapter_revision: str | None = None
    quantization: dict[str, Any] | None = None  # How `base` was quantized under that adapter.
    chain: list[dict[str, Any]] = field(default_factory=list)  # Earlier runs, oldest first.
    config: dict[str, Any] = field(default_factory=dict)  # The config.json of `base`.

    def tokenizer_source(self) -> tuple[str, str | None]:
        """An adapter's own tokenizer wins, since it holds the template that the adapter was trained with."""
        if self.adapter and fetch(self.adapter, "tokenizer_config.json", self.adapter_revision):
            return self.adapter, self.adapter_revision
        return self.base, self.revision


def resolve_origin(path: str, revision: str | None = None) -> Origin:
    if Path(path).exists():
        return _resolve(str(_model_folder(Path(path).resolve())), None)
    if path.startswith((".", "/")):
        raise UserError(f"There is no folder '{path}'. Give model.path a Hub id, a model folder or an earlier run.")
    return _resolve_on_hub(path, revision)


@functools.cache
def _resolve_on_hub(repo: str, revision: str | None) -> Origin:
    return _resolve(repo, revision)


def _model_folder(folder: Path) -> Path:
    if not folder.is_dir():
        raise UserError(f"'{folder}' is a file. Give model.path the folder that holds config.json and the weights.")
    if not (folder / "run.json").is_file():
        return folder
    if not (folder / "model").is_dir():
        raise UserError(f"The run in '{folder}' has no model yet. Run its command again to finish it.")
    return folder / "model"


def _resolve(source: str, revision: str | None) -> Origin:
    config_file = fetch(source, "config.json", revision)
    # A Hub repository with a config.json holds full weights; asking it for more files would fail offline.
    if config_file and not Path(source).is_dir():
        return Origin(source, config_file.parent.name, config=_read(config_file))
    chain_file = fetch(source, CHAIN_FILE, revision)
    chain = _read(chain_file) if chain_file else {}
    adapter_file = fetch(source, "adapter_config.json", revision)
    if adapter_file is None:
        if config_file is None:
            raise UserError(f"'{source}' holds no config.json or adapter_config.json, so it is not a model.")
        return Origin(source, chain=chain.get("runs", []), config=_read(config_file))

    adapter = _read(adapter_file)
    base_path = adapter.get("base_model_name_or_path") or ""
    if not base_path or base_path == source or (base_path.startswith("/") and not Path(base_path).exists()):
        raise UserError(
            f"The adapter in '{source}' needs its base model '{base_path}', which is not there. Put it back, or "
            "correct base_model_name_or_path in its adapter_config.json."
        )
    base = resolve_origin(base_path, adapter.get("revision"))
    if base.adapter:
        raise UserError(f"The base of the adapter in '{source}' is itself an adapter. Merge that one first.")
    return replace(
        base,
        adapter=source,
        adapter_revision=None if Path(source).is_dir() else adapter_file.parent.name,
        quantization=chain.get("quantization"),
        chain=chain.get("runs", []),
    )


def _read(file: Path) -> dict[str, Any]:
    try:
        return json.loads(file.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise UserError(f"{file} is not valid JSON ({error}). Restore or download it again.") from None

"""The run directory. The front end writes it once; workers, resume and evaluation only read it."""

import fcntl
import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from alignment.errors import UserError
from alignment.files import write_atomically
from alignment.recipe.origin import Origin
from alignment.recipe.schema import Recipe
from alignment.recipe.typed import from_yaml

FORMAT = 1


class Run:
    """`status` in run.json is one of: running, interrupted, failed, trained (model/ is whole), finished."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = folder = Path(os.path.expanduser(folder)).resolve()  # noqa: PTH111
        self.record_file = folder / "run.json"
        self.recipe_file = folder / "recipe.yaml"
        self.plan_file = folder / "plan.json"
        self.metrics_file = folder / "metrics.jsonl"
        self.eval_file = folder / "eval.json"
        self.report_file = folder / "report.html"
        self.stop_file = folder / ".stop"  # Asks the workers to save at the next step and leave.
        self.failure_file = folder / ".failure"  # How a rank or a node tells every front end what went wrong.
        self.checkpoints = folder / "checkpoints"
        self.model = folder / "model"
        self.models = folder / "models"  # Those of other steps, in the format of model/.
        self.best_models = self.checkpoints / "best"  # While it trains: the best so far, and as of each checkpoint.
        self.data = folder / "data"
        self.tokenizer = folder / "tokenizer"
        self.image_cache = folder / "image-cache"  # A frozen tower's outputs, until the run is finished.

    def __fspath__(self) -> str:
        return str(self.folder)

    __str__ = __fspath__

    def __repr__(self) -> str:
        try:
            record, verdict = self.record(), self.verdict
            about = f": {record['stage']}, {record['method']}, {record['status']}, verdict {verdict or 'none'}"
        except (UserError, KeyError):
            about = ""
        return f"<Run {self.folder}{about}>"

    @property
    def status(self) -> str:
        return self.record()["status"]

    @property
    def verdict(self) -> str | None:
        """better, worse or inconclusive. None until the model has been evaluated."""
        self.record()
        try:
            return json.loads(self.eval_file.read_bytes()).get("verdict") if self.eval_file.is_file() else None
        except (ValueError, AttributeError):
            raise UserError(f"{self.eval_file} is damaged. Remove it; `alignment eval` writes it again.") from None

    @property
    def validation(self) -> dict[str, Any] | None:
        """What validation has found: the figures of the start, the best step and more. None in a run without it."""
        return self.record().get("validation")

    def kept_models(self) -> dict[int, Path]:
        """The folders in models/, by step."""
        return folders_by_step(self.models)

    def best_model(self) -> Path | None:
        """With train.select=best, the best model so far of a run that is not finished."""
        return next(reversed(folders_by_step(self.best_models).values()), None)

    def done_file(self, node: int) -> Path:
        """How a node's ranks tell its front end that they finished or stopped. `stop_file` is only the request."""
        return self.folder / f".done-{node}"

    def failure(self) -> dict[str, Any] | None:
        """The `kind`, `message` and `time` of the failure that was announced, if one was."""
        try:
            return json.loads(self.failure_file.read_text())
        except (OSError, ValueError):
            return None

    def announce_failure(self, kind: str, message: str) -> None:
        """Ends the run on every node."""
        write_json(self.failure_file, {"kind": kind, "message": message, "time": time.time()})

    def record_failure(self, message: str) -> None:
        """For a process other than node 0's front end, which may be killed before it learns of the failure."""
        with suppress(OSError, UserError):
            if self.record().get("status") == "running" and not self.model.is_dir():
                self.update(status="failed", error=message)

    def exists(self) -> bool:
        return self.record_file.is_file()

    def record(self) -> dict[str, Any]:
        if not self.exists():
            raise UserError(f"'{self.folder}' is not a run: it has no run.json. Give a run's output_dir.")
        try:
            record = {**json.loads(self.record_file.read_text())}
        except (ValueError, TypeError):
            raise UserError(f"{self.record_file} is damaged. Restore it, or choose another output_dir.") from None
        if record.get("format", 0) > FORMAT:
            raise UserError(f"'{self.folder}' was written by a later release. Upgrade alignment-recipes to open it.")
        return record

    def update(self, **values: Any) -> None:
        record = self.record() if self.exists() else {"format": FORMAT}
        write_json(self.record_file, record | values)

    def recipe(self) -> Recipe:
        self.record()
        try:
            return from_yaml(self.recipe_file.read_text(encoding="utf-8"))
        except (OSError, ValueError, AttributeError, yaml.YAMLError):
            raise UserError(f"{self.recipe_file} is missing or damaged. Restore it.") from None

    def origin(self) -> Origin:
        """The starting model as it was recorded. What loads it takes `checked_origin`."""
        return Origin(**{"predates_experts": True} | self.record()["origin"])

    def checked_origin(self) -> Origin:
        """The starting model, unchanged, where it now lies."""
        origin = self.origin()
        if found := origin.found(self.record()["weights"], near=self.folder):
            return found
        for source in filter(None, (origin.base, origin.adapter)):
            if Path(source).is_absolute() and not Path(source).is_dir():
                raise UserError(f"The starting model '{source}' of the run in '{self.folder}' is gone. Put it back.")
        raise UserError(
            f"The starting model has changed since the run in '{self.folder}' began. Restore "
            f"'{origin.base}'{f' and {origin.adapter!r}' if origin.adapter else ''}, or start another run."
        )

    def metrics(self) -> list[dict[str, Any]]:
        """Without a last line that a kill cut short, or what a power cut left as NUL bytes."""
        content = self.metrics_file.read_bytes() if self.metrics_file.is_file() else b""
        lines = []
        for number, line in enumerate(content.split(b"\n")[:-1], 1):
            try:
                values = json.loads(line.rpartition(b"\0")[2])
                lines.append({"step": values["step"], **values})
            except (ValueError, TypeError, KeyError):
                if line.strip() and b"\0" not in line:
                    raise UserError(f"Line {number} of {self.metrics_file} is damaged. Remove that line.") from None
        return lines

    def has_progress(self) -> bool:
        """Whether starting again would lose anything."""
        saved = self.model.is_dir() or any(self.checkpoints.glob("step-*")) or any(self.models.glob("step-*"))
        return self.exists() and (saved or bool(self.metrics()))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system drops the lock when its process dies, so none is ever stale."""
        if self.folder.is_dir() and not (self.exists() or (self.folder / ".lock").exists()):
            others = [
                path.name for path in self.folder.iterdir() if not path.name.startswith((".", "slurm", "launcher-"))
            ]
            if others:
                raise UserError(f"'{self.folder}' holds '{others[0]}' and is not a run. Choose an empty output_dir.")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = (self.folder / ".lock").open("w")
        except OSError as error:
            raise UserError(f"Cannot write to '{self.folder}': {error.strerror}. Choose another output_dir.") from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(
                    f"Another process is using '{self.folder}'. Wait for it, or choose another output_dir."
                ) from None
            except OSError:
                print(f"The file system of '{self.folder}' has no locks. Do not start this run twice.")
            yield

    def clear_leftovers(self) -> None:
        """What a killed process left half written. Call with the lock held."""
        folders = self.folder, self.checkpoints, self.best_models, self.models
        for path in [path for folder in folders for path in folder.glob(".*.partial")]:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        self.stop_file.unlink(missing_ok=True)
        self.failure_file.unlink(missing_ok=True)


def folders_by_step(parent: Path) -> dict[int, Path]:
    """Those named as step-000120 is, earliest first."""
    numbers = {folder: folder.name.removeprefix("step-") for folder in parent.glob("step-*")}
    return dict(sorted((int(number), folder) for folder, number in numbers.items() if number.isdigit()))


def write_json(file: Path, values: dict[str, Any]) -> None:
    write_atomically(file, json.dumps(values, indent=2) + "\n")

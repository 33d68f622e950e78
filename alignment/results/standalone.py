"""A model folder that belongs to no run, such as an export. A stand-in answers what its run would be asked."""

import dataclasses
import functools
import json
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from alignment.errors import UserError
from alignment.judging.specs import is_reward_model
from alignment.planning import hardware, settings
from alignment.planning.plan import Plan
from alignment.recipe import overrides
from alignment.recipe.compose import Request
from alignment.recipe.identity import flatten
from alignment.recipe.origin import CHAIN_FILE, Origin, resolve_origin
from alignment.recipe.published import shown
from alignment.recipe.schema import Recipe
from alignment.recipe.trained_images import trained_images
from alignment.recipe.weights_identity import digest
from alignment.runs import Run
from alignment.specs import STAGES, Rows

if TYPE_CHECKING:
    from alignment.data.tokenizer import Chat

# The keys that decide how rows are read and scored. An export keeps its run's values.
_OF_THE_ROWS = r"loss\.\w+|train\.(max_length|max_prompt_length|assistant_only)"
_SETTINGS = rf"stage|hw(\.\w+)?|model\.trust_remote_code|images\.(max_side|max_pixels|processor(\.\w+)*)|{_OF_THE_ROWS}"
_MOST_REDEFINED = 0.05  # Of a tokenizer's words, in one that is related to it.


def usage(run: Run) -> dict[str, Any]:
    """For an export's chain.json: what `eval` and `chat` would ask of its run. It may be published, so no folder."""
    if isinstance(run, StandIn):
        return run.usage
    recipe, start = run.recipe(), run.origin()
    values = flatten(dataclasses.asdict(recipe))
    keys = [f"{key}={shown(value)}" for key, value in values.items() if re.fullmatch(_OF_THE_ROWS, key)]
    source, commit = (start.adapter, start.adapter_revision) if start.adapter else (start.base, start.revision)
    return {
        "settings": keys,
        "system": recipe.data.system,
        "start": None if Path(source).is_absolute() else {"path": source, "revision": commit},
    }


class StandIn(Run):
    """It has no files of its own. `folder` is where results go, since the model's folder may be published."""

    def __init__(self, model: Path, typed: Sequence[str] = (), start: str | os.PathLike[str] | None = None) -> None:
        if not model.exists():
            raise UserError(f"There is no folder '{model}'. Give a run's output_dir, one of its steps, or an export.")
        if not any((model / name).is_file() for name in ("config.json", "adapter_config.json")):
            raise UserError(
                f"'{model}' is not a run or a model: it has no run.json and no config.json. Give a run's output_dir, "
                "one of its steps, or an export."
            )
        self.own = resolve_origin(str(model))
        self.usage, self.start = _read_usage(model), None if start is None else os.fspath(start)
        self.composed = self._compose(model, typed)
        super().__init__(Path("runs", f"eval-{model.name}-{digest([str(model), self.start])[:8]}"))
        self.model, self.tokenizer = model, Path(self.own.tokenizer_source()[0])

    def _compose(self, model: Path, typed: Sequence[str]) -> Recipe:
        values = overrides.parse(list(typed))
        if stray := next((key for key in flatten(values) if not re.fullmatch(_SETTINGS, key)), None):
            raise UserError(
                f"'{stray}' belongs to training. A model folder takes stage, hw, loss.*, train.max_length, "
                "images.max_side, images.processor and model.trust_remote_code."
            )
        stage, kept = values.get("stage") or self._trained_by(), list[str]()
        if stage == self._trained_by():
            # Anyone may have written the folder, so it gets no say in other keys, and no ${...} is resolved for it.
            kept = [each for each in self.usage["settings"] if re.fullmatch(rf"({_OF_THE_ROWS})=[\w.,+\[\]-]+", each)]
        if (images := trained_images(self.own)) and images.max_side:
            kept.append(f"images.max_side={images.max_side}")
        recipe = Request(str(stage), [*kept, *typed, f"model.path={model}", "method=lora"]).unchecked()
        if recipe.stage_spec.is_scorer != is_reward_model(self.own):
            what = "scores replies" if is_reward_model(self.own) else "writes text"
            raise UserError(f"'{model}' {what}, so stage={stage} cannot evaluate it. Leave stage out.")
        recipe.data.system = self.usage["system"]
        return recipe

    def _trained_by(self) -> str:
        """Of another tool's model, the first stage that could have."""
        if self.own.chain:
            return self.own.chain[-1]["stage"]
        scores = is_reward_model(self.own)
        return next(
            name for name, each in STAGES.items() if (each.is_scorer if scores else each.rows == Rows.CONVERSATIONS)
        )

    def recipe(self) -> Recipe:
        return dataclasses.replace(self.composed, eval=dataclasses.replace(self.composed.eval))

    def plan(self) -> Plan:
        from alignment.judging.placement import inference_plan

        hardware.require_present(self.composed.hw)
        machine = hardware.resolve(self.composed.hw)
        plan = inference_plan(machine.device, settings.precision(self.composed, machine), machine.devices)
        return dataclasses.replace(plan, method=self.composed.method)

    def record(self) -> dict[str, Any]:
        start = vars(self).get("_checked_start")
        return {"chain": self.own.chain} | ({"weights": start.identity()} if start else {})

    @functools.cached_property
    def chat(self) -> "Chat":
        from alignment.data.tokenizer import load_chat, stop_as_declared

        chat = load_chat(self.composed, *self.own.tokenizer_source(), self.own)
        stop_as_declared(chat, self.own)
        return chat

    def origin(self) -> Origin:
        return self.checked_origin()

    def checked_origin(self) -> Origin:
        return self._checked_start

    @functools.cached_property
    def _checked_start(self) -> Origin:
        """Both models are asked with this one's tokenizer and template, as those of a run are."""
        start = self._find_start()
        from alignment.data.tokenizer import load_chat

        theirs = load_chat(self.composed, *start.tokenizer_source())
        ours, known = self.chat.tokenizer.get_vocab(), theirs.tokenizer.get_vocab()
        if sum(ours.get(token) != index for token, index in known.items()) > _MOST_REDEFINED * len(known):
            raise UserError(
                f"'{start.adapter or start.base}' has another tokenizer than '{self.model}', so it cannot be the model "
                "that this one started from. Correct --start."
            )
        unknown = {index for token, index in ours.items() if token not in known}
        self.chat.new_ids = sorted({*self.chat.new_ids, *theirs.new_ids, *unknown})
        return start

    def _find_start(self) -> Origin:
        if self.start is not None:
            from alignment.inputs import resolved

            try:
                return resolved(os.path.expanduser(self.start))  # noqa: PTH111
            except UserError as error:
                raise UserError(str(error).replace("model.path", "--start")) from None
        if recorded := self.usage["start"]:
            start = resolve_origin(recorded["path"], recorded["revision"])
        elif self.own.adapter and len(self.own.chain) < 2:
            start = dataclasses.replace(self.own, adapter=None, chain=[])
        else:
            raise UserError(
                f"'{self.model}' has no run, so the model that it started from is not known. Name that model with "
                "--start MODEL; `eval` also takes rows to score, as data.path=FILE. Or give the run that it was "
                "exported from, which knows both."
            )
        print(f"note: Comparing with {start.adapter or start.base}. --start names another model.", file=sys.stderr)
        return start


def _read_usage(model: Path) -> dict[str, Any]:
    """`resolve_origin` has found the file to be an object, if there is one."""
    file = model / CHAIN_FILE
    stored = json.loads(file.read_bytes()).get("usage") if file.is_file() else None
    try:
        found: dict[str, Any] = {"settings": [], "system": None, "start": None, **(stored or {})}
        start = found["start"] or {"path": "", "revision": None}
        texts = [*found["settings"], found["system"] or "", start["path"], start["revision"] or ""]
        if all(isinstance(each, str) for each in texts):
            return found
    except (TypeError, KeyError):
        pass
    raise UserError(f"The entry `usage` in {file} is damaged. Remove that entry, or export the run again.")

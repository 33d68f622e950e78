"""The model that `eval`, `chat` and `export` are given, with the run that says how to read it."""

import dataclasses
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from alignment.errors import UserError
from alignment.planning.evaluation import SCORED_TOKENS
from alignment.planning.plan import Plan
from alignment.recipe import overrides
from alignment.recipe.address import Address, locate, step_at
from alignment.recipe.origin import Origin, resolve_origin
from alignment.results.standalone import StandIn
from alignment.runs import Run

if TYPE_CHECKING:
    from alignment.judging.prompts import Pictures
    from alignment.results.policy import Policy

Where = str | os.PathLike[str]


@dataclass(frozen=True)
class Subject:
    run: Run  # A `StandIn`, for a model folder that belongs to no run.
    address: Address

    @property
    def step(self) -> int | None:
        return self.address.step

    @property
    def has_run(self) -> bool:
        return not isinstance(self.run, StandIn)

    def model(self) -> Path:
        """A checkpoint is written as a model now, so call this after whatever may refuse the command."""
        from alignment.inputs import written

        return written(self.address)

    def origin(self) -> Origin:
        return resolve_origin(str(self.model()))

    def plan(self) -> Plan:
        from alignment.judging.placement import on_this_machine

        return self.run.plan() if isinstance(self.run, StandIn) else on_this_machine(Plan.of(self.run))

    def policy(self, origin: Origin, pictures: "Pictures | None" = None) -> "Policy":
        """To chat with."""
        from alignment.inputs import stored_chat
        from alignment.results.policy import Policy

        recipe = self.run.recipe()
        # Room is left on the GPU for one conversation, and not for the longest rows that training allowed.
        recipe.train = dataclasses.replace(recipe.train, max_length=min(recipe.train.max_length, SCORED_TOKENS))
        return Policy(recipe, self.plan(), origin, stored_chat(self.run), pictures)

    def eval_file(self, data_digest: str | None = None) -> Path:
        """Only the run's own model on the run's own rows has eval.json, which holds the run's verdict."""
        parts = ["eval", None if self.step is None else self.address.model.name, data_digest and data_digest[:12]]
        return self.run.folder / f"{'-'.join(filter(None, parts))}.json"

    def described(self) -> Run:
        """For a model card: the run as if this were its model."""
        return self.run if self.step is None else _AtStep(self.run, self.step, self.eval_file())


class _AtStep(Run):
    def __init__(self, run: Run, step: int, eval_file: Path) -> None:
        super().__init__(run)
        self.step, self.eval_file = step, eval_file

    def record(self) -> dict[str, Any]:
        record = super().record()
        *earlier, own = record["chain"]
        return record | {"chain": [*earlier, own | {"step": self.step}]}


def subject_at(path: Where, settings: Sequence[str] = (), start: Where | None = None) -> Subject:
    """`settings` and `start` say of a model folder what its run would have said. A run takes neither."""
    address = locate(path)
    if address.run is None:
        return Subject(StandIn(address.model, settings, start), address)
    (run := Run(address.run)).record()
    if settings:
        key = next(iter(overrides.parse(list(settings))), settings[0])
        raise UserError(
            f"'{key}' belongs to training. Of a run, only `alignment eval` takes keys: under eval and data."
        )
    if start is not None:
        raise UserError("--start is for an exported folder. A run knows the model that it started from, so remove it.")
    if address.step is not None and not step_at(path):
        which = "best" if run.best_model() else "last saved"
        print(f"note: The run has not finished. This is its {which} step, {address.step:,}.", file=sys.stderr)
    return Subject(run, address)

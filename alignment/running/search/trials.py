"""One trial: a run in a process of its own, whose validation curve is watched from here."""

import contextlib
import threading
from dataclasses import dataclass

from alignment.errors import UserError
from alignment.files import remove_folder
from alignment.recipe.compose import Request
from alignment.recipe.validation import LOSS
from alignment.results.display import is_number
from alignment.running import sweeps
from alignment.running.jobs import STOPPED, decide
from alignment.running.search.ledger import Folder, Ledger, Trial
from alignment.running.search.study import Study
from alignment.runs import Run

_POLL_SECONDS = 0.5


@dataclass
class Watched:
    run: Run
    study: Study
    figure: str

    def scores(self, key: str) -> dict[int, float]:
        """By step."""
        return {line["step"]: line[key] for line in self.run.metrics() if is_number(line.get(key))}

    def curve(self) -> list[list[float]]:
        """By tenths of the run, so that trials with other numbers of steps meet. The first score in each counts."""
        steps, curve = self.run.record().get("steps"), dict[int, float]()
        for step, score in self.scores(self.figure).items():
            curve.setdefault(round(10 * step / (steps or step)), score)
        return [[tenth, score] for tenth, score in curve.items()]

    def stop_if_hopeless(self, ended: threading.Event) -> None:
        while not ended.wait(_POLL_SECONDS):
            with contextlib.suppress(UserError, OSError):  # The run has yet to write its files.
                if self.study.hopeless_after(self.curve()) is not None:
                    self.run.stop_file.touch()


def carry_out(request: Request, folder: Folder, ledger: Ledger, number: int, study: Study) -> int:
    """Ends the trial, unless it is stopped or fails for an outside cause. Then the exit status is not 0."""
    trial, run = ledger.trials[number - 1], folder.run(number)
    watched, ended, heard = Watched(run, study, ledger.figure), threading.Event(), list[int]()
    watcher = threading.Thread(target=watched.stop_if_hopeless, args=[ended], daemon=True)
    watcher.start()
    request = request.adding(f"output_dir={run.folder}")
    try:
        with folder.log(number).open("a", encoding="utf-8") as log:
            status = sweeps.run_apart(request, heard, log)
    finally:
        ended.set()
        watcher.join()
    if run.exists():
        trial.curve = watched.curve()
    # From the curve alone, and not from how soon the run was stopped, so that a search can be repeated.
    hopeless = study.hopeless_after(trial.curve)
    if heard or (status not in (0, 1, 2) and hopeless is None):
        return STOPPED
    if status and hopeless is None and not (fault := _fault_of_values(request, run, status)):
        return status  # A full disk or a lost file says nothing about them, so the same command tries it again.
    if hopeless is not None:
        trial.curve = [point for point in trial.curve if point[0] <= hopeless]
        trial.state, trial.score, trial.note = "pruned", trial.curve[-1][1], f"stopped at {10 * hopeless}%"
    elif status:
        trial.state, trial.note = "failed", fault
    else:
        _complete(trial, watched)
    folder.write(ledger)
    remove_folder(run.image_cache)
    if trial.state == "pruned":
        remove_folder(run.checkpoints)
    return 0


def _fault_of_values(request: Request, run: Run, status: int) -> str:
    """Why a trial failed, unless that may be cured without changing it."""
    if status == 1:
        error = str(run.exists() and run.record().get("error") or "")
        return "" if "same command" in error else error
    try:
        decide(request)
    except UserError as refusal:
        return str(refusal)
    return ""


def _complete(trial: Trial, watched: Watched) -> None:
    step, scores = watched.run.record()["validation"]["selected_step"], watched.scores(watched.figure)
    if step in scores:
        trial.state, trial.score, trial.loss = "complete", scores[step], watched.scores(LOSS).get(step)
    else:
        trial.state, trial.note = "failed", "Its validation score is not finite."

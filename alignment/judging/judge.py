"""Any judge, as something that ranks the replies to one prompt."""

import itertools
from collections.abc import Collection
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from alignment.errors import UserError
from alignment.judging.functions import FunctionScorer
from alignment.judging.prompts import Prompt
from alignment.judging.replies import Completion
from alignment.judging.rubric import read_rubric
from alignment.judging.specs import Commits, check_scorer
from alignment.recipe.eval_schema import Eval, is_endpoint
from alignment.recipe.weights_identity import digest


def check_judge(settings: Eval, key: str = "eval.judge", commits: Commits = None) -> None:
    """Refuses a wrong name before any work is done, and enters a Hub model's commit in `commits` if it is not there.

    An endpoint may not be up yet, so it is not asked.
    """
    if is_endpoint(settings.judge):
        read_rubric(settings.judge_rubric)
    elif settings.judge:
        if settings.judge_rubric is not None:
            raise UserError(f"Only an endpoint reads a rubric, and {key} is none. Add eval.judge_rubric=null.")
        check_scorer(settings.judge, settings.judge_label, key, commits)


class Judge:
    def __init__(
        self,
        settings: Eval,
        device: str,
        precision: str,
        key: str = "eval.judge",
        commits: Commits = None,
        images: bool = False,
    ) -> None:
        """`images`: some of its prompts will have them."""
        from alignment.judging.endpoint import Endpoint

        spec = str(settings.judge)
        self.endpoint = Endpoint(settings) if is_endpoint(spec) else None
        if self.endpoint:
            # With another rubric it is another judge, whose win rates are not comparable.
            rubric = f" with rubric {digest(self.endpoint.rubric)[:6]}" if self.endpoint.rubric else ""
            self.name = f"{settings.judge_model}{rubric} at {urlsplit(spec).hostname}"
        else:
            from alignment.judging.scorers import load_scorer

            self.name = Path(spec).name if Path(spec).is_absolute() else spec
            self.scorer = load_scorer(spec, settings.judge_label, device, precision, key, commits, images)

    @property
    def blindness(self) -> str | None:
        """Once it has judged prompts with images: why it has not seen them, in words that follow "The judge"."""
        return None if self.endpoint else getattr(self.scorer, "blindness", None)

    def tell(self, state: Any, columns: Collection[str]) -> None:
        """For a function: the trainer's state, and the columns that any row of the data has."""
        if not self.endpoint and isinstance(self.scorer, FunctionScorer):
            self.scorer.state, self.scorer.known_columns = state, columns

    def rank(self, prompts: list[Prompt], groups: list[list[str]]) -> list[list[float]]:
        """A score for each reply. It is NaN if not judged. An endpoint's mean something only within their group."""
        if self.endpoint:
            return self.endpoint.rank(prompts, groups)
        return score_groups(self.scorer, prompts, groups)

    def notes(self) -> list[str]:
        """What went wrong so far, if it did not end the judging."""
        return self.endpoint.asker.notes() if self.endpoint else []


def score_groups(scorer: Any, prompts: list[Prompt], groups: list[list[str]]) -> list[list[float]]:
    """Equal replies to a prompt are scored once, so that rounding cannot rank them."""
    keys = [[(row, str(each), Completion.of(each).stopped) for each in group] for row, group in enumerate(groups)]
    distinct = dict(zip(itertools.chain(*keys), itertools.chain(*groups), strict=True))
    scores = scorer.score([prompts[row] for row, *_ in distinct], list(distinct.values()))
    known = dict(zip(distinct, scores, strict=True))
    return [[known[key] for key in group] for group in keys]

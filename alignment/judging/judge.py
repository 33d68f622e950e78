"""Any judge, as something that ranks the replies to one prompt."""

from pathlib import Path
from urllib.parse import urlsplit

from alignment.judging.prompts import Prompt
from alignment.judging.specs import check_scorer
from alignment.recipe.eval_schema import Eval, is_endpoint


def check_judge(settings: Eval, key: str = "eval.judge") -> None:
    """Refuses a wrong name before any work is done. An endpoint may not be up yet, so it is not asked."""
    if settings.judge and not is_endpoint(settings.judge):
        check_scorer(settings.judge, settings.judge_label, key)


class Judge:
    def __init__(self, settings: Eval, device: str, precision: str, key: str = "eval.judge") -> None:
        from alignment.judging.endpoint import Endpoint
        from alignment.judging.scorers import load_scorer

        spec = str(settings.judge)
        self.endpoint = Endpoint(settings) if is_endpoint(spec) else None
        if self.endpoint:
            self.name = f"{settings.judge_model} at {urlsplit(spec).hostname}"
        else:
            self.name = Path(spec).name if Path(spec).is_absolute() else spec
            self.scorer = load_scorer(spec, settings.judge_label, device, precision, key)

    def rank(self, prompts: list[Prompt], groups: list[list[str]]) -> list[list[float]]:
        """A score for each reply. An endpoint's mean something only within their group."""
        if self.endpoint:
            return self.endpoint.rank(prompts, groups)
        # Equal replies are scored once, so that rounding cannot rank them.
        distinct = [(row, reply) for row, group in enumerate(groups) for reply in dict.fromkeys(group)]
        scores = self.scorer.score([prompts[row] for row, _ in distinct], [reply for _, reply in distinct])
        known = dict(zip(distinct, scores, strict=True))
        return [[known[row, reply] for reply in group] for row, group in enumerate(groups)]

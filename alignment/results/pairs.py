"""`alignment pairs`: on-policy preference data. A model answers each prompt several times, and a judge ranks them."""

import dataclasses
import json
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from tqdm import tqdm

from alignment.data import gold
from alignment.errors import UserError
from alignment.files import write_atomically
from alignment.inputs import Inputs, gather_inputs
from alignment.judging.judge import Judge, check_judge
from alignment.judging.placement import as_trained, inference_plan
from alignment.judging.prompts import Prompt
from alignment.judging.replies import ReplyReader
from alignment.judging.rubric import read_rubric
from alignment.models.fingerprint import digest, fingerprint
from alignment.planning import hardware, settings
from alignment.recipe.commits import commit_key
from alignment.recipe.eval_schema import Eval
from alignment.recipe.schema import Recipe
from alignment.results.policy import Policy
from alignment.results.sampling import Reply
from alignment.specs import AUTO

CHUNK_PROMPTS = 32  # Sampled, judged and written together.
_CURES = {
    "unfinished": "Raise --max-new-tokens, or add --keep-unfinished.",
    "tied": "Raise --samples or --temperature, or choose another judge.",
    "empty": "Check that the model has been trained in its template.",
    "not judged": "The judge refused them, did not apply to them, or gave answers that could not be read.",
}


@dataclass(frozen=True)
class Sampling:
    samples: int = 4
    max_new_tokens: int = 256
    temperature: float = 1.0
    keep_unfinished: bool = False


def make_pairs(recipe: Recipe, sampling: Sampling, judging: Eval, file: Path) -> dict[str, Any]:
    """Writes the best and the worst sample of each prompt. The same call goes on where a killed one stopped."""
    if file.suffix.lower() != ".jsonl":
        raise UserError(f"Pairs are written as JSON Lines. Name the file {file.stem or 'pairs'}.jsonl.")
    if file.exists():
        raise UserError(f"'{file}' already exists. Give a new name.")
    commits = dict(recipe.commits)
    check_judge(judging, "--judge", commits)
    hardware.require_present(recipe.hw)
    try:
        inputs = gather_inputs(recipe)
    except UserError as error:  # Its prompts are read as an online stage's are, which the user has not named.
        raise UserError(str(error).replace(f"{recipe.stage} takes text", "`alignment pairs` takes text")) from None
    asked = [dataclasses.asdict(sampling), judging.judge, judging.judge_label, judging.judge_model, recipe.train.seed]
    asked += [rubric] if (rubric := read_rubric(judging.judge_rubric)) else []
    pinned = {key: commit for key, commit in commits.items() if key.startswith(commit_key(str(judging.judge), None))}
    asked += [pinned] if pinned else []  # Pairs that two commits of a judge have labelled are never mixed.
    draft = file.with_name(
        f".{file.name}.{digest([fingerprint(inputs.origin), inputs.data.digest, asked])[:12]}.partial"
    )
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{draft}.lock", timeout=0):
            outcomes = _continue(draft, _Maker(dataclasses.replace(recipe, commits=commits), inputs, sampling, judging))
            pairs = [outcome for outcome in outcomes if "skipped" not in outcome]
            skipped = Counter(outcome["skipped"] for outcome in outcomes if "skipped" in outcome)
            if pairs:
                write_atomically(file, "".join(json.dumps(pair, ensure_ascii=False) + "\n" for pair in pairs))
            draft.unlink()
        Path(f"{draft}.lock").unlink(missing_ok=True)
    except Timeout:
        raise UserError(f"Another process is writing '{file}'. Wait for it, or give another name.") from None
    except OSError as error:
        raise UserError(f"Cannot write '{file}': {error.strerror}. Mend that, and run this again to go on.") from None
    if not pairs:
        worst = skipped.most_common(1)[0][0]
        raise UserError(
            f"No prompt gave a pair: for {skipped[worst]} of them the samples were {worst}. {_CURES[worst]}"
        )
    return {"file": str(file), "prompts": len(outcomes), "pairs": len(pairs), "skipped": dict(skipped.most_common())}


def pairs_text(summary: dict[str, Any]) -> str:
    lines = [
        f"{summary['pairs']:,} pairs from {summary['prompts']:,} prompts, labelled by the judge: {summary['file']}"
    ]
    lines += [
        f"  {count:,} gave none, as their samples were {why}. {_CURES[why]}"
        for why, count in summary["skipped"].items()
    ]
    return "\n".join(lines)


def _continue(draft: Path, maker: "_Maker") -> list[dict[str, Any]]:
    """The draft has a line for each chunk. One that a kill cut short is done again."""
    whole = draft.read_bytes().rpartition(b"\n")[0] if draft.is_file() else b""
    outcomes = [outcome for line in whole.splitlines() for outcome in json.loads(line)]
    with draft.open("a") as stream:
        stream.truncate(len(whole) + bool(whole))
        for chunk in maker.chunks(len(outcomes)):
            stream.write(json.dumps(chunk) + "\n")
            stream.flush()
            outcomes += chunk
    return outcomes


class _Maker:
    def __init__(self, recipe: Recipe, inputs: Inputs, sampling: Sampling, judging: Eval) -> None:
        machine = hardware.resolve(recipe.hw)
        plan = inference_plan(machine.device, settings.precision(recipe, machine), machine.devices)
        if recipe.method == AUTO:
            recipe = as_trained(recipe, inputs.origin)
        self.sampling, self.inputs, self.seed = sampling, inputs, recipe.train.seed
        self.judge = Judge(judging, plan.device, plan.precision, "--judge", recipe.commits)
        self.judge.tell(None, gold.column_names(inputs.data.train["columns"]))
        self.reader = ReplyReader(inputs.chat)
        self.policy = Policy(recipe, plan, inputs.origin, inputs.chat)

    def chunks(self, first: int) -> Iterator[list[dict[str, Any]]]:
        rows, sampling = self.inputs.data.train, self.sampling
        each = sampling.samples
        if self.judge.endpoint:  # Or else one refused prompt could be most of what is left, and end every try.
            self.judge.endpoint.asker.earlier = first * each * (each - 1)
        with tqdm(desc="Prompts", total=len(rows), initial=first, leave=False) as bar:
            for start in range(first, len(rows), CHUNK_PROMPTS):
                numbers = range(start, min(start + CHUNK_PROMPTS, len(rows)))
                prompts = [Prompt.of(rows[number], self.inputs.chat.raw) for number in numbers]
                replies = self.policy.sample(
                    [prompt.ids for prompt in prompts for _ in range(each)],
                    [(self.seed, number, sample) for number in numbers for sample in range(each)],
                    sampling.max_new_tokens,
                    sampling.temperature,
                )
                yield self._outcomes(prompts, [replies[at : at + each] for at in range(0, len(replies), each)])
                bar.update(len(prompts))
        for note in self.judge.notes():
            print(f"Note: {note}")

    def _outcomes(self, prompts: list[Prompt], samples: list[list[Reply]]) -> list[dict[str, Any]]:
        # Training ends every answer with the terminator, so a cut answer would teach stopping in mid-sentence.
        whole: list[list[str]] = [
            [self.reader.read(prompt, reply.ids) for reply in own if reply.stopped or self.sampling.keep_unfinished]
            for prompt, own in zip(prompts, samples, strict=True)
        ]
        written = [[text for text in own if text.strip()] for own in whole]
        groups = [list(dict.fromkeys(own)) for own in written]
        ranked = self.judge.rank(prompts, [group if len(group) > 1 else [] for group in groups])
        outcomes: list[dict[str, Any]] = []
        for index, (prompt, group, scores) in enumerate(zip(prompts, groups, ranked, strict=True)):
            judged = [score for score in scores if not math.isnan(score)]
            if len(set(judged)) < 2:
                why = "unfinished" if len(whole[index]) < 2 else "empty" if len(written[index]) < 2 else "tied"
                outcomes.append({"skipped": "not judged" if scores and not judged else why})
                continue
            best, worst = scores.index(max(judged)), scores.index(min(judged))
            pair = {"prompt": prompt.turns, "chosen": group[best], "rejected": group[worst]}
            pair |= {"tools": prompt.tools} if prompt.tools else {}
            if args := prompt.columns.get("chat_template_kwargs"):  # The pair is trained as it was sampled.
                pair["chat_template_kwargs"] = args
            outcomes.append(
                pair | {"score_chosen": scores[best], "score_rejected": scores[worst], "labelled_by": self.judge.name}
            )
        return outcomes

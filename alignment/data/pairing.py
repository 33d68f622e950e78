"""Records in the form that a stage trains on: pairs, single rated answers, demonstrations, or prompts."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from alignment.data.image_marks import marks_in
from alignment.data.records import Dropped, Ledger, Record, Turn, fingerprint
from alignment.recipe.data_schema import Data
from alignment.specs import STAGES, Rows, Stage


def for_stage(records: Iterable[Record], stage: str, data: Data, ledger: Ledger) -> Iterator[Record]:
    """Convert the records, and drop those that could teach nothing."""
    spec = STAGES[stage]
    unpaired: dict[bytes, list[Record]] = {}
    for record in records:
        if data.system is not None and record.prompt and record.prompt[0]["role"] != "system":
            record.prompt = [{"role": "system", "content": data.system}, *record.prompt]
        try:
            converted = _convert(record, spec, data.keep, ledger)
        except Dropped as reason:
            ledger.drop(record.rows, str(reason), record.where)
            continue
        for one in converted:
            if flaw := _flaw(one, data.keep):
                ledger.drop(one.rows, flaw, one.where)
            elif spec.rows == Rows.PAIRS and len(one.answers) == 1:
                unpaired.setdefault(fingerprint([one.prompt, one.tools, one.template_args, one.held]), []).append(one)
            else:
                yield one
    pairs = [pair for group in unpaired.values() for pair in _pair_up(group, data.keep, ledger)]
    yield from sorted(pairs, key=lambda pair: pair.rows)


def _convert(record: Record, stage: Stage, keep: list[str], ledger: Ledger) -> list[Record]:
    if len(record.answers) < 2:
        if stage.rows == Rows.CONVERSATIONS and record.label is False:
            raise Dropped("thumbs-down")
        return [_single(record, 0, record.label) if record.answers else record]
    if stage.rows == Rows.CONVERSATIONS:
        return [_single(record, 0, None)]
    if record.margin == 0 and "ties" not in keep:
        raise Dropped("tie")
    if record.margin is not None and record.margin < 0:
        ledger.note("The chosen answer has the lower score, and is still taken as chosen", 1)
    if record.answers[0] == record.answers[1] and "identical" not in keep and not _is_empty(record.answers[0][-1]):
        raise Dropped("identical answers")
    if stage.rows == Rows.LABELLED:
        return [_single(record, 0, True), _single(record, 1, False)]
    # An image in the turns where the sides differ would be one that truncation could cut.
    has_image = any(marks_in(turn["content"]) for answer in record.answers for turn in answer[:-1])
    if has_image or (stage.ranks_answers and any(len(answer) > 1 for answer in record.answers)):
        # Every token after the prompt is trained, and that would include the user's and the tools' turns.
        raise Dropped("the sides differ before the last answer")
    return [record]


def _single(record: Record, side: int, label: bool | None) -> Record:
    answer = record.answers[side]
    return replace(record, prompt=record.prompt + answer[:-1], answers=[answer[-1:]], label=label)


def _is_empty(turn: Turn) -> bool:
    return not turn["content"].strip() and "tool_calls" not in turn


def _flaw(record: Record, keep: list[str]) -> str | None:
    if record.text is not None:
        return None if record.text.strip() else "empty text"
    if any(answer[-1]["role"] != "assistant" for answer in record.answers):
        return "no answer"
    if "empty" not in keep and any(_is_empty(answer[-1]) for answer in record.answers):
        return "empty answer"
    if not any(turn["role"] != "assistant" and not _is_empty(turn) for turn in record.prompt):
        return "empty prompt"
    if "empty" not in keep and all(turn["role"] == "system" or _is_empty(turn) for turn in record.prompt):
        return "empty prompt"
    return None


def _pair_up(group: list[Record], keep: list[str], ledger: Ledger) -> Iterator[Record]:
    """One prompt's best answers against its worst. Each is used, and the scarcer kind is used again as needed."""
    distinct: dict[tuple[bytes, float], Record] = {}
    rated = []
    for record in group:
        merit = record.score if record.score is not None else float(bool(record.label))
        if distinct.setdefault((fingerprint(record.answers), merit), record) is record or "duplicates" in keep:
            rated.append((merit, record))
        else:
            ledger.drop(record.rows, "duplicate", record.where)
    if disputed := len(distinct) - len({answer for answer, _ in distinct}):
        ledger.note("The same answer to the same prompt is rated both ways", disputed)
    high, low = max(merit for merit, _ in rated), min(merit for merit, _ in rated)
    for merit, record in rated:
        if high == low:
            ledger.drop(record.rows, "no opposite answer to the same prompt", record.where)
        elif low < merit < high:
            ledger.drop(record.rows, "neither best nor worst", record.where)
    if high > low:
        best, worst = ([record for merit, record in rated if merit == end] for end in (high, low))
        for index in range(max(len(best), len(worst))):
            chosen, rejected = best[index % len(best)], worst[index % len(worst)]
            rows = chosen.rows + rejected.rows
            if chosen.answers == rejected.answers and "identical" not in keep:
                ledger.drop(rows, "identical answers", chosen.where)
            else:
                yield replace(chosen, answers=chosen.answers + rejected.answers, label=None, rows=rows)

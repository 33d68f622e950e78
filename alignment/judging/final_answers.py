"""The one final answer that a text commits to.

It is found without looking at the gold answer, so a reply gains nothing by listing numbers.
"""

import re
from fractions import Fraction
from typing import NamedTuple

Value = Fraction | str
_LONGEST = 120  # Characters of an answer. Anything longer is prose.
_SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}

_DECIMAL = r"(?:(?:\d{1,3}(?:,\d{3}){1,20}(?!\d)|\d{1,60})(?:\.\d{1,60})?|\.\d{1,60})(?:[eE][-+]?\d{1,3})?"
_NUMBER = re.compile(
    rf"(?<![\w.])(?P<sign>(?<![)\]%])[-+])?(?:(?P<whole>\d{{1,9}}) (?=\d+/\d))?(?P<top>{_DECIMAL})"
    rf"(?: ?/ ?(?P<bottom>{_DECIMAL}))?(?: (?P<scale>(?i:{'|'.join(_SCALES)}))\b)?(?!\d|[.,]\d)"
)
# One letter is a variable, unless it is a usual unit.
_UNIT = r"(?:[^\W\d_π]{2,}+|[gmshlLCFK]\b|a(?= )|[\u3400-\u9fff])"
_UNITS = re.compile(rf"[%°]?(?:[ /-]?{_UNIT}(?:[²³]|\^[23])?\.?){{0,5}}")
# What makes a number a part of an expression.
_TERM_BEFORE = re.compile(r"(?:[√/^{×+]|\\[a-z]+|\b[x-z] ?-) ?$")
_TERM_AFTER = re.compile(rf"[\^(²³]| ?[\\π√×+]| [x-z]\b|/(?!{_UNIT})|(?!{_UNIT})[a-z]\b")
_ARITHMETIC = re.compile(r"(?:[-\d .+*/×÷()^]|,\d{3}|\\(?:times|cdot|div))*+")
_TIDYING = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"[−–]", "-"),
        (r"(?<=\d)(?:\{,\}|,\\!|\\,|[\u00a0\u2009\u202f])(?=\d{3}(?!\d))", ","),
        (r"\\(?:text|textbf|mathrm|mathbf|mbox)\{([^{}]*)\}", r" \1"),
        (r"\\[dt]frac", r"\\frac"),
        (r"\\frac(\d)(\d)", r"\\frac{\1}{\2}"),
        (r"(?<=\d)(?=\\frac\{\d+\}\{\d+\})", " "),
        (r"\\frac\{(-?[\d.]+)\}\{([\d.]+)\}", r"\1/\2"),
        (r"\^\{?\\circ\}?", "°"),
        (r"\\%", "%"),
        (r"\\approx\b", "≈"),
        (r"\\?[$€£¥₹]|\*\*|`|\\[()\[\]!]|\\(?:left|right)\b", ""),
        (r"(?:\\[,; ]|[^\S\n])+", " "),
    )
]
_BOX = re.compile(r"\\(?:boxed|fbox) ?\{")
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL | re.IGNORECASE)
_HASHED = re.compile(r"(?<!#)####(?!#)([^\n#]*)")
_SENTENCE_END = re.compile(r"[.!?]\s+|\n")
_CONCLUDING = re.compile(r"(?i)(?:[=≈]|\b(?:is|are|equals|gives|leaves|comes to):?) ?(?=[-+]?\.?\d)")
_ANNOUNCING = re.compile(r"(?i)\b(?:the )?(?:final |correct )?answer(?: is\b:?| ?:)\s*(?:option )?")
_ALTERNATIVES = re.compile(r"\d,? or\b|\b[a-z]\w? ?= ?[-\d./]+ ?(?:[,;]|,? and) ?[a-z]\w? ?=")


class Mark(NamedTuple):
    value: Value
    end: int  # Where it ends in the text.
    closed: bool  # Whether its own syntax shows that it is whole.


def marks(text: str) -> list[Mark]:
    """The answers that stand in \\boxed{}, in <answer> tags or after ####, in the order in which they end."""
    found = _boxes(text)
    for tagged in _TAGGED.finditer(text):
        if not _BOX.search(tagged[1]):
            found.append(Mark(_stated(tagged[1]), tagged.end(), True))
    for hashed in _HASHED.finditer(text):
        # Markdown's headings open in the same way, and more text follows them.
        value = _value(hashed[1])
        is_heading = text[hashed.end() : hashed.end() + _LONGEST].strip() and not isinstance(value, Fraction)
        if not (is_heading or _BOX.search(hashed[1])):
            found.append(Mark(value, hashed.end(), hashed.end() < len(text)))
    return sorted((mark for mark in found if mark.value != ""), key=lambda mark: mark.end)


def _boxes(text: str) -> list[Mark]:
    found = []
    for opening in _BOX.finditer(text):
        depth, start = 1, opening.end()
        for brace in re.finditer(r"(?<!\\)[{}]", text[start : start + 2 * _LONGEST]):
            if not (depth := depth + (1 if brace[0] == "{" else -1)):
                found.append(Mark(_value(text[start : start + brace.start()]), start + brace.end(), True))
                break
    return found


def final_answer(text: str, question: str = "", finished: bool = True) -> Value | None:
    """None if there is none, or if there are several. A text that was cut off counts only with a closed mark."""
    if found := marks(text):
        agree = all(same(mark.value, found[0].value) for mark in found)
        return found[0].value if agree and (finished or found[-1].closed) else None
    value = _stated(text, question) if finished else ""
    return value if isinstance(value, Fraction) or 0 < len(value) <= _LONGEST else None


def same(one: Value, other: Value) -> bool:
    """Numbers that are not whole may differ by rounding in their sixth digit."""
    if isinstance(one, str) or isinstance(other, str) or one.denominator == other.denominator == 1:
        return one == other
    digits = 12 if 1 in (one.denominator, other.denominator) else 6
    return abs(one - other) * 10**digits <= 5 * max(abs(one), abs(other))


def _tidied(text: str) -> str:
    for pattern, replacement in _TIDYING:
        text = pattern.sub(replacement, text)
    return text.strip()


def _value(text: str) -> Value:
    """A number, with any unit or what it solves for. Anything else is text, without its case and spaces."""
    text = _tidied(text).rstrip(".! ").removeprefix(":").strip()
    if announced := _ANNOUNCING.match(text):
        text = text[announced.end() :]
    *steps, result = (part.strip() for part in text.split("="))
    is_result = all(map(_ARITHMETIC.fullmatch, steps[1:] if steps and re.fullmatch(r"[\w ]+", steps[0]) else steps))
    match = _NUMBER.match(result)
    if is_result and match and _UNITS.fullmatch(result[match.end() :]) and (number := _number(match)) is not None:
        return number
    return re.sub(r"^\(([a-z])\)$", r"\1", "".join(text.replace("π", r"\pi").split()).casefold())


def _stated(text: str, question: str = "") -> Value:
    """What follows the last "answer is", or else the number that the last sentence with one arrives at.

    If there is neither, the text as a value.
    """
    whole, text = _value(text), _tidied(text)
    if not re.search(r"(?<![\\\w])[^\W\d_]{2}|=|\n", text):
        return whole
    if len(parts := _ANNOUNCING.split(text)) > 1:
        said, *later = _SENTENCE_END.split(parts[-1])
        if (number := _arrived_at(said, question)) is not None:
            return number
        if not re.search(r"\d", "".join(later)):
            return _value(said)
    sentence = next((each for each in reversed(_SENTENCE_END.split(text)) if re.search(r"\d", each)), "")
    if (number := _arrived_at(sentence, question)) is not None:
        return number
    return whole if isinstance(whole, str) else ""


def _arrived_at(sentence: str, question: str) -> Fraction | None:
    clause = _CONCLUDING.split(sentence)[-1]
    found = [(_number(match), match) for match in _NUMBER.finditer(clause)]
    if len({number for number, _ in found}) > 1:  # "Adding 3 and 10, we get 13."
        given = set(map(_number, _NUMBER.finditer(_tidied(question))))
        found = [(number, match) for number, match in found if number not in given]
    if len({number for number, _ in found}) != 1 or _ALTERNATIVES.search(sentence):
        return None
    number, match = found[-1]
    before = clause[max(0, match.start() - 12) : match.start()]
    return None if _TERM_BEFORE.search(before) or _TERM_AFTER.match(clause, match.end()) else number


def _number(match: re.Match[str]) -> Fraction | None:
    top, bottom = (Fraction((match[name] or "1").replace(",", "")) for name in ("top", "bottom"))
    if not bottom:
        return None
    size = (int(match["whole"] or 0) + top / bottom) * _SCALES.get(str(match["scale"]).lower(), 1)
    return -size if match["sign"] == "-" else size

"""The geometry of the report's charts. Places are percentages, so that a plot stretches and its text does not."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from alignment.results.display import is_number
from alignment.results.findings import NO_EFFECT, Figure

MOST_POINTS = 160
Point = tuple[float, float]

# Each chart's title, and the names in metrics.jsonl that it draws, with their legends. A run gets those it logs.
CURVES: list[tuple[str, dict[str, str]]] = [
    ("Reward", {"reward": ""}),
    ("Loss", {"loss": ""}),
    ("Accuracy on training pairs", {"rewards/accuracies": "", "accuracy": ""}),
    ("Margin on training rows", {"rewards/margins": "", "margin": ""}),
    ("Implicit reward", {"rewards/chosen": "chosen", "rewards/rejected": "rejected"}),
    ("Log-probability", {"logps/chosen": "chosen", "logps/rejected": "rejected"}),
    ("SFT loss on the chosen answers", {"nll_loss": ""}),
    ("Log odds ratio", {"log_odds_chosen": ""}),
    ("Scores", {"mean_reward": "mean", "max_reward": "highest", "min_reward": "lowest"}),
    ("KL estimate", {"kl": ""}),
    ("KL of a reply", {"objective/kl": ""}),
    ("KL coefficient", {"objective/kl_coef": ""}),
    (
        "Share clipped",
        {"policy/clipfrac_avg": "policy", "val/clipfrac_avg": "value", "clip_ratio/region_mean": "tokens"},
    ),
    ("Value loss", {"loss/value_avg": ""}),
    ("Explained variance", {"val/explained_variance": ""}),
    ("Drift within a step", {"policy/approxkl_avg": ""}),
    ("Spread of the reward", {"reward_std": ""}),
    ("Tokens in a sample", {"completions/mean_length": ""}),
    ("Share of samples cut off", {"completions/clipped_ratio": ""}),
    ("Next-token accuracy", {"mean_token_accuracy": ""}),
    ("Entropy", {"entropy": ""}),
    ("Gradient norm", {"grad_norm": ""}),
    ("Learning rate", {"learning_rate": ""}),
]
# These are 0 throughout where a step makes one update, and then get no chart.
_OF_SEVERAL_UPDATES = ("Share clipped", "Drift within a step")


class Axis:
    """Spans the values, with round ticks."""

    def __init__(self, values: Sequence[float], whole: bool = False) -> None:
        low, high = min(values), max(values)
        size = max(abs(low), abs(high))
        if high - low <= max(size * 1e-5, 1e-30):
            pad = 1 if whole or size < 1e-30 else size / 10
            low, high = (low if low == 0 else low - pad), high + pad
        power = 10.0 ** math.floor(math.log10((high - low) / 5))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= (high - low) / 5)
        step = max(step, 1) if whole else step
        if not whole:
            low, high = math.floor(low / step + 1e-9) * step, math.ceil(high / step - 1e-9) * step
        self.low, self.high = low, high
        marks = [index * step for index in range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)]
        self.ticks = [(self.place(mark), _tick(mark)) for mark in marks]

    def place(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2) + 0.0


def _tick(value: float) -> str:
    if value and not 0.001 <= abs(value) < 1e6:
        digits, exponent = f"{value:.5e}".split("e")
        return f"{float(digits):g}e{int(exponent)}"
    return f"{value:,.7g}"


@dataclass
class Line:
    name: str
    path: str
    band: str = ""  # The lowest and highest values, where several steps share a point.
    dots: list[Point] = field(default_factory=list)


@dataclass
class Chart:
    title: str
    x: Axis
    y: Axis
    lines: list[Line]
    last: float | None = None
    faults: list[float] = field(default_factory=list)  # Places of steps whose value is not finite.
    note: str = ""
    marked: float | None = None  # The place of the best step.


def curves(metrics: list[dict[str, Any]]) -> list[Chart]:
    charts = []
    for title, names in _charted(metrics):
        if title in _OF_SEVERAL_UPDATES and not any(line.get(name) for line in metrics for name in names):
            continue
        if series := {legend: points for name, legend in names.items() if (points := _points(metrics, name))}:
            charts.append(_curve(title, series, Axis([line["step"] for line in metrics], whole=True)))
    return charts


def validation_curves(metrics: list[dict[str, Any]], validation: dict[str, Any]) -> list[Chart]:
    """From step 0, each beside its figure on the training rows. The one that picks the best step comes first."""
    lines = [{**(validation.get("start") or {}), "step": 0}, *metrics]
    x, titles = Axis([0, *(line["step"] for line in metrics)], whole=True), _titles(metrics)
    names = dict.fromkeys(name for line in metrics for name in line if name.startswith("eval_"))
    charts: dict[str, Chart] = {}
    for name in sorted(names, key=lambda name: (name != validation.get("figure"), name != validation.get("score"))):
        if (own := name.removeprefix("eval_")) in titles or name in (validation.get("figure"), validation.get("score")):
            twins = [other for other in titles if titles[other] == titles.get(own)]
            trained = next(filter(None, (_points(metrics, twin) for twin in twins)), [])
            series = {"held out": _points(lines, name), "training": trained}
            chart = _curve(titles.get(own, own), {legend: each for legend, each in series.items() if each}, x)
            if validation.get("best_step") is not None:
                chart.marked = x.place(validation["best_step"])
            charts.setdefault(chart.title, chart)  # TRL's accuracy and ours are one figure under two names.
    return list(charts.values())


def _charted(metrics: list[dict[str, Any]]) -> list[tuple[str, dict[str, str]]]:
    """With a chart for each of several rewards, since their scales differ, and for what their functions logged."""
    names = dict.fromkeys(name.removeprefix("eval_") for line in metrics for name in line)
    parts = [name for name in names if name.startswith("rewards/") and name.endswith("/mean")]
    if len(parts) == 1 and all(line.get(parts[0]) == line.get("reward") for line in metrics):
        parts = []
    own = [(f"Reward: {name.split('/')[1]}", {name: ""}) for name in parts]
    own += [(name.removeprefix("logged/"), {name: ""}) for name in names if name.startswith("logged/")]
    return [CURVES[0], *own, *CURVES[1:]]


def _titles(metrics: list[dict[str, Any]]) -> dict[str, str]:
    """Of the curves that have a chart to themselves."""
    charted = _charted(metrics)
    return {name: title.partition(" on training")[0] for title, names in charted for name in names if not names[name]}


def _points(lines: list[dict[str, Any]], name: str) -> list[tuple[int, float | None]]:
    return [(line["step"], _drawable(name, line[name])) for line in lines if name in line]


def steps_a_point(metrics: list[dict[str, Any]]) -> int:
    return math.ceil(len(metrics) / MOST_POINTS)


def _drawable(name: str, value: Any) -> float | None:
    # DeepSpeed reports a norm that is not finite as -1.
    return value if is_number(value) and abs(value) < 1e100 and not (name == "grad_norm" and value < 0) else None


def _curve(title: str, series: dict[str, list[tuple[int, float | None]]], x: Axis) -> Chart:
    y = Axis([value for points in series.values() for _, value in points if value is not None] or [0])
    chart = Chart(title, x, y, [_line(name, points, x, y) for name, points in series.items()])
    if len(series) == 1:
        chart.last = next(iter(series.values()))[-1][1]
    if faults := sorted({step for points in series.values() for step, value in points if value is None}):
        chart.faults = sorted({round(x.place(step)) for step in faults})
        others = f" and {len(faults) - 1:,} more" if len(faults) > 1 else ""
        chart.note = f"Not finite at step {faults[0]:,}{others}."
    return chart


def _line(name: str, points: list[tuple[int, float | None]], x: Axis, y: Axis) -> Line:
    line, count = Line(name, ""), min(len(points), MOST_POINTS)
    edges = [index * len(points) // count for index in range(count + 1)]
    groups = [
        [(step, value) for step, value in points[start:end] if value is not None]
        for start, end in itertools.pairwise(edges)
    ]
    for drawn, stretch in itertools.groupby(groups, key=bool):
        if not drawn:
            continue
        means, lows, highs = [], [], []
        for group in stretch:
            steps, values = zip(*group, strict=True)
            across = x.place(sum(steps) / len(steps))
            means.append((across, y.place(sum(values) / len(values))))
            lows.append((across, y.place(min(values))))
            highs.append((across, y.place(max(values))))
        line.path += _path(means)
        if lows != highs:
            line.band += _path(highs + lows[::-1]) + "Z"
        if len(means) == 1 or count <= 12:
            line.dots += means
    return line


def _path(points: Sequence[Point]) -> str:
    return "M" + "L".join(f"{across:g} {100 - up:.4g}" for across, up in points)


def calibration(bins: list[dict[str, Any]]) -> Chart | None:
    """How often the preferred answer was the right one, against how sure the model was."""
    pairs = [(each["confidence"], each["accuracy"]) for each in bins if each["rows"]]
    pairs = sorted(pair for pair in pairs if all(map(is_number, pair)))
    if not pairs:
        return None
    x, y = Axis([0.5, 1, pairs[0][0]]), Axis([0.5, 1, *(accuracy for _, accuracy in pairs)])
    dots = [(x.place(confidence), y.place(accuracy)) for confidence, accuracy in pairs]
    ideal = _path([(x.place(end), y.place(end)) for end in (max(x.low, y.low), 1)])
    return Chart("Accuracy by confidence", x, y, [Line("measured", _path(dots), dots=dots), Line("calibrated", ideal)])


def gauge(name: str, figure: Figure) -> dict[str, Any] | None:
    """Where a figure's interval lies against the value that would mean no effect."""
    if figure.change and figure.difference is not None:
        (low, high), value, neutral, word = figure.change, figure.difference, 0.0, "no change"
    elif figure.interval and figure.value is not None and name in NO_EFFECT:
        (low, high), value = figure.interval, figure.value
        neutral, word = NO_EFFECT[name], "chance" if NO_EFFECT[name] else "zero"
    else:
        return None
    reach = neutral or max(abs(low), abs(high), abs(value)) or 1
    low, value, high = (round(50 + 47 * (each - neutral) / reach, 1) for each in (low, value, high))
    return {"low": low, "value": value, "high": high, "neutral": word}

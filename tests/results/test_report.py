import math
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st

from alignment import cli
from alignment.recipe.schema import ONLINE_STAGES
from alignment.results import charts
from alignment.results.display import number
from alignment.results.findings import Figure
from alignment.results.report import write_report
from alignment.runs import Run, write_json
from tests.results.written_runs import STORED, benchmark, evaluation, figure, written

MARKUP = "</p></title></style><img src=x onerror=alert(1)>\"'{{7*7}}&amp;"


class Page(HTMLParser):
    """The tags of a run's report, and the text of each section."""

    def __init__(self, run):
        super().__init__()
        self.tags, self.parts, self.section = [], {}, None
        self.html = write_report(run).read_text(encoding="utf-8")
        self.feed(self.html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag in ("section", "header", "footer"):
            self.section = dict(attributes).get("id", tag)

    def handle_data(self, data):
        self.parts.setdefault(self.section, []).append(data)

    def __getitem__(self, section):
        return " ".join(" ".join(self.parts[section]).split())


def published(text="Zephyr"):
    results = [
        {"name": "reward accuracy", "value": 0.7812, "figure": "accuracy"},
        {"name": f"MT-Bench {text}", "value": 7.34, "figure": None},
    ]
    return {"id": text, "title": text, "source": text, "hardware": text, "results": results, "ours": [text]}


def test_the_report_holds_what_the_run_found(tmp_path):
    evaluated = evaluation(verdict="worse", flags=["Replies loop."], notes=["Few prompts."], judge="critic")
    page = Page(written(tmp_path / "a", evaluated=evaluated, published=published(), deviations=["fp16 for bf16"]))
    for text in ("Worse", "above chance", "fit to the labels", "Replies loop.", "Few prompts."):
        assert text in page["verdict"]
    assert "Preference accuracy 0.812 0.710 to 0.900" in page["figures"] and "judged by critic" in page["figures"]
    assert "Before 40.0 Change -8.5 (-12.2 to -4.5)" in page["figures"]
    assert "Prompt Why is the sky blue? Before It is. After Air scatters blue light." in page["replies"]
    assert "reward accuracy 0.7812 0.812 (0.710 to 0.900) MT-Bench Zephyr 7.34 not measured" in page["published"]
    assert "8 read, 8 kept" in page["data"] and "prompt 28 32 32 32" in page["data"]
    assert "fp16 for bf16" in page["deviations"] and "template: zephyr" in page["recipe"]


def test_everyones_text_stays_text_and_nothing_is_fetched(tmp_path):
    def page(name, text):
        sample = dict.fromkeys(("prompt", "before", "after"), text)
        evaluated = evaluation(reason=text, measured=text, flags=[text], notes=[text], judge=text, replies=[sample])
        evaluated["figures"]["margin"]["label"] = text
        evaluated["figures"] |= skills(text)["figures"]
        evaluated |= {"skills": skills(text)["skills"], "generation_text": text, "max_new_tokens": 8}
        evaluated["benchmarks"] = {"a": judged(text, text), "b": {"label": text, "error": text}}
        run = written(
            tmp_path / name, {"data.system": text}, {"notes": [text], "card": text, "device": "cuda"}, evaluated
        )
        data = run.record()["data"] | {"notes": [text], "dropped": {text: 1}, "shape": text}
        data["sources"][0]["name"] = text
        chain = [{"stage": "dpo", "method": "lora", "from": text}]
        run.update(status="failed", error=text, deviations=[text], published=published(text), data=data, chain=chain)
        return Page(run)

    plain, marked = page("plain", "words"), page("<b onclick=x>", MARKUP + "\x00\x1b\u202e\ud800")
    assert marked.tags == plain.tags
    assert marked["replies"].count(MARKUP + r"\x00\x1b\u202e\ud800") == 4
    assert not {tag for tag, _ in plain.tags} & {"script", "img", "iframe", "object", "embed", "use", "image"}
    addresses = [value for _, own in plain.tags for key, value in own.items() if key in ("src", "href")]
    assert addresses and all(address.startswith(("#", "data:")) for address in addresses)
    assert not re.search(r"url\(|@import|https?:", plain.html)


def skills(text="What is 2 + 3?"):
    kinds = {"sums": {"label": text, "value": 0.1, "before": 0.75, "change": [-0.8, -0.5], "questions": 60}}
    lost = [{"kind": "sums", "question": text, "expected": "5", "before": f"5 {text}", "after": f"Nice day. {text}"}]
    figures = {"skills": figure("General skills", 0.25, [0.2, 0.3], 0.5, [-0.3, -0.2])}
    return {"skills": {"questions": 240, "kinds": kinds, "lost": lost}, "figures": figures}


def judged(text="Zephyr", judge="local"):
    aim = {"name": f"MT-Bench {text}", "score": 7.34, "judge": "gpt-4", "source": text, "differs": [f"Not {text}."]}
    entry = benchmark(6.5, 6.0, text, text, aim, judge=judge, notes=[text], parts={text: {"value": 7, "before": 6}})
    entry["unit"] = entry["metrics"][text]["unit"] = ""
    return entry


def test_what_training_cost_is_shown(tmp_path):
    benchmarks = {"ifeval": benchmark(31.0), "gsm8k": {"label": "GSM8K", "error": "The Hub did not answer."}}
    page = Page(written(tmp_path / "a", evaluated=evaluation(**skills(), benchmarks=benchmarks)))
    assert "(60) 75.0% 10.0% -65.0 (-80.0 to -50.0) All (240) 50.0% 25.0% -25.0 (-30.0 to -20.0)" in page["skills"]
    assert "After Nice day." in page["skills"] and ("details", {"open": None}) in page.tags
    assert "100 of 541 items" in page["benchmarks"] and "25.0% 31.0% +6.0 (+2.0 to +10.0)" in page["benchmarks"]
    assert "GSM8K The Hub did not answer." in page["benchmarks"]


@pytest.mark.parametrize("judge", ["local", "gpt-4"])
def test_a_benchmark_stands_beside_the_published_score_with_the_judges_where_they_differ(judge, tmp_path):
    source = published()
    source["results"][1] |= {"task": "mt_bench", "judge": "gpt-4"}
    evaluated = evaluation(benchmarks={"mt_bench": judged(judge=judge)})
    text = Page(written(tmp_path / "a", evaluated=evaluated, published=source))["published"]
    named = "7.34 judged by gpt-4 6.500 (1.500 to 11.5) judged by local"
    assert (named if judge == "local" else "7.34 6.500 (1.500 to 11.5) Not Zephyr.") in text
    assert "eval.tasks" not in text
    # A later evaluation replaces this one, so the advice names the tasks that have been measured too.
    source["results"].append({"name": "IFEval", "value": 30, "task": "ifeval", "judge": None})
    text = Page(written(tmp_path / "b", evaluated=evaluated, published=source))["published"]
    assert "'eval.tasks=[mt_bench,ifeval]' eval.judge=URL eval.judge_model=gpt-4" in text


def test_the_validation_curve_begins_at_the_start_and_marks_the_best_step(tmp_path):
    metrics = [{"step": step, "loss": 1 / step} for step in range(1, 11)]
    for step, loss in ((2, 0.5), (4, 0.25), (10, 1.0)):
        metrics[step - 1] |= {"eval_loss": loss, "eval_runtime": 3}
    validation = {"figure": "eval_loss", "lower_is_better": True, "rows": 16, "start": {"eval_loss": 0.75}}
    validation |= {"best_step": 4, "best": 0.25, "stopped_at": 10, "selected_step": 4, "chose": True}
    (chart,) = charts.validation_curves(metrics, validation)
    twice = [{"step": 1, "eval_accuracy": 1, "eval_rewards/accuracies": 1}]
    assert [each.title for each in charts.validation_curves(twice, {})] == ["Accuracy"]
    assert chart.lines[0].dots == [(0, 75), (20, 50), (40, 25), (100, 100)] and chart.marked == 40
    assert [line.name for line in chart.lines] == ["held out", "training"]
    text = Page(written(tmp_path / "a", metrics=metrics, validation=validation))["validation"]
    for said in ("16 held-out rows", "lowest at step 4", "ended the training at step 10", "verdict leaves them out"):
        assert said in text
    assert "validation" not in Page(written(tmp_path / "b")).parts


def test_nothing_is_said_twice(tmp_path):
    figures = {"accuracy": figure("Accuracy", 0.75, [0.6, 0.9], 0.5, [0.1, 0.4])}
    evaluated = evaluation(reason="Degenerate. Replies loop. It fits.", flags=["Replies loop."], figures=figures)
    page = Page(written(tmp_path / "a", evaluated=evaluated))
    assert page["verdict"].count("Replies loop.") == 1 and "Degenerate. It fits." in page["verdict"]
    assert page["figures"].endswith("Accuracy 0.750 0.600 to 0.900 chance")


def test_an_evaluation_on_other_data_is_listed_apart(tmp_path):
    run = written(tmp_path / "a", evaluated=evaluation())
    write_json(run.folder / "eval-0123.json", evaluation(verdict="worse", rows=30))
    page = Page(run)
    assert "Worse on 30 rows" in page["others"] and "Better" in page["verdict"]


def test_a_password_in_the_recipe_is_left_out(tmp_path):
    page = Page(written(tmp_path / "a", {"online.vllm_url": "http://me:hunter2@box:8000/v1?key=hunter2"}))
    assert "http://box:8000/v1" in page["recipe"] and "hunter2" not in page.html


def test_memory_is_labelled_for_what_was_measured(tmp_path):
    cpu = Page(written(tmp_path / "cpu"))["plan"]
    assert "tensors only 2 MiB" in cpu and "whole process 0.54 GiB" in cpu and "not alike" in cpu
    card = Page(written(tmp_path / "card", plan={"device": "cuda", "peak_gib": 30, "measured_peak_gib": 28.5}))["plan"]
    assert "Predicted peak of tensors 30.00 GiB Measured peak of tensors 28.50 GiB" in card and "resident" not in card


def test_runs_of_the_released_format(tmp_path):
    stored = shutil.copytree(STORED, tmp_path / "stored")
    assert "No verdict No rows were held out" in Page(Run(stored / "finished"))["verdict"]
    assert "interrupted at step 2 of 4" in Page(Run(stored / "interrupted"))["verdict"]
    assert "when training ends" in Page(written(tmp_path / "a", plan={"measured_peak_gib": None}))["plan"]
    page = Page(written(tmp_path / "sft", evaluated={"stage": "sft", "rows": 9, "loss": 1.5, "loss_before": 2.0}))
    assert "gave no verdict" in page["verdict"] and "1.500 Before 2.000 Change -0.500" in page["figures"]


def test_runs_with_little_to_show(tmp_path):
    run = written(tmp_path / "new", metrics=[], status="running")
    run.plan_file.unlink()
    page = Page(run)
    assert "running or killed before step 1" in page["verdict"] and "No step has been logged" in page["curves"]
    assert "The loss is nan" in Page(written(tmp_path / "bad", status="failed", error="The loss is nan"))["verdict"]
    assert "has not been evaluated" in Page(written(tmp_path / "off"))["verdict"]
    assert "too large" in Page(written(tmp_path / "big", evaluated={"rows": 0, "skipped": "too large"}))["verdict"]
    assert "rehearsal" in Page(written(tmp_path / "smoke", {"smoke": True}))["verdict"]
    odd = evaluation(figures={"kl": figure("KL", math.nan, [math.nan, math.inf], 0.0, [None, None])})
    assert "KL n/a" in Page(written(tmp_path / "odd", evaluated=odd))["figures"]


def test_a_long_run_makes_a_small_file_that_keeps_its_spikes(tmp_path):
    metrics = [{"step": step, "loss": 1.0, "grad_norm": 1.0} for step in range(1, 20_001)]
    metrics[7776] |= {"loss": 8.0, "grad_norm": None}
    metrics[9000]["grad_norm"] = -1.0
    replies = evaluation()["replies"] * 5000
    page = Page(written(tmp_path / "a", metrics=metrics, evaluated=evaluation(all_replies=replies)))
    assert len(page.html) < 100_000
    assert "Not finite at step 7,777 and 1 more." in page["curves"] and "mean of up to 125" in page["curves"]
    assert "eval.json has all 5,000" in page["replies"]
    loss = charts.curves(metrics)[0]
    assert f" {100 - loss.y.place(8.0):g}L" in loss.lines[0].band and loss.y.high == 8


def test_a_curve_runs_through_its_values_and_breaks_where_they_are_not_finite():
    (chart,) = charts.curves([{"step": step, "loss": loss} for step, loss in enumerate([4, 3, None, 1, 0])])
    assert chart.lines[0].path == "M0 0L25 25M75 75L100 100" and chart.faults == [50]
    assert chart.y.ticks == [(0, "0"), (25, "1"), (50, "2"), (75, "3"), (100, "4")]
    (chart,) = charts.curves([{"step": 1, "learning_rate": 5e-7}])
    assert len(chart.lines[0].dots) == 1 and "5e-7" in dict(chart.y.ticks).values()


@given(st.lists(st.none() | st.floats() | st.floats(-2, 2, width=32), min_size=1, max_size=40), st.integers(1, 500))
def test_any_curve_stays_inside_its_axes(values, every):
    (chart,) = charts.curves([{"step": 1 + index * every, "loss": value} for index, value in enumerate(values)])
    places = [float(place) for place in re.split("[MLZ ]+", chart.lines[0].path + chart.lines[0].band) if place]
    assert all(0 <= place <= 100 for place in places)
    for axis in (chart.x, chart.y):
        labels = [label for _, label in axis.ticks]
        assert 2 <= len(set(labels)) == len(labels) <= 7
        assert all(axis.place(float(label.replace(",", ""))) == pytest.approx(at, abs=0.1) for at, label in axis.ticks)


def test_calibration_and_gauges_are_drawn_to_scale(tmp_path):
    bins = [{"confidence": 0.75, "accuracy": 0.6, "rows": 10}, {"confidence": None, "accuracy": None, "rows": 0}]
    chart = charts.calibration(bins)
    assert chart.lines[0].dots == [(chart.x.place(0.75), chart.y.place(0.6))] and chart.x.high == chart.y.high == 1
    assert "0.750 0.600 10" in Page(written(tmp_path / "a", evaluated=evaluation(calibration=bins)))["calibration"]
    marks = charts.gauge("accuracy", Figure("", 0.6, [0.45, 0.7]))
    assert marks["low"] < 50 < marks["value"] < marks["high"]
    assert charts.gauge("loss", Figure("", 1.0, [0.5, 1.5], 2.0, [-1.2, -0.8]))["high"] < 50


def test_numbers_never_round_to_zero():
    shown = [number(value) for value in (0, 5e-7, -0.0004, 0.25, 12.34, 12345.6, 3e9, None)]
    assert shown == ["0", "5.0e-7", "-4.0e-4", "0.250", "12.3", "12,346", "3.0e9", "n/a"]


@pytest.mark.parametrize("name", ["run.json", "eval.json", "plan.json", "recipe.yaml", "metrics.jsonl"])
def test_a_damaged_file_gets_one_message_and_the_old_report_stays(name, tmp_path, capsys):
    run = written(tmp_path / "a")
    before = write_report(run).read_bytes()
    (run.folder / name).write_text('{"step": [\n')
    assert cli.main(["report", str(run.folder)]) == 2
    assert "damaged" in capsys.readouterr().err and run.report_file.read_bytes() == before


def test_the_report_can_go_elsewhere_and_never_over_another_file(tmp_path, capsys):
    run = written(tmp_path / "a")
    assert cli.main(["report", str(run.folder), "-o", str(tmp_path / "mine.html")]) == 0
    assert (tmp_path / "mine.html").is_file() and not run.report_file.exists()
    assert cli.main(["report", str(run.folder), "-o", str(run.record_file)]) == 2
    assert cli.main(["report", str(run.folder), "-o", str(tmp_path / "no/where.html")]) == 2
    assert "Cannot write" in capsys.readouterr().err


def test_report_and_compare_need_no_torch(tmp_path):
    run = written(tmp_path / "a", evaluated=evaluation())
    code = (
        "import sys; sys.modules.update(torch=None, transformers=None, huggingface_hub=None); "
        "from alignment.cli import main; sys.exit(main(['report', sys.argv[1]]) or main(['compare', sys.argv[1]]))"
    )
    done = subprocess.run([sys.executable, "-c", code, run.folder], capture_output=True, text=True)
    assert done.returncode == 0 and "better" in done.stdout, done.stderr


@pytest.mark.sample(3)
@pytest.mark.parametrize(
    ("stage", "titles"),
    [
        ("sft", ["Next-token accuracy"]),
        ("reward", ["Accuracy on training pairs", "Margin on training rows", "Scores"]),
        ("dpo", ["Accuracy on training pairs", "Implicit reward"]),
        ("kto", ["KL estimate", "Implicit reward"]),
        ("rloo", ["Reward", "KL estimate", "Tokens in a sample"]),
        ("grpo", ["Reward", "Spread of the reward", "Share of samples cut off"]),
    ],
)
def test_each_stage_ends_with_a_report_of_its_own_curves(stage, titles, lab):
    online = []
    if stage in ONLINE_STAGES:
        (file := lab.folder / "reward.py").write_text(
            "def size(completions):\n    return [len(c) for c in completions]\n"
        )
        online = [f"online.reward={file}:size", "online.max_new_tokens=4", "eval.max_new_tokens=4"]
    run = lab.train(stage, "data.eval_rows=4", "train.max_steps=2", *online)
    assert run.report_file.is_file()
    page = Page(run)
    assert all(title in page["curves"] for title in ["Loss", "Gradient norm", *titles])
    assert "Inconclusive" in page["verdict"] and "Finished after 2 steps" in page["header"]

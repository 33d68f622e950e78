import json

import pytest

from alignment import cli
from alignment.results.compare import compare
from alignment.results.compare_table import comparison_text
from tests.results.written_runs import STORED, evaluation, figure, written


def table(runs, width=120):
    return [" ".join(line.split()) for line in comparison_text(compare(runs), width).splitlines()]


def test_a_sweeps_folder_gives_what_differs_and_how_each_did(tmp_path, capsys):
    for lr, verdict in ((1e-6, "better"), (0.01, "worse")):
        recipe = {"train.lr": lr, "train.save_steps": int(1 / lr), "output_dir": str(lr)}
        written(tmp_path / f"train.lr={lr}", recipe, {"micro_batch": int(1 / lr)}, evaluation(verdict=verdict))
    (tmp_path / "notes.txt").touch()
    assert cli.main(["compare", str(tmp_path), *map(str, tmp_path.iterdir()), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["differing"] == ["train.lr"] and found["cautions"] == []
    assert [(run["name"], run["settings"]["train.lr"], run["verdict"]) for run in found["runs"]] == [
        ("train.lr=1e-06", 1e-6, "better"),
        ("train.lr=0.01", 0.01, "worse"),
    ]
    assert found["runs"][0]["figures"]["accuracy"]["interval"] == [0.71, 0.9]
    assert cli.main(["compare", str(tmp_path)]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"train.lr 1e-06 0.01", "verdict better worse", "95% interval 0.710 to 0.900 0.710 to 0.900"} <= set(lines)


def test_the_plan_shows_only_where_it_tells(tmp_path):
    one, other = written(tmp_path / "a"), written(tmp_path / "b", plan={"devices": 4})
    assert compare([one, other])["differing"] == ["plan.devices"]
    third = written(tmp_path / "c", {"train.seed": 1}, {"devices": 2, "precision": "bf16"})
    assert compare([one, third])["differing"] == ["train.seed", "plan.precision"]


def test_a_methods_own_keys_count_only_among_its_runs(tmp_path):
    runs = [written(tmp_path / "a"), written(tmp_path / "b", {"method": "full", "trl.tf32": True})]
    assert compare(runs)["differing"] == ["method", "trl.tf32"]
    assert "lora.r 2 - 8" in table([*runs, written(tmp_path / "c", {"lora.r": 8})])


def test_a_file_or_model_that_changed_under_one_name_shows(tmp_path):
    one = written(tmp_path / "a")
    other = written(tmp_path / "b", data=one.record()["data"] | {"digest": "f" * 64}, weights="e" * 32)
    assert compare([one, other])["differing"] == ["data hash", "model hash"]


@pytest.mark.parametrize(
    ("recipe", "evaluated", "record", "words"),
    [
        ({"loss.beta": 0.5}, {}, {}, "margins are not comparable"),
        ({"stage": "kto"}, {}, {}, "stages differ"),
        ({}, {"rows": 32}, {}, "held-out rows"),
        ({}, {}, {"weights": "other"}, "starting models differ"),
        ({}, {"judge": "other"}, {}, "judges differ"),
        ({}, {"max_new_tokens": 8}, {}, "sampled with other settings"),
    ],
)
def test_figures_that_are_not_comparable_are_named(recipe, evaluated, record, words, tmp_path):
    usual = evaluation(judge="critic")
    usual["figures"]["win_rate"] = figure("win rate", 0.6)
    runs = [written(tmp_path / name, evaluated=usual) for name in "ab"]
    runs.append(written(tmp_path / "c", recipe, evaluated=usual | evaluated, **record))
    (caution,) = compare(runs)["cautions"]
    assert words in caution["text"] and caution["groups"] == [["a", "b"], ["c"]]
    assert table(runs)[-1].endswith("(#1 #2 | #3).")


def test_other_training_rows_leave_the_same_held_out_rows_comparable(tmp_path):
    one = written(tmp_path / "a", evaluated=evaluation())
    data = one.record()["data"] | {"digest": "other"}
    other = written(tmp_path / "b", evaluated=evaluation(), data=data)
    assert compare([one, other])["cautions"] == []
    (other.data / "eval.arrow").write_bytes(b"other rows")
    assert "held-out rows" in compare([one, other])["cautions"][0]["text"]


def test_unfinished_and_degenerate_runs_are_shown_as_such(tmp_path, capsys):
    failed = written(tmp_path / "a", status="failed", error="The loss is nan.", metrics=[])
    failed.plan_file.unlink()
    lines = table([failed, written(tmp_path / "b", evaluated=evaluation(verdict="worse", flags=["Replies loop."]))])
    assert {"status failed finished", "verdict - worse (flagged)", "accuracy - 0.812", "#2: Replies loop."} <= set(
        lines
    )
    assert "#1: Unfinished: failed before step 1. The loss is nan." in lines
    assert cli.main(["compare", str(STORED)]) == 0
    assert "#2: Unfinished: interrupted at step 2 of 4." in capsys.readouterr().out


def test_a_wide_table_is_split_and_values_stay_text(tmp_path):
    systems = ["\x1b[2J\nBe brief.", "日本語で", *(f"prompt {n}" for n in range(9))]
    runs = [written(tmp_path / f"run{n}", {"data.system": text}) for n, text in enumerate(systems)]
    text = comparison_text(compare(runs), 60)
    assert max(map(len, text.splitlines())) <= 60 and all(system in text for system in systems[1:])
    assert r"\x1b[2J\nBe brief." in text and "\x1b" not in text


def test_what_holds_no_run_is_refused(tmp_path, capsys):
    assert cli.main(["compare", str(tmp_path)]) == cli.main(["compare", str(tmp_path / "typo")]) == 2
    errors = capsys.readouterr().err
    assert "holds none" in errors and "There is no folder" in errors

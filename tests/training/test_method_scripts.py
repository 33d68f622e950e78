"""The scripts behind the figures for the methods, on a tiny model."""

import json
import subprocess
import sys

import numpy as np
import pytest

from alignment.errors import UserError
from scripts import bench_methods, mezo_sst2


def test_a_bias_lowers_accuracy_and_not_the_figures_that_ignore_it():
    found = mezo_sst2.figures(np.array([1.0, 2, 3, 4]), np.array([0, 0, 1, 1]))
    assert list(found.values()) == [0.5, 1, 1, 1]


def test_sentences_are_read_whatever_the_line_ends_and_a_bad_line_is_named(tmp_path):
    file = tmp_path / "sentences.txt"
    file.write_bytes(b"\xef\xbb\xbf0 dull .\r\n\r\n1\tfine  film\r\n")
    assert mezo_sst2.read(file) == [("dull . It was", 0), ("fine film It was", 1)]
    file.write_text("0 dull\npositive fine\n")
    with pytest.raises(UserError, match="Line 2"):
        mezo_sst2.read(file)


@pytest.mark.slow
def test_the_sst2_script_trains_scores_and_measures(tiny, tmp_path):
    (file := tmp_path / "sentences.txt").write_text("".join(f"{n % 2} the {n} is light .\n" for n in range(40)))
    command = [mezo_sst2.__file__, file, file, tmp_path, f"model.path={tiny()}", "hw=cpu", "train.max_steps=2"]
    subprocess.run([sys.executable, *command], check=True)
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["rise"] == pytest.approx(results["after"]["accuracy"] - results["before"]["accuracy"])
    assert results["memory"]["mezo"]["whole process"] > 0


@pytest.mark.slow
def test_the_benchmark_gives_a_row_for_each_method(tiny, pairs):
    command = [bench_methods.__file__, pairs, f"model.path={tiny()}", "hw=cpu", "--methods", "freeze,galore"]
    rows = subprocess.run([sys.executable, *command], check=True, capture_output=True, text=True).stdout.splitlines()
    cells = [row.strip("| ").split(" | ") for row in rows[2:]]
    assert [row[0] for row in cells] == ["freeze", "galore"]
    assert all(float(row[-1]) < float(row[-2]) for row in cells)

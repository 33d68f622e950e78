"""The memory model against its evidence. scripts/check_memory.py prints the same comparisons in full."""

import json
import subprocess
import sys

import pytest
import yaml

from alignment.errors import UserError
from scripts import check_memory, hardware_table
from scripts.memory_check import cases, published

RUN = {
    "id": "made-up",
    "grade": "A",
    "model": "NousResearch/Llama-2-7b-chat-hf",
    "stage": "sft",
    "method": "full",
    "quantization": "none",
    "micro_batch": 1,
    "seq_len": 128,
    "optimizer": "adamw",
    "precision": "bf16 weights, no fp32 copy",
    "grad_checkpointing": True,
    "sharding": "none",
    "offload": "none",
    "gpu": "a100-80gb",
    "gpus": 1,
    "outcome": "fits",
    "peaks": [{"gib": 70.0, "metric": "reserved"}, {"gib": 63.0, "metric": "allocated"}],
}


def judged(**changes):
    return published.judge(RUN | changes, published.known_shapes())


@pytest.mark.skipif(not check_memory.DEFAULT_OBSERVATIONS.exists(), reason="the observations are kept elsewhere")
def test_published_runs_meet_the_targets():
    report = check_memory.check(["observations"], check_memory.DEFAULT_OBSERVATIONS)
    assert report["summary"]["grade_a_allocated"] >= 8
    assert report["misses"] == []


def test_a_run_is_modelled_as_it_was_run():
    result = judged()
    # Weights, gradients, two moments and the update's scratch, all in bf16.
    assert result["predicted_gib"] == pytest.approx(6_738_415_616 * 10 / 2**30, abs=0.01)
    assert (result["observed_gib"], result["metric"], result["predicted_fits"]) == (63.0, "allocated", True)


@pytest.mark.parametrize(
    ("changes", "fits"),
    [({"gpu": "a40"}, False), ({"gpu": None}, None), ({"gpu": "a100, size unstated", "peaks": []}, None)],
)
def test_a_verdict_needs_the_card(changes, fits):
    assert judged(**changes)["predicted_fits"] is fits


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"extras": ["torch.compile"]}, "torch.compile"),
        ({"method": "mezo"}, "method: mezo"),
        ({"model": "someone/unheard-of"}, "dimensions"),
        ({"seq_len": None}, "not reported: seq_len"),
        ({"quantization": "gptq"}, "gptq"),
    ],
)
def test_out_of_scope_names_the_feature(changes, reason):
    result = judged(**changes)
    assert reason in result["out_of_scope"]
    assert result["predicted_gib"] is None


def test_the_script_fails_on_figures_that_the_model_misses(tmp_path):
    file = tmp_path / "observations.yaml"
    wrong = RUN | {"id": "wrong", "peaks": [{"gib": 30.0, "metric": "allocated"}]}
    file.write_text(yaml.safe_dump({"observations": [wrong, RUN | {"id": "failed", "outcome": "oom", "peaks": []}]}))
    done = subprocess.run([sys.executable, check_memory.__file__, str(file), "--json"], capture_output=True, text=True)
    report = json.loads(done.stdout)
    assert done.returncode == 1
    assert [each["id"] for each in report["observations"]] == ["wrong", "failed"]
    assert [miss.split()[0] for miss in report["misses"]] == ["median_error", "worst_error", "failed"]


def test_a_file_in_another_format_is_refused(tmp_path):
    (tmp_path / "list.yaml").write_text("observations: 3\n")
    with pytest.raises(UserError, match="must hold a list"):
        published.compare(tmp_path / "list.yaml")


def test_the_hardware_table_is_current():
    assert hardware_table.PAGE.read_text() == hardware_table.current_page(), "run scripts/hardware_table.py"


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("method", ["full", "lora"])
@pytest.mark.sample(1)
def test_activations_match_a_trace_of_a_few_layers(method, checkpointing):
    """At full depth the weights would hide an error in the activations."""
    from scripts.memory_check import traced

    case = cases.Case("dpo", "zephyr", method, 4, 2048, checkpointing, layers=3)
    assert abs(traced.compare(case)["error"]) < check_memory.OWN_LIMIT


def test_dora_s_activations_match_a_trace_of_a_few_layers():
    from scripts.memory_check import traced

    case = cases.Case("dpo", "zephyr", "lora", 4, 2048, False, extra=("lora.use_dora=true",), layers=2)
    assert abs(traced.compare(case)["error"]) < check_memory.OWN_LIMIT


@pytest.mark.parametrize("method", ["freeze", "galore", "mezo"])
@pytest.mark.sample(1)
def test_the_lean_methods_match_a_trace_of_a_few_layers(method):
    from scripts.memory_check import traced

    case = cases.Case("dpo", "smollm2_360m", method, 2, 1024, False, extra=("freeze.layers=1",), layers=2)
    assert abs(traced.compare(case)["error"]) < check_memory.OWN_LIMIT


@pytest.mark.slow
@pytest.mark.parametrize("part", check_memory.PARTS[1:])
def test_our_own_step_is_within_the_limit(part):
    done = subprocess.run([sys.executable, check_memory.__file__, "--part", part], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-2000:]

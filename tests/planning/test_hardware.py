import pytest

from alignment.errors import UserError
from alignment.planning import hardware, host
from alignment.recipe.hardware_schema import Hardware

A100 = ("NVIDIA A100-SXM4-40GB", 40960, 8.0)
T4 = ("Tesla T4", 15360, 7.5)


def named(name, **changes):
    return Hardware(**vars(next(hw for hw in hardware.shipped_cards() if hw.name == name)) | changes)


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        (T4, "t4"),
        (("Tesla V100-SXM2-16GB", 16384, 7.0), "v100_16g"),
        (("Tesla V100S-PCIE-32GB", 32768, 7.0), "v100_32g"),
        (("NVIDIA GeForce RTX 3090", 24576, 8.6), "rtx3090"),
        (("NVIDIA GeForce RTX 4090", 24564, 8.9), "rtx4090"),
        (("NVIDIA L4", 23034, 8.9), "l4"),
        (("NVIDIA A10G", 23028, 8.6), "a10g"),
        (("NVIDIA A40", 49140, 8.6), "a40"),
        (("NVIDIA L40S", 46068, 8.9), "l40s"),
        (A100, "a100_40g"),
        (("NVIDIA A100 80GB PCIe", 81920, 8.0), "a100_80g"),
        (("NVIDIA H100 80GB HBM3", 81559, 9.0), "h100"),
        (("NVIDIA H200", 143771, 9.0), "h200"),
    ],
)
def test_auto_recognises_each_shipped_card(cards, card, expected):
    cards(card, card)
    machine = hardware.resolve(Hardware())
    assert (machine.card, machine.device, machine.devices) == (expected, "cuda", 2)
    assert machine.memory_gib == named(expected).memory_gib
    assert hardware.has_card(named(expected, devices=2))


def test_an_unlisted_card_works_from_what_it_reports(cards):
    cards(("NVIDIA RTX A4000", 16376, 8.6))
    machine = hardware.resolve(Hardware())
    assert (machine.card, machine.compute_capability, machine.tflops) == ("NVIDIA RTX A4000", 8.6, None)
    assert machine.memory_gib == pytest.approx(15.99, abs=0.01)


def test_among_unlike_cards_the_least_decides(cards, planned):
    cards(A100, T4)
    _, plan = planned("dpo model=zephyr")
    assert (plan.card, plan.devices, plan.precision) == ("t4", 2, "fp16")
    assert planned("dpo model=zephyr hw.devices=1")[1].card == "a100_40g"


@pytest.mark.parametrize(
    ("variable", "indices"),
    [("2,0", [2, 0]), ("", []), ("-1", []), ("1,7,0", [1]), ("GPU-2a, 1", [2, 1]), ("GPU-", []), ("MIG-1234", [0])],
)
def test_cuda_visible_devices_is_honoured(cards, monkeypatch, variable, indices):
    cards(A100, A100, T4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", variable)
    assert [card.index for card in host.visible_cards()] == indices


def test_without_a_working_driver_auto_is_the_processor(cards):
    cards(A100, status=9)
    machine = hardware.resolve(Hardware())
    assert (machine.device, machine.devices, machine.memory_gib) == ("cpu", 1, host.ram_gib())
    hardware.require_present(Hardware())
    with pytest.raises(UserError, match="no card is visible"):
        hardware.resolve(Hardware(device="cuda"))


@pytest.mark.parametrize(
    ("present", "wanted", "message"),
    [
        ([], named("a100_40g"), "1 x a100_40g, and there is no GPU"),
        ([A100], named("a100_80g"), "there is 1 x NVIDIA A100-SXM4-40GB"),
        ([A100, T4], named("a100_40g", devices=2), "1 x Tesla T4"),
        ([("NVIDIA L40S", 46068, 8.9)], named("l4"), "1 x l4"),
        ([A100], Hardware(devices=4), "4 x GPU"),
    ],
)
def test_training_for_absent_cards_is_refused(cards, present, wanted, message):
    cards(*present)
    assert not hardware.has_card(wanted)
    with pytest.raises(UserError, match=f"{message}.*smoke=true.*alignment plan"):
        hardware.require_present(wanted)


def test_control_group_limits_of_both_versions(tmp_path):
    files = {
        "job/step/memory.max": "max",
        "job/memory.max": "8000",
        "memory/old/memory.limit_in_bytes": "4000",
        "v2": "0::/job/step",
        "v1": "5:cpu:/job\n4:memory:/old",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert host.cgroup_limits(tmp_path / "v2", tmp_path) == [8000]
    assert host.cgroup_limits(tmp_path / "v1", tmp_path) == [4000]
    assert host.cgroup_limits(tmp_path / "absent", tmp_path) == []


def test_the_processor_is_planned_against_the_lower_limit(monkeypatch):
    monkeypatch.setattr(host, "cgroup_limits", lambda: [host.GIB // 2])
    assert hardware.resolve(Hardware(name="cpu")).memory_gib == 0.5

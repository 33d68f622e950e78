import pytest

from alignment import doctor
from alignment.errors import UserError
from alignment.planning import hardware, host
from alignment.recipe.hardware_schema import Hardware

A100 = ("NVIDIA A100-SXM4-40GB", 40960, 8.0)
T4 = ("Tesla T4", 15360, 7.5)
HIDDEN = ("NVIDIA A100-SXM4-40GB", "[Insufficient Permissions]", 8.0)
INSTANCES = """GPU 0: NVIDIA A100-SXM4-40GB (UUID: GPU-0abc)
  MIG 3g.20gb     Device  0: (UUID: MIG-aaa)
  MIG 1g.5gb      Device  1: (UUID: MIG-bbb)"""
INSTANCE_MEMORY = """<nvidia_smi_log><gpu><mig_devices>
<mig_device><index>0</index><fb_memory_usage><total>19968 MiB</total></fb_memory_usage></mig_device>
<mig_device><index>1</index><fb_memory_usage><total>4864 MiB</total></fb_memory_usage></mig_device>
</mig_devices></gpu></nvidia_smi_log>"""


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
        (("NVIDIA GeForce RTX 3060", 12288, 8.6), "rtx3060"),
        (("NVIDIA GeForce RTX 4060 Ti", 16380, 8.9), "rtx4060ti"),
        (("NVIDIA GeForce RTX 5060 Ti", 16311, 12.0), "rtx5060ti"),
        (("NVIDIA GeForce RTX 5090", 32607, 12.0), "rtx5090"),
        (("NVIDIA RTX 6000 Ada Generation", 49140, 8.9), "rtx6000ada"),
        (("NVIDIA RTX PRO 6000 Blackwell Server Edition", 97887, 12.0), "rtxpro6000"),
        (("NVIDIA B200", 183359, 10.0), "b200"),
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
    with pytest.raises(UserError, match="no GPU is visible"):
        hardware.resolve(Hardware(device="cuda"))


@pytest.mark.parametrize(
    ("present", "wanted", "message"),
    [
        ([], named("a100_40g"), "1 x a100_40g of 39 GiB, and there is no GPU"),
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


def test_the_8_gb_gpu_of_the_same_name_is_not_taken_for_the_larger(cards):
    cards(("NVIDIA GeForce RTX 4060 Ti", 8188, 8.9))
    assert hardware.resolve(Hardware()).memory_gib == pytest.approx(8, abs=0.01)
    assert not hardware.has_card(named("rtx4060ti"))


@pytest.mark.parametrize("card", [HIDDEN, A100])
@pytest.mark.parametrize(
    ("visible", "report", "memory"),
    [(None, INSTANCE_MEMORY, 19.5), ("MIG-bbb", INSTANCE_MEMORY, 4.75), ("MIG-bbb,MIG-aaa", "", 4.4), ("0", "", 17.6)],
)
def test_mig_is_planned_for_one_instance(cards, monkeypatch, card, visible, report, memory):
    cards(card, listing=INSTANCES, report=report)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    machine = hardware.resolve(Hardware())
    assert (machine.devices, machine.memory_gib, machine.tflops) == (1, pytest.approx(memory), None)
    with pytest.raises(UserError, match="only one MIG instance"):
        hardware.require_present(Hardware(devices=2))


def test_memory_that_the_driver_withholds_is_asked_for_and_not_taken_from_the_host(cards, planned):
    cards(HIDDEN)
    with pytest.raises(UserError, match="MIG.*hw.memory_gib="):
        planned("dpo")
    assert planned("dpo hw.memory_gib=9.5")[1].capacity_gib == 9.5


def test_the_gb10_is_planned_in_host_ram_and_never_offloads(cards, monkeypatch, planned):
    cards(("NVIDIA GB10", "[N/A]", 12.1))
    monkeypatch.setattr(host, "ram_gib", lambda: 119.7)
    assert planned("dpo")[1].card == "gb10"
    assert not planned("sft model=llama2_13b method=full hw.host_ram_gib=1000")[1].fits
    assert planned("sft model=llama2_13b method=full hw=h200")[1].offload


def test_a_gpu_that_is_only_described_is_planned_anywhere_and_trains_only_where_it_is(no_gpu, planned):
    recipe, plan = planned("dpo model=zephyr hw.device=cuda hw.memory_gib=12 hw.compute_capability=8.6")
    assert (plan.fits, plan.device, plan.capacity_gib, plan.precision, plan.method) == (
        True,
        "cuda",
        12,
        "bf16",
        "qlora",
    )
    with pytest.raises(UserError, match="there is no GPU"):
        hardware.require_present(recipe.hw)


@pytest.mark.parametrize("maker", ["AMD", "Apple", None])
def test_another_makers_gpu_is_named_as_unsupported(no_gpu, monkeypatch, capsys, maker):
    (device := no_gpu / "0000:05:00.0").mkdir(parents=True)
    (device / "vendor").write_text("0x1002\n")
    (device / "class").write_text("0x120000\n" if maker == "AMD" else "0x040300\n")  # An MI300X, or a sound chip.
    if maker == "Apple":
        monkeypatch.setattr("platform.system", lambda: "Darwin")
        monkeypatch.setattr("platform.machine", lambda: "arm64")
    hardware.resolve(Hardware(name="cpu"))
    assert not capsys.readouterr().err
    assert hardware.resolve(Hardware()).is_cpu
    note = capsys.readouterr().err
    assert f"{maker} GPU is unsupported" in note if maker else not note
    assert [finding.subject for finding in doctor.check_other_gpu()] == [f"{maker} GPU"] * bool(maker)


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

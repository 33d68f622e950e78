import pytest

from alignment import doctor
from alignment.doctor import TorchBuild

V100 = ("Tesla V100-SXM2-32GB", 32768, 7.0)
A40 = ("NVIDIA A40", 46068, 8.6)
RECENT = TorchBuild("2.13.0", "13.0", ("sm_75", "sm_80", "sm_90", "sm_100", "compute_120"), True)


@pytest.fixture
def examine(cards, monkeypatch):
    def run(*present, build=RECENT, broken=(), status=0):
        cards(*present, status=status)
        monkeypatch.setattr(doctor, "torch_build", lambda: build)
        monkeypatch.setattr(doctor, "probe", lambda package: "undefined symbol" if package in broken else None)
        return doctor.report()

    return run


@pytest.mark.parametrize(
    ("architectures", "capability", "served"),
    [
        (("sm_80",), 8.9, True),
        (("sm_86",), 8.0, False),
        (("sm_80",), 9.0, False),
        (("sm_75",), 7.0, False),
        (("compute_90",), 12.0, True),
        (("sm_90a",), 9.0, True),
        (("sm_100a",), 10.3, False),
    ],
)
def test_which_kernels_serve_a_card(architectures, capability, served):
    assert doctor.has_kernels(architectures, capability) == served


def test_a_missing_extra_is_no_problem_and_has_its_cure(examine):
    text, well = examine(A40)
    assert well
    assert all(part in text for part in ("570.86", "hw=a40", "make install-flash-attn"))


def test_a_build_without_kernels_for_the_v100(examine):
    text, well = examine(V100)
    assert not well
    assert all(part in text for part in ("no kernels for Tesla V100", "CUDA 12.6", "no bf16, flash-attn, 8-bit"))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (TorchBuild("2.13.0+cpu", None, (), False), "cannot use the GPUs"),
        (TorchBuild("2.13.0", "13.0", (), False), "update the driver"),
        (None, "cannot be imported"),
    ],
)
def test_a_torch_that_cannot_use_the_cards(examine, build, message):
    text, well = examine(A40, build=build)
    assert not well
    assert message in text


@pytest.mark.parametrize("package", ["flash_attn", "bitsandbytes", "deepspeed"])
def test_an_installed_package_that_fails_is_a_problem(examine, packages, package):
    packages.add(package)
    text, well = examine(A40, broken=[package])
    assert not well
    assert "fails: undefined symbol\n" + " " * 22 + "Cure" in text


def test_a_driver_that_does_not_answer(examine):
    text, well = examine(status=9)
    assert not well
    assert "reports no GPU" in text


def test_a_probe_reports_the_last_line_of_the_failure(monkeypatch):
    monkeypatch.setitem(doctor._PROBES, "broken", "raise ImportError('no libcudart')")
    assert doctor.probe("broken") == "ImportError: no libcudart"


@pytest.mark.slow
def test_the_real_bitsandbytes_probe_passes():
    assert doctor.probe("bitsandbytes") is None

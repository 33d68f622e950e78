"""`alignment doctor`: what this machine can run, and the cure for what it cannot."""

import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass

from alignment.planning import hardware, host, torch_builds
from alignment.planning.settings import INSTALL_DEEPSPEED
from alignment.planning.torch_builds import TorchBuild as TorchBuild
from alignment.planning.torch_builds import has_kernels as has_kernels

_PROBE_TIMEOUT_SECONDS = 180

# Each runs in a process of its own, because a binary built for another torch can crash the one that imports it.
_PROBES = {
    "bitsandbytes": """
import torch, bitsandbytes.functional as F
weight = torch.randn(64, 64, device="cuda" if torch.cuda.is_available() else "cpu")
assert (F.dequantize_4bit(*F.quantize_4bit(weight, quant_type="nf4")) - weight).abs().mean() < 0.2, "wrong values"
""",
    "flash_attn": """
import torch, flash_attn
rows = torch.randn(1, 8, 2, 64, device="cuda", dtype=torch.float16)
assert flash_attn.flash_attn_func(rows, rows, rows, causal=True).isfinite().all(), "wrong values"
""",
    "deepspeed": "import deepspeed",
}


@dataclass(frozen=True)
class Finding:
    status: str  # ok, note (works without it) or problem.
    subject: str
    text: str
    cure: str = ""


def report() -> tuple[str, bool]:
    """The findings as text, and whether none of them is a problem."""
    cards = host.visible_cards()
    findings = [
        Finding("ok", "host", f"Python {sys.version.split()[0]}, {host.cores()} cores, {host.ram_gib():.1f} GiB RAM"),
        *check_cards(cards),
        *check_other_gpu(),
        check_torch(torch_build(), cards),
        check_bitsandbytes(),
        check_flash_attn(cards),
        check_deepspeed(),
    ]
    lines = []
    for finding in findings:
        lines.append(f"{finding.status:<8}{finding.subject:<14}{finding.text}")
        if finding.cure:
            lines.append(f"{'':<22}Cure: {finding.cure}.")
    return "\n".join(lines), all(finding.status != "problem" for finding in findings)


def check_cards(cards: list[host.Card]) -> list[Finding]:
    if cards:
        return [Finding("ok", "driver", cards[0].driver), *map(_describe, cards)]
    if host.installed_cards():
        text = f"CUDA_VISIBLE_DEVICES='{os.environ.get('CUDA_VISIBLE_DEVICES')}' hides every GPU; runs use the CPU"
        return [Finding("note", "GPUs", text, "unset CUDA_VISIBLE_DEVICES")]
    if shutil.which("nvidia-smi"):
        cure = "run nvidia-smi for its message; a driver update needs a reboot, a container `--gpus all`"
        return [Finding("problem", "driver", "nvidia-smi is installed but reports no GPU", cure)]
    cure = "if there is an NVIDIA GPU, install its driver"
    return [Finding("note", "GPUs", "none from NVIDIA, and no driver; runs use the CPU", cure)]


def check_other_gpu() -> list[Finding]:
    maker = host.unsupported_gpu()
    return [Finding("note", f"{maker} GPU", "unsupported: only NVIDIA GPUs and the CPU are used")] if maker else []


def _describe(card: host.Card) -> Finding:
    features = {
        "bf16": hardware.BF16_CAPABILITY,
        "flash-attn": hardware.FLASH_CAPABILITY,
        "8-bit": hardware.INT8_CAPABILITY,
        "4-bit": hardware.FOUR_BIT_CAPABILITY,
    }
    lacks = [name for name, needed in features.items() if card.compute_capability < needed]
    known = hardware.listed_as(card)
    memory = f"{card.memory_gib:.1f} GiB" if card.memory_gib else "memory unknown"
    memory += " shared with the host" if card.compute_capability in host.INTEGRATED else ""
    text = f"{card.name}, {memory}, compute capability {card.compute_capability}"
    text += (f", hw={known.name}" if known else "") + (f"; no {', '.join(lacks)}" if lacks else "")
    if not card.memory_gib:
        return Finding("note", f"GPU {card.index}", text, "give every run your share of it as hw.memory_gib")
    return Finding("ok", f"GPU {card.index}", text)


def torch_build() -> TorchBuild | None:
    return torch_builds.installed()


def check_torch(build: TorchBuild | None, cards: list[host.Card]) -> Finding:
    if fault := torch_builds.fault(build, cards):
        return Finding("problem", "torch", fault, torch_builds.cure(build, cards))
    return Finding("ok", "torch", f"{build}, with kernels for every GPU" if cards else str(build))


def probe(package: str) -> str | None:
    """Use the package once. Returns how that failed, or None."""
    command = [sys.executable, "-c", _PROBES[package]]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_PROBE_TIMEOUT_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        return f"no answer in {_PROBE_TIMEOUT_SECONDS} s"
    if done.returncode == 0:
        return None
    return (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1]


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "of unknown version"


def check_bitsandbytes() -> Finding:
    if not host.is_installed("bitsandbytes"):
        return Finding("problem", "bitsandbytes", "not installed; qlora and int8 need it", "run `make install`")
    if failure := probe("bitsandbytes"):
        cure = "`python -m bitsandbytes` names the missing library; method=lora and method=full work without it"
        return Finding("problem", "bitsandbytes", f"{_version('bitsandbytes')} fails: {failure}", cure)
    return Finding("ok", "bitsandbytes", f"{_version('bitsandbytes')} quantizes to 4 bits and back")


def check_flash_attn(cards: list[host.Card]) -> Finding:
    if not cards or any(card.compute_capability < hardware.FLASH_CAPABILITY for card in cards):
        text = f"optional, and needs compute capability {hardware.FLASH_CAPABILITY}; torch's own kernels are used"
        return Finding("note", "flash-attn", text)
    if not host.is_installed("flash_attn"):
        other = " (flash-attn-4 is another interface)" if importlib.util.find_spec("flash_attn") else ""
        text = f"optional, and not installed{other}; torch's own variable-length kernel is used"
        return Finding("ok", "flash-attn", f"{text}. `make install-flash-attn` compiles it")
    if failure := probe("flash_attn"):
        cure = "it is optional, so `pip uninstall flash-attn`; `make install-flash-attn` then builds it for this torch"
        return Finding("problem", "flash-attn", f"{_version('flash_attn')} fails: {failure}", cure)
    return Finding("ok", "flash-attn", f"{_version('flash_attn')} runs")


def check_deepspeed() -> Finding:
    if not host.is_installed("deepspeed"):
        text = "not installed; no zero2, zero3 or offload, while ddp and fsdp work"
        return Finding("note", "deepspeed", text, f"run `{INSTALL_DEEPSPEED}`")
    if failure := probe("deepspeed"):
        cure = "set CUDA_HOME to a CUDA toolkit, or uninstall deepspeed so that plans use fsdp"
        return Finding("problem", "deepspeed", f"{_version('deepspeed')} fails: {failure}", cure)
    missing = [] if shutil.which(os.environ.get("CXX", "c++")) else ["a C++ compiler (g++)"]
    missing += [] if shutil.which("ninja") or host.is_installed("ninja") else ["ninja"]
    if missing:
        text = f"{_version('deepspeed')} imports, but cannot compile the optimizer that offload uses"
        return Finding("note", "deepspeed", text, f"install {' and '.join(missing)}")
    return Finding("ok", "deepspeed", f"{_version('deepspeed')} imports, and has a compiler for offload")

import os
import stat

import pytest

from alignment.planning import host
from alignment.planning.planner import choose
from alignment.recipe.compose import Request


@pytest.fixture(autouse=True)
def packages(monkeypatch):
    """The optional packages that the planner takes to be installed, whatever this machine has."""
    installed = {"deepspeed", "bitsandbytes", "ninja"}
    monkeypatch.setattr(host, "is_installed", installed.__contains__)
    return installed


@pytest.fixture
def cards(tmp_path, monkeypatch):
    """Puts an nvidia-smi on the path that reports the given (name, MiB, compute capability) cards."""

    def install(*described, status=0):
        rows = [f"{i}, GPU-{i}abc, {name}, {mib}, {cap}, 570.86" for i, (name, mib, cap) in enumerate(described)]
        program = tmp_path / "nvidia-smi"
        program.write_text("\n".join(["#!/bin/sh", *(f"echo '{row}'" for row in rows), f"exit {status}\n"]))
        program.chmod(program.stat().st_mode | stat.S_IXUSR)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        host._query.cache_clear()

    return install


@pytest.fixture(scope="session")
def planned():
    """The recipe and plan for a command line such as "dpo model=zephyr hw=t4"."""

    def plan(line, rows=None):
        stage, *overrides = line.split()
        return choose(Request(stage, overrides).compose, rows)

    return plan

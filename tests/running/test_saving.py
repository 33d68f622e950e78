"""Sharing a checkpoint's hashing among ranks, and naming what went wrong in a save."""

import json
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from alignment import checkpoints
from alignment.errors import OutOfMemory, RunFailed
from alignment.files import file_hash
from alignment.running import launch, model_writer, worker
from alignment.runs import Run
from alignment.training import checkpointing

SETTINGS = ("train.max_steps=3", "train.save_steps=2")
FILES = st.dictionaries(st.text("abc", min_size=1, max_size=3), st.integers(0, 1000))


@given(FILES, st.integers(1, 9))
def test_no_share_exceeds_an_even_one_by_more_than_a_file(files, ranks):
    for share in checkpoints.deal([files] * ranks):
        assert sum(files[name] for name in share) <= sum(files.values()) / ranks + max(files.values(), default=0)


@given(st.lists(FILES, min_size=1, max_size=5))
def test_each_file_goes_to_one_rank_that_sees_it(seen):
    shares = checkpoints.deal(seen)
    assert sorted(name for share in shares for name in share) == sorted(set().union(*seen))
    assert all(set(share) <= set(own) for share, own in zip(shares, seen, strict=True))


def test_sealing_takes_known_hashes_and_reads_the_rest(tmp_path):
    (partial := tmp_path / "partial").mkdir()
    for name in "ab":
        (partial / name).write_text(name)
    folder = checkpoints.folder_for(tmp_path, 1)
    checkpoints.seal(partial, checkpoints.Checkpoint(folder, 1, "ddp", 2), 1, {"b": "known"})
    assert json.loads((folder / "manifest.json").read_text())["files"] == {"a": file_hash(folder / "a"), "b": "known"}


@pytest.mark.parametrize(
    ("error", "reported"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"), OutOfMemory),
        (torch.AcceleratorError("CUDA error: out of memory\nFor debugging consider"), OutOfMemory),
        (torch.distributed.DistBackendError("NCCL error\nLast error:\nCuda failure 2 'out of memory'"), OutOfMemory),
        (torch.AcceleratorError("CUDA error: an illegal memory access was encountered"), torch.AcceleratorError),
        (torch.distributed.DistBackendError("NCCL error: unhandled system error"), torch.distributed.DistBackendError),
    ],
)
@pytest.mark.parametrize("where", [(checkpointing, "save_state"), (model_writer, "whole")], ids=["checkpoint", "model"])
@pytest.mark.sample(4)
def test_a_device_error_in_a_save_is_not_a_full_disk(lab, monkeypatch, where, error, reported):
    def fail(*args):
        raise error

    monkeypatch.setattr(*where, fail)
    with pytest.raises(reported) as caught:
        worker.work(lab.opened("sft", "train.max_steps=2", "train.save_steps=1"))
    assert "disk" not in str(caught.value)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_torchs_own_report_of_a_full_disk_is_recognised(lab, monkeypatch):
    monkeypatch.setattr(checkpointing, "save_state", lambda *args: torch.save(torch.ones(1 << 16), "/dev/full"))
    with pytest.raises(RunFailed, match="step 2 .*free some disk space"):
        lab.train("sft", *SETTINGS)


@pytest.fixture
def faulty(monkeypatch):
    monkeypatch.setattr(launch, "WORKER", "tests.running.faulty_rank")
    return lambda fault: monkeypatch.setenv("FAULT", fault)


@pytest.mark.slow
@pytest.mark.parametrize("sharding", ["ddp", "zero3"])
def test_ranks_share_the_hashing_and_outwait_the_process_groups_timeout(lab, faulty, monkeypatch, sharding):
    faulty("slow:0")
    monkeypatch.setenv("HASH_LOG", str(log := lab.folder / "hashed"))
    assert lab.train("sft", *SETTINGS, "hw.devices=2", f"hw.sharding={sharding}").model.is_dir()
    ranks, files = zip(*(line.split(" ", 1) for line in log.read_text().splitlines()), strict=True)
    assert set(ranks) == {"0", "1"} and len(set(files)) == len(files)


@pytest.mark.slow
def test_a_flush_that_fails_on_one_rank_seals_nothing(lab, faulty):
    faulty("full:1")
    with pytest.raises(RunFailed, match="step 2 .*No space left"):
        lab.train("sft", *SETTINGS, "hw.devices=2", name="run")
    run = Run(lab.folder / "run")
    assert not checkpoints.sizes(run.checkpoints) and not list(run.checkpoints.glob("step-*"))

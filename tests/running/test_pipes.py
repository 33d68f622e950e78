import os
import subprocess
import sys
from unittest.mock import Mock

import pytest

from alignment import cli


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_reader_that_leaves_ends_the_command_quietly(unbuffered):
    reader, writer = os.pipe()
    os.close(reader)
    command, variables = [sys.executable, "-m", "alignment", "list"], {**os.environ, "PYTHONUNBUFFERED": unbuffered}
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, env=variables, check=False)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_any_other_broken_pipe_is_still_a_failure(monkeypatch):
    monkeypatch.setattr("alignment.running.jobs.carry_out", Mock(side_effect=BrokenPipeError))
    with pytest.raises(BrokenPipeError):
        cli.main(["dpo"])

import pytest

from alignment.running import jobs
from tests.support import plan_of


@pytest.mark.parametrize(("stage", "steps"), [("dpo", 3), ("kto", 6)])
def test_the_stored_plan_has_the_steps_and_time_of_the_prepared_rows(lab, stage, steps):
    at_full_length = jobs.decide(lab.request(stage, "train.max_length=512", "hw.tflops=1e-4"))[2]
    stored = plan_of(lab.opened(stage, "train.max_length=512", "hw.tflops=1e-4"))
    assert (stored.lengths, stored.steps) == ("counted", steps)
    assert 0 < stored.step_seconds < at_full_length.step_seconds / 4

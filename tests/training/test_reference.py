import os
import shutil
import signal

import pytest

from alignment.results.policy import Policy
from alignment.training import reference
from alignment.training.trainer import StepTrainer
from tests.training.test_guards import fails, spoil_weights


@pytest.fixture
def passes(monkeypatch, tmp_path):
    """Counts forward passes by a starting model, in training and in the closing evaluation."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    counted = []

    def counting(score):
        def wrapper(self, answers):
            counted.extend([answers] if isinstance(self, StepTrainer) or not self.origin.chain else [])
            return score(self, answers)

        return wrapper

    for kind in (StepTrainer, Policy):
        monkeypatch.setattr(kind, "score", counting(kind.score))
    return counted


def test_a_sweep_over_beta_rate_or_epochs_makes_no_reference_pass(lab, passes):
    lab.train("dpo", "data.eval_fraction=0.2")
    assert passes
    passes.clear()
    lab.train("dpo", "data.eval_fraction=0.2", "loss.beta=0.5", "train.lr=1e-4", "train.epochs=2", "lora.r=2")
    assert not passes


@pytest.mark.sample(2)
@pytest.mark.parametrize("change", ["hw.precision=bf16", "method=qlora", "model.template=tulu", "weights"])
def test_other_weights_tokens_or_precision_are_scored_afresh(lab, passes, tiny, tmp_path, change):
    lab.model = shutil.copytree(lab.model, tmp_path / "model")
    lab.train("dpo")
    passes.clear()
    if change == "weights":
        shutil.copy(tiny(seed=1) / "model.safetensors", lab.model)
    lab.train("dpo", *([] if change == "weights" else [change]))
    assert sum(map(len, passes)) == 22


def test_only_the_rows_that_a_short_run_sees_are_scored(lab, passes):
    lab.train("dpo", "train.max_steps=1")
    assert sum(map(len, passes)) == 8


def test_a_damaged_cache_file_is_ignored(lab, passes):
    first = lab.train("dpo")
    for file in reference.cache_dir("reference").rglob("*.json"):
        file.write_text(file.read_text().replace("-", "-1"))
    assert lab.train("dpo").metrics() == first.metrics()


def test_a_stop_request_ends_the_reference_pass_and_keeps_its_scores(lab, passes, monkeypatch):
    score = StepTrainer.score

    def stopped_in_the_third(self, answers):
        if len(passes) == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        return score(self, answers)

    with monkeypatch.context() as patch:
        patch.setattr(StepTrainer, "score", stopped_in_the_third)
        run = lab.train("dpo", "hw.micro_batch=1", name="run", status=75)
    assert len(passes) == 3 and not run.metrics()
    assert lab.train("dpo", "hw.micro_batch=1", name="run").record()["status"] == "finished"
    assert len(passes) == 11


@pytest.mark.parametrize("stage", ["dpo", "kto"])
def test_an_overflow_ends_the_reference_pass_at_once(lab, passes, stage):
    spoil_weights(lab, "model.layers.0.mlp.up_proj.weight", lambda weight: weight * 3e38 * 40)
    fails(lab, stage, "hw.micro_batch=1", match="starting model's log-probabilities are not finite.*starting weights")
    assert len(passes) == 1

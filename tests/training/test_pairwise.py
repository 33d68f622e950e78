"""A stage that brings only a loss trains as a shipped one does."""

import pytest
import torch
import torch.nn.functional as F

from alignment.errors import RunFailed
from alignment.running.worker import work
from alignment.specs import STAGES, Rows, Stage, register
from alignment.training.stages.pairwise import PairTrainer
from tests.support import Lab, distance
from tests.training.test_against_trl import Trace


@pytest.fixture
def own_stage():
    def made(pair_loss, **fields):
        trainer = type("Own", (PairTrainer,), {"pair_loss": pair_loss})
        register(Stage(name="own", summary="", rows=Rows.PAIRS, trainer=trainer, losses=("x",), measured="", **fields))
        return "own"

    yield made
    STAGES.specs.pop("own", None)


def dpo_loss(self, chosen, rejected):
    margin = self.recipe.loss.beta * (chosen.log_ratio - rejected.log_ratio)
    return -F.logsigmoid(margin), {"longer": chosen.tokens > rejected.tokens}


def traced(lab, stage, *overrides):
    work(lab.opened(stage, "train.max_steps=3", *overrides), (trace := Trace(),))
    return trace


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("family", "setting"),
    [("llama", "method=lora"), ("llama", "hw.share_prefixes=false"), ("mixtral", "method=full")],
)
def test_dpo_written_as_a_pair_loss_is_dpo(lab, tiny, own_stage, family, setting):
    lab = Lab(lab.folder, tiny(family), lab.data)
    ours, dpo = (
        traced(lab, each, setting, "hw.micro_batch=2") for each in (own_stage(dpo_loss, reference=True), "dpo")
    )
    assert len(ours.gradients) == 3
    for mine, expected in zip(ours.gradients, dpo.gradients, strict=True):
        assert distance(mine, expected) < 1e-4
    assert ("aux_loss" in ours.losses[0]) == (family == "mixtral")
    assert 0 < sum(line["longer"] for line in ours.losses) < 3
    for mine, expected in zip(ours.losses[1:], dpo.losses[1:], strict=True):
        assert {name: mine[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)


def test_the_nll_of_the_chosen_answers_is_sft(lab, own_stage):
    ours = traced(
        lab, own_stage(lambda self, chosen, rejected: chosen.nll), "hw.micro_batch=1", "train.global_batch=11"
    )
    sft = traced(lab, "sft", "train.global_batch=11")
    for mine, expected in zip(ours.gradients, sft.gradients, strict=True):
        assert distance(mine, expected) < 1e-4
    assert [line["loss"] for line in ours.losses] == pytest.approx([line["loss"] for line in sft.losses], rel=1e-5)


def test_mezo_takes_a_pair_loss_too(lab, own_stage):
    ours, dpo = (traced_slopes(lab, each) for each in (own_stage(dpo_loss, reference=True), "dpo"))
    assert ours == pytest.approx(dpo, rel=1e-2)


def traced_slopes(lab, stage):
    work(run := lab.opened(stage, "train.max_steps=2", "method=mezo", "train.lr=1e-5"))
    return [line["projected_gradient"] for line in run.metrics()]


@pytest.mark.parametrize(
    ("pair_loss", "message"),
    [
        (lambda self, chosen, rejected: (rejected.log_prob - chosen.log_prob).sum(), "one value of 'loss' for each"),
        (lambda self, chosen, rejected: (chosen.nll, {"gap": 0.5}), "one value of 'gap' for each"),
        (lambda self, chosen, rejected: -chosen.log_ratio, "reference=True"),
    ],
)
def test_a_loss_that_is_written_wrongly_is_told_so(lab, own_stage, pair_loss, message):
    with pytest.raises(RunFailed, match=message):
        traced(lab, own_stage(pair_loss))


def test_a_loss_that_may_reach_zero_says_so(lab, own_stage):
    def met_after_one_step(self, chosen, rejected):
        return torch.relu(chosen.nll - 100 * self.state.global_step)

    assert traced(lab, own_stage(met_after_one_step, losses_reaching_zero=("x",)), "train.max_steps=5").losses
    with pytest.raises(RunFailed, match="exactly 0"):
        traced(lab, own_stage(met_after_one_step), "train.max_steps=5")

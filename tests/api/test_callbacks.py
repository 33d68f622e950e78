import pickle
import threading

import pytest
from transformers import TrainerCallback

import alignment
from alignment import checkpoints
from tests.support import distance, weights_of


class At(TrainerCallback):
    def __init__(self, step, action, event="on_step_end", rank=0):
        self.step, self.action, self.rank = step, action, rank
        setattr(self, event, self.act)

    def act(self, args, state, control, **kwargs):
        if (state.global_step, args.process_index) == (self.step, self.rank):
            self.action(control)


def stop(control):
    control.should_training_stop = True


def fail(control):
    raise ZeroDivisionError("mine")


def test_callbacks_see_every_step_and_cannot_derail_the_run(train):
    seen = []

    class Meddling(TrainerCallback):
        def on_init_end(self, args, state, control, **kwargs):
            seen.append("made")

        def on_step_end(self, args, state, control, **kwargs):
            control.should_log, control.should_evaluate = False, True
            return control

        def on_log(self, args, state, control, logs, model, **kwargs):
            if "loss" in logs:
                seen.append((state.global_step, logs.pop("loss"), state.log_history[-1]["loss"]))

    run = train("dpo", callbacks=[Meddling])
    assert seen == ["made", *((line["step"], line["loss"], line["loss"]) for line in run.metrics())] and len(seen) == 4
    assert distance(weights_of(run), weights_of(train("dpo", output_dir="plain"))) == 0 and len(seen) == 4


@pytest.mark.parametrize(
    ("event", "flag"),
    [("on_step_end", "should_training_stop"), ("on_log", "should_training_stop"), ("on_log", "should_epoch_stop")],
)
def test_a_callback_s_stop_saves_and_raises(train, event, flag):
    with pytest.raises(alignment.Stopped, match="The same call resumes") as raised:
        train("sft", callbacks=[At(2, lambda control: setattr(control, flag, True), event)])
    run = pickle.loads(pickle.dumps(raised.value)).run
    assert (run.status, run.verdict, checkpoints.newest(run.checkpoints).step) == ("interrupted", None, 2)
    assert not run.model.exists()


def test_a_stop_at_the_last_step_cuts_nothing_short(train):
    assert train("sft", "train.max_steps=1", callbacks=[At(1, stop)]).status == "finished"


def test_a_callback_can_ask_for_a_checkpoint(train, tmp_path):
    saved = []
    asking = At(1, lambda control: setattr(control, "should_save", True))
    looking = At(3, lambda control: saved.extend(tmp_path.glob("run/checkpoint*/*")))
    train("sft", callbacks=[asking, looking], output_dir="run")
    assert saved == [checkpoints.folder_for(tmp_path / "run/checkpoints", 1)]


@pytest.mark.parametrize(
    ("step", "event", "saved"), [(2, "on_log", 2), (3, "on_train_end", 3), (1, "on_step_begin", None)]
)
def test_a_callback_s_exception_is_the_caller_s_and_keeps_a_whole_step(train, step, event, saved):
    with pytest.raises(ZeroDivisionError, match="mine"):
        train("sft", callbacks=[At(step, fail, event)], output_dir="run")
    run = alignment.Run("run")
    assert (run.status, getattr(checkpoints.newest(run.checkpoints), "step", None)) == ("failed", saved)
    if saved == 3:
        assert distance(weights_of(train("sft", output_dir="run")), weights_of(train("sft"))) == 0


def test_a_callback_that_cannot_travel_is_refused(train):
    with pytest.raises(alignment.UserError, match="cannot be sent to the other ranks"):
        train("sft", "hw.devices=2", callbacks=[At(1, threading.Lock())])


def on_rank_one(action):
    """Defined in a function, so it travels by value, as one from a notebook does."""

    class OnRankOne(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if args.process_index == 1:
                action(control)

    return OnRankOne()


@pytest.mark.slow
def test_one_rank_s_callback_stops_them_all(train):
    asking = on_rank_one(lambda control: setattr(control, "should_training_stop", True))
    with pytest.raises(alignment.Stopped) as raised:
        train("sft", "hw.devices=2", callbacks=[asking])
    checkpoint = checkpoints.newest(raised.value.run.checkpoints)
    assert (checkpoint.step, checkpoint.world_size) == (1, 2)


@pytest.mark.slow
@pytest.mark.parametrize("steps", [1, 3])
def test_one_rank_s_exception_reaches_the_caller(train, steps):
    with pytest.raises(alignment.RunFailed, match=r"(?s)failed on rank 1.*ZeroDivisionError"):
        train(
            "sft",
            "hw.devices=2",
            f"train.max_steps={steps}",
            callbacks=[on_rank_one(lambda _: 1 / 0)],
            output_dir="run",
        )
    assert checkpoints.newest(alignment.Run("run").checkpoints).step == 1

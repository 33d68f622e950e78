"""Whole runs of rloo and grpo: learning, the reference, resuming, rewards and guards."""

import json
import shutil

import pytest
import torch

from alignment.errors import RunFailed, UserError
from alignment.judging.prompts import Prompt
from alignment.judging.scorers import load_scorer
from alignment.recipe.compose import Request
from alignment.recipe.rewards import STAND_IN
from alignment.running import jobs
from alignment.running.worker import work
from alignment.runs import Run
from tests.running.test_resume import At, assert_identical, snapshot
from tests.support import load_plainly
from tests.training.online_support import ONLINE, online_lab, recorded_samples


@pytest.fixture
def online(lab):
    return online_lab(lab)


def reward_file(lab, body, arguments="completions"):
    (file := lab.folder / "reward.py").write_text(f"def score({arguments}):\n    return {body}\n")
    return f"online.reward={file}:score"


def stopped(lab, stage, step, *overrides):
    run = lab.opened(stage, *overrides, name="run")
    work(run, (At(step, run.stop_file.touch),))
    assert not run.model.exists()
    return run


@pytest.mark.parametrize("stage", ONLINE)
@pytest.mark.sample(1)
def test_a_toy_reward_rises(online, stage):
    reward = reward_file(online, "[text.count('e') for text in completions]")
    settings = ("method=full", "train.lr=1e-2", "train.max_steps=15", "online.samples_per_prompt=8", "loss.beta=0.01")
    rewards = [line["rewards/score/mean"] for line in online.train(stage, reward, *settings).metrics()]
    assert sum(rewards[-3:]) > 3 * sum(rewards[:2]) > 0


@pytest.mark.parametrize(("stage", "method"), [("rloo", "qlora"), ("grpo", "full")])
def test_a_stopped_run_resumes_to_the_same_bits(online, stage, method):
    settings = (f"method={method}", "train.max_steps=4", "lora.dropout=0.1")
    run = stopped(online, stage, 2, *settings)
    online.train(stage, *settings, name="run")
    assert_identical(run, online.train(stage, *settings))
    assert run.metrics()[0]["kl"] == 0 != run.metrics()[2]["kl"]


@pytest.mark.parametrize("method", ["lora", pytest.param("full", marks=pytest.mark.slow)])
def test_the_reference_is_the_sft_policy_also_after_a_resume(online, method):
    sft = online.train("sft", "online.reward=null", "model.template=chatml", "train.lr=1e-2")
    settings = (f"model.path={sft.folder}", "model.template=null", f"method={method}", "train.lr=1e-2")
    stopped(online, "rloo", 2, *settings)
    with recorded_samples() as steps:
        online.train("rloo", *settings, name="run")
    start = load_plainly(sft)
    for sample in steps[0][0]:
        with torch.no_grad():
            logits = start(input_ids=torch.tensor([[*sample.prompt, *sample.ids]])).logits[0, len(sample.prompt) - 1 :]
        expected = logits.log_softmax(-1)[range(len(sample.ids)), sample.ids]
        assert sample.reference == pytest.approx(expected.tolist(), abs=1e-4)
        assert abs(sample.kl) > 1e-3


def test_a_reward_run_scores_in_its_own_template_and_may_not_change(online):
    judge = online.train("reward", "online.reward=null", "model.template=question_answer", "train.max_steps=1")
    settings = (f"online.reward={judge.folder}", "train.max_steps=2")
    with recorded_samples() as steps:
        run = stopped(online, "rloo", 1, *settings)
    trainer = online.built("rloo", *settings).trainer
    row, group = trainer.step_rows(0)[0], steps[0][0]
    texts = [trainer.chat.reply_text(sample.prompt, sample.ids) for sample in group]
    expected = load_scorer(str(judge.folder)).score([Prompt((), json.loads(row["turns"]))] * 3, texts)
    assert [sample.reward for sample in group] == pytest.approx(expected, abs=1e-5)
    assert f"rewards/{judge.folder.name}/mean" in run.metrics()[0]

    shutil.copy(run.tokenizer / "chat_template.jinja", judge.model)
    with pytest.raises(UserError, match="has changed since"):
        online.train("rloo", *settings, name="run")


def test_a_function_gets_its_rows_and_replies_end_at_the_turns_marker(online):
    online.data = online.folder / "sums.csv"
    online.data.write_text("question,answer\n" + "".join(f"{n}+{n},{2 * n:03}\n" for n in range(4)))
    body = "[len(c) + 1000 * (a == f'{2 * int(p[0]):03}') for p, c, a in zip(prompts, completions, answer)]"
    with recorded_samples() as steps:
        run = online.train("grpo", reward_file(online, body, "prompts, completions, answer"), "train.max_length=40")
    samples = [sample for group in steps[0] for sample in group]
    assert all(1000 <= sample.reward < 2000 for sample in samples)
    stops = run.record()["tokens"]["stop_ids"]
    assert {sample.stopped for sample in samples} == {True, False}
    for sample in samples:
        assert [token in stops for token in sample.ids] == [False] * (len(sample.ids) - 1) + [sample.stopped]
        assert sample.stopped or len(sample.ids) == min(8, 40 - len(sample.prompt))


def test_a_changed_function_is_refused_until_it_is_accepted(online):
    helper = online.folder / "measures_of_length.py"
    helper.write_text("def measure(text):\n    return len(text)\n")
    reward = reward_file(online, "list(map(measure, completions))\nfrom measures_of_length import measure")
    run = stopped(online, "rloo", 1, reward)
    helper.write_text("def measure(text):\n    return -len(text)\n")
    before = snapshot(run)
    with pytest.raises(UserError, match="accept_changed_reward=true"):
        online.train("rloo", reward, name="run")
    assert snapshot(run) == before
    online.train("rloo", reward, "online.accept_changed_reward=true", name="run")
    assert any("changed after step 1" in line for line in run.record()["deviations"])
    helper.write_text("measure = len\n")
    with pytest.raises(UserError, match="has finished"):
        online.train("rloo", reward, name="run")


def test_a_reward_that_never_varies_stops_the_run_and_can_be_mended(online):
    with pytest.raises(RunFailed, match=r"in 2 step\(s\), online.reward gave .* the same reward \(last 0.1\)"):
        online.train("rloo", reward_file(online, "[0.1] * len(completions)"), "train.max_steps=2", name="run")
    assert [line["grad_norm"] for line in Run(online.folder / "run").metrics()] == [0]
    online.train("rloo", reward_file(online, "list(map(len, completions))"), "train.max_steps=2", name="run")


def test_samples_that_never_end_stop_a_run_that_masks_them(online, tiny):
    settings = (f"model.path={tiny()}", "online.max_new_tokens=2", "trl.mask_truncated_completions=true")
    with pytest.raises(RunFailed, match="mask_truncated_completions leaves them out"):
        online.train("grpo", *settings, "train.max_steps=2", "train.global_batch=2")


def test_a_sparse_reward_trips_no_guard_across_a_resume(online):
    counting = "[len(text) * (next(calls) // 12 == 4) for text in completions]\ncalls = iter(range(999))"
    settings = (reward_file(online, counting), "train.max_steps=7", "data.first_rows=8")
    stopped(online, "grpo", 5, *settings)
    lines = online.train("grpo", *settings, name="run").metrics()
    assert [line["frac_reward_zero_std"] < 1 for line in lines] == [False] * 4 + [True] + [False] * 2
    assert [line["loss"] for line in lines[:4]] == [0] * 4


@pytest.mark.parametrize("stage", ONLINE)
def test_the_worst_case_pass_has_full_samples_and_no_gradient(online, stage):
    trainer = online.built(stage, "method=full").trainer
    batch = trainer.trial_batch(trainer.step_rows(0))
    assert [len(sample.ids) for sample in batch["samples"]] == [8] * 12
    trainer.training_step(trainer.model, batch)
    assert not any(parameter.grad.any() for parameter in trainer.model.parameters())


def test_training_needs_a_reward_that_is_there(online):
    for reward, message in (("null", "needs a reward"), ("absent.py:f", "no file"), (online.model, "gives no score")):
        with pytest.raises(UserError, match=message):
            online.train("rloo", f"online.reward={reward}", name="run")
        assert not (online.folder / "run").exists()


@pytest.mark.parametrize("reward", ["null", pytest.param("./runs/not-yet-trained", marks=pytest.mark.slow)])
def test_a_rehearsal_has_a_stand_in_for_a_reward_out_of_reach(online, capsys, reward):
    settings = ["model=zephyr", "hw=a100_80g", "smoke=true", f"online.reward={reward}", "online.max_new_tokens=4"]
    settings += ["train.global_batch=2", "eval.prompts=2", f"output_dir={online.folder / 'run'}"]
    assert jobs.train(Request("grpo", settings)) == 0
    assert "The reward is a stand-in" in capsys.readouterr().out
    assert [line["step"] for line in Run(online.folder / "run").metrics()] == [1, 2]


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        "llama method=int8",
        "llama method=freeze",
        "llama method=galore galore.rank=4",
        "llama method=full hw.precision=bf16",
        "gpt2 model.template=raw train.dropout=true",
        "mixtral method=full",
        "gpt_neox",
        "mamba method=full",
    ],
)
@pytest.mark.parametrize("stage", ONLINE)
def test_other_methods_and_architectures_start_from_their_reference(lab, stage, case):
    family, *overrides = case.split()
    lines = online_lab(lab, family).train(stage, "train.lr=1e-2", *overrides).metrics()
    assert abs(lines[0]["kl"]) < 1e-6 < abs(lines[-1]["kl"])
    assert all(line["grad_norm"] > 0 for line in lines)


def test_a_filler_pass_adds_nothing_however_unlikely_its_tokens(lab):
    trainer = lab.built("grpo", f"online.reward={STAND_IN}", "online.temperature=0.001").trainer
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train()
    trainer.compute_loss(trainer.model, trainer.trial_batch([trainer.filler])).backward()
    gradients = [each.grad for each in trainer.model.parameters() if each.grad is not None]
    assert gradients and not any(each.any() for each in gradients)

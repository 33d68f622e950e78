"""Several rewards in a run: how they are written, added up, shown, pinned and resumed."""

import json
import math
import shutil

import numpy as np
import pytest
import torch

from alignment.errors import RunFailed, UserError
from alignment.recipe.compose import Request
from alignment.recipe.identity import experiment_id
from alignment.recipe.rewards import STAND_IN, Reward, rewards_of, with_rehearsed_reward
from alignment.recipe.typed import from_yaml, to_yaml
from alignment.results.card import model_card
from alignment.results.reevaluation import evaluate_again
from alignment.running import pipeline
from alignment.running.download import download
from alignment.running.input_paths import places, respelled
from alignment.running.worker import work
from alignment.training import advantages
from alignment.user_code import import_source
from tests.running.test_download import classifier, hub  # noqa: F401
from tests.running.test_resume import assert_identical
from tests.support import distance
from tests.training.online_support import online_lab, recorded_samples, stock_trainer
from tests.training.test_against_trl import Trace
from tests.training.test_online_runs import online, stopped  # noqa: F401

# ruff: noqa: F811
slow = pytest.mark.slow
FUNCTIONS = """
def tokens(completion_ids, **kwargs):
    return [None if ids[0] % 3 == 0 else sum(ids) % 7 for ids in completion_ids]

async def late(completion_ids, trainer_state, log_metric, **kwargs):
    log_metric("step", trainer_state.global_step)
    return [None if ids[0] % 2 else len(ids) + trainer_state.global_step for ids in completion_ids]

def length(completions, solution):
    return [len(turns[0]["content"]) + 100 * gold.isdigit() for turns, gold in zip(completions, solution)]

def never(completions):
    return [None] * len(completions)
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "mine.py").write_text(FUNCTIONS)
    return tmp_path / "mine.py"


def composed(*overrides, **more):
    return Request("grpo", ["hw=cpu", *overrides], **more).compose()


def test_the_command_line_and_yaml_say_the_same(tmp_path):
    recipe = composed("online.reward=[answer,0.2*format,-1e-2*a.py:f,b.py:f,{path:me/tone,weight:0,label:Calm,name:t}]")
    assert rewards_of(recipe) == [
        Reward("answer", 1, None, "answer"),
        Reward("format", 0.2, None, "format"),
        Reward("a.py:f", -0.01, None, "f"),
        Reward("b.py:f", 1, None, "f_2"),
        Reward("me/tone", 0, "Calm", "t"),
    ]
    assert experiment_id(from_yaml(to_yaml(recipe))) == experiment_id(recipe)
    (yaml := tmp_path / "mine.yaml").write_text("online:\n  reward:\n  - answer\n  - 0.2 * format\n")
    assert rewards_of(composed(recipe_file=str(yaml))) == rewards_of(recipe)[:2]
    assert rewards_of(composed("online.reward=2*a.py:f", recipe_file=str(yaml))) == [Reward("a.py:f", 2, None, "f")]
    moved = respelled(recipe, {"online.reward.2": "/a.py:f", "online.reward.4": "you/tone"})
    assert moved.online.reward[2] == "-1e-2*/a.py:f" and places(moved)["online.reward.4"] == "you/tone"
    rehearsed = rewards_of(with_rehearsed_reward(recipe, own_data=True))
    assert [each.spec for each in rehearsed] == ["answer", "format", *[STAND_IN] * 3]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("online.reward=answer,format", "Write a list"),
        ("online.reward=[answer*2]", "weight in front"),
        ("online.reward={answer:1}", "Write a list"),
        ("online.reward=[answer,0.2]", "names no reward"),
        ("online.reward=[0*answer]", "Every weight"),
        ("online.reward=[{path:answer,weigth:2}]", "Did you mean 'weight'"),
        ("online.reward=[{path:answer,weight:nan}]", "finite"),
        ("online.reward=[answer,http://127.0.0.1/v1]", "cannot be an address"),
        ("online.reward=[a/b,a/c] online.reward_label=x", "each takes its own"),
        ("online.unstopped_penalty=-1", "0 or more"),
    ],
)
def test_rewards_that_make_no_sense(overrides, message):
    with pytest.raises(UserError, match=message):
        composed(*overrides.split())


def test_a_sample_without_a_reward_is_as_if_it_had_not_been_drawn():
    for rewards in np.random.default_rng(0).normal(size=(20, 3, 4)):
        gaps = np.insert(np.insert(rewards, 0, np.nan, axis=1), 1, np.nan, axis=0)
        for method, setting in [(advantages.leave_one_out, each) for each in (True, False)] + [
            (advantages.group_relative, each) for each in ("group", "batch", "none")
        ]:
            expected = np.insert(np.insert(method(rewards, setting), 0, 0, axis=1), 1, 0, axis=0)
            assert method(gaps, setting) == pytest.approx(expected)


@pytest.mark.parametrize(
    "case",
    [
        "grpo loss.type=grpo loss.beta=0",
        pytest.param("rloo loss.beta=0.5", marks=slow),
        pytest.param("grpo loss.type=dr_grpo loss.beta=0 trl.scale_rewards=batch", marks=slow),
        pytest.param("rloo loss.beta=0.5 trl.normalize_advantages=true", marks=slow),
    ],
)
def test_weights_and_none_are_as_in_stock_trl(online, file, case):
    stage, *overrides = case.split()
    settings = ("train.max_steps=2", "hw.micro_batch=3", "train.lr=1e-2", "train.adam_epsilon=1e-2")
    run = online.opened(stage, f"online.reward=[{file}:tokens,-0.5*{file}:late]", *settings, *overrides)
    with recorded_samples() as steps:
        work(run, (ours := Trace(),))
    samples = [sample for step in steps for group in step for sample in group]
    assert {sum(map(math.isnan, sample.rewards.values())) for sample in samples} == {0, 1, 2}
    assert all(sample.trained != math.isnan(sample.reward) for sample in samples)
    stock, module = stock_trainer(run, steps), import_source(str(file))

    def late(**given):
        with pytest.raises(StopIteration) as ended:
            module.late(**given).send(None)
        return ended.value.value

    stock.reward_funcs, stock.reward_func_names = [module.tokens, late], ["tokens", "late"]
    stock.reward_weights, stock.reward_processing_classes = torch.tensor([1, -0.5]), [None, None]
    stock.add_callback(theirs := Trace(ours.start))
    stock.train()
    for mine, expected in zip(ours.gradients, theirs.gradients, strict=True):
        assert distance(mine, expected) < 1e-4
    for mine, expected in zip(ours.losses, theirs.losses, strict=True):
        names = [name for name in expected if "reward" in name and (stage, name) != ("rloo", "frac_reward_zero_std")]
        assert len(names) >= 6 and mine["logged/step"] == expected["step"]
        assert [mine[name] for name in names] == pytest.approx([expected[name] for name in names], abs=1e-5)


def sums(lab, answered=True):
    rows = [[{"role": "user", "content": f"{n}+{n}"}, {"role": "assistant", "content": f"{2 * n}"}] for n in range(16)]
    lab.data = lab.folder / "sums.jsonl"
    lab.data.write_text("".join(json.dumps({"messages": row[: 1 + answered]}) + "\n" for row in rows))


def test_each_reward_has_its_own_curve_and_figure(online, file):
    sums(online)
    judge = classifier(online.folder / "tone")
    settings = [f"online.reward=[0.5*{file}:length,2*{judge},0*answer,{file}:never]", "online.unstopped_penalty=10"]
    settings += ["train.max_steps=2", "data.eval_rows=6", "train.eval_steps=2", "eval.enabled=true"]
    run = online.train("grpo", *settings, f"eval.judge={file}:length")
    for line, prefix in ((run.metrics()[0], ""), (run.metrics()[-1], "eval_")):
        length, tone = (line[f"{prefix}rewards/{name}/mean"] for name in ("length", "tone"))
        penalty = 10 * line[f"{prefix}completions/clipped_ratio"]
        assert length >= 100 and penalty and line[f"{prefix}reward"] == pytest.approx(length / 2 + 2 * tone - penalty)
        assert f"{prefix}rewards/answer/mean" in line and f"{prefix}rewards/never/mean" not in line
    result = json.loads(run.eval_file.read_text())
    assert result["reward"] == pytest.approx(result["rewards/length"] / 2 + 2 * result["rewards/tone"])
    assert result["judge_score"] == result["rewards/length"] >= 100 and "rewards/answer" in result["figures"]
    assert (run.folder / "report.html").read_text().count("Reward: tone") >= 3
    card = model_card(run, {})
    assert "2*tone" in card and str(online.folder) not in card


def test_data_without_a_gold_answer_is_refused_before_training(online, file):
    sums(online, answered=False)
    for reward in ("[format,answer]", f"{file}:length"):
        with pytest.raises(UserError, match="data.columns.completion=NAME"):
            online.train("grpo", f"online.reward={reward}", name="run")
        assert not (online.folder / "run").exists()


def test_the_column_that_the_refusal_says_to_name_is_taken(online):
    online.data = online.folder / "sums.csv"
    online.data.write_text("prompt,tally\n" + "".join(f"{n}+{n}?,{2 * n}\n" for n in range(4)))
    with pytest.raises(UserError, match="data.columns.completion=NAME"):
        online.opened("grpo", "online.reward=answer")
    assert online.opened("grpo", "online.reward=answer", "data.columns.completion=tally").exists()


@slow
def test_a_reward_that_never_applies_stops_the_run(online, file):
    with pytest.raises(RunFailed, match="returned None for all"):
        online.train("grpo", f"online.reward={file}:never", "train.max_steps=2")


@slow
def test_several_rewards_resume_to_the_same_bits_and_may_not_change(online, file):
    settings = (f"online.reward=[format,{file}:tokens,0.1*{file}:late]", "train.max_steps=3")
    run = stopped(online, "grpo", 1, *settings)
    file.write_text(FUNCTIONS + "\n")
    with pytest.raises(UserError, match=r"The reward, \S+tokens and \S+late, has changed"):
        online.train("grpo", *settings, name="run")
    file.write_text(FUNCTIONS)
    online.train("grpo", *settings, name="run")
    assert_identical(run, online.train("grpo", *settings))


def test_a_pipelines_reward_stage_can_be_one_of_several(tmp_path):
    typed = [
        "model=stackllama",
        "stages=[sft,reward,rloo]",
        "online.reward=[format,0.5*reward]",
        f"output_dir={tmp_path}",
    ]
    runs = pipeline.requests(pipeline.lay_out(Request("sft", typed)))
    assert pipeline.overrides.parse(runs["rloo"].overrides)["online.reward"] == ["format", f"0.5*{tmp_path}/reward"]


def test_a_reward_and_a_judge_on_the_hub_keep_their_commits(hub, lab, tmp_path):
    lab, first = online_lab(lab), classifier(tmp_path / "first")
    commits = {f"{name}@main": hub.publish(name, first) for name in ("owner/reward", "owner/judge")}
    settings = ["online.reward=[format,owner/reward]", "eval.judge=owner/judge", "eval.enabled=true"]
    settings += ["train.max_steps=2", "data.eval_rows=2", "train.eval_steps=0"]
    run = stopped(lab, "grpo", 1, *settings)
    # What the Hub serves from now on could not even be loaded.
    broken = shutil.copytree(first, tmp_path / "broken")
    (broken / "config.json").write_text("{}")
    for name in ("owner/reward", "owner/judge"):
        hub.publish(name, broken)
    hub.connect(True)
    download(lab.request("grpo", *settings, name="run"))
    lab.train("grpo", *settings, name="run")
    result = evaluate_again(run.folder, [])[0]
    assert run.record()["commits"] == run.recipe().commits == commits
    assert result["judge_commit"] == commits["owner/judge@main"] and {"reward", "win_rate"} <= result["figures"].keys()


@slow
def test_a_run_stops_its_samples_on_the_models_own_stop_ids(online):
    online.model = shutil.copytree(online.model, online.folder / "model")
    (online.model / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(300, 400))}))
    with recorded_samples() as steps:
        online.train("grpo", "train.max_steps=1")
    samples = [sample for group in steps[0] for sample in group]
    assert any(sample.stopped and 300 <= sample.ids[-1] < 400 for sample in samples)
    assert not any(300 <= token < 400 for sample in samples for token in sample.ids[:-1])

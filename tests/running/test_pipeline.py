import shlex
from pathlib import Path

import pytest

from alignment import cli
from alignment.errors import UserError
from alignment.planning.planner import choose
from alignment.recipe.compose import Request
from alignment.recipe.overrides import parse
from alignment.running import jobs, pipeline
from alignment.runs import Run


def commands(*overrides, **options):
    runs = pipeline.requests(pipeline.lay_out(Request("sft", list(overrides), **options)))
    return {stage: parse(request.overrides) for stage, request in runs.items()}


@pytest.fixture
def started(monkeypatch):
    """Stages train in this process. Lists those that were started."""
    stages = []

    def run(request):
        stages.append(request.stage)
        return cli.main(request.arguments())

    monkeypatch.setattr(pipeline, "run_apart", run)
    return stages


def test_each_stage_starts_from_the_last_policy_and_the_reward_feeds_the_online_one(tmp_path):
    runs = commands("published=stackllama-ppo", f"output_dir={tmp_path}")
    assert [run["published"] for run in runs.values()] == ["stackllama-sft", "stackllama-rm", "stackllama-ppo"]
    assert [run.get("model.path") for run in runs.values()] == [None, str(tmp_path / "sft"), str(tmp_path / "sft")]
    assert [run.get("online.reward") for run in runs.values()] == [None, None, str(tmp_path / "reward")]
    assert list(commands("model=stackllama")) == ["sft", "reward", "rloo"]
    assert list(commands("published=stackllama-rl")) == ["sft", "reward", "ppo"]
    assert list(commands("model=zephyr")) == ["sft", "dpo"]
    assert list(commands("published=stackllama-ppo", "stages=[sft,reward]")) == ["sft", "reward"]


def test_ppos_own_keys_and_those_addressed_to_it_both_reach_it_alone():
    given = "model=stackllama stages=sft,reward,ppo ppo.lam=0.5 ppo.ppo.value=reward ppo.train.lr=1e-6"
    runs = commands(*given.split())
    assert [runs["ppo"][key] for key in ("ppo.lam", "ppo.value", "train.lr")] == [0.5, "reward", 1e-6]
    assert not any("ppo" in key for stage in ("sft", "reward") for key in runs[stage])


def test_overrides_reach_the_stages_that_they_are_for(tmp_path):
    given = "model=zephyr stages=sft,dpo,grpo dpo.train.lr=1e-6 train.lr=1e-5 sft.data=deita model.revision=v1"
    more = ["hub.push=a/b", "online.reward=f.py:f", f"dpo.output_dir={tmp_path}"]
    sft, dpo, grpo = commands(*given.split(), *more).values()
    assert [run["train.lr"] for run in (sft, dpo, grpo)] == [1e-5, 1e-6, 1e-5]
    for key, owner in (("data", sft), ("model.revision", sft), ("hub.push", grpo), ("online.reward", grpo)):
        assert [run for run in (sft, dpo, grpo) if key in run] == [owner], key
    assert dpo["output_dir"] == grpo["model.path"] == str(tmp_path)


def test_a_reward_model_that_is_yet_to_train_is_planned_for():
    _, plan = choose(
        pipeline.lay_out(Request("sft", ["published=stackllama-ppo", "hw=a100_80g"]))["rloo"].ahead().compose
    )
    assert plan.memory_gib["reward"] == pytest.approx(2 * (6738415616 - 32000 * 4096) / 2**30, abs=0.01)


def test_the_default_folder_follows_the_experiments_and_not_the_hardware():
    def folder(*overrides):
        return Path(commands("model=zephyr", *overrides)["dpo"]["output_dir"]).parent

    assert folder() == folder("hw=t4") != folder("dpo.loss.beta=0.3")


def test_later_stages_keep_the_default_models_settings():
    assert pipeline.lay_out(Request("sft"))["dpo"].recipe.data.path == "bundled:demo"


def test_a_recipe_file_reaches_every_stage(tmp_path):
    (file := tmp_path / "mine.yaml").write_text("published: smollm2-135m-dpo\nstages: {dpo: {train: {seed: 3}}}")
    stages = pipeline.lay_out(Request("sft", recipe_file=str(file))).values()
    assert [(stage.recipe.published, stage.recipe.train.seed) for stage in stages] == [
        ("smollm2-135m-sft", 42),
        ("smollm2-135m-dpo", 3),
    ]


def test_a_plan_shows_commands_that_compose_and_no_deviation_for_its_own_runs(tmp_path, capsys):
    asked = ["pipeline", "published=smollm2-135m-dpo", "hw=a100_80g", f"output_dir={tmp_path / 'a b'}", "--plan"]
    assert cli.main(asked) == 0
    out = capsys.readouterr().out
    assert "override" not in out and "start:" not in out and not list(tmp_path.iterdir())
    sft, dpo = (shlex.split(line)[2:] for line in out.splitlines() if line.startswith("Command:"))
    assert Request(sft[0], sft[1:]).compose().output_dir == parse(dpo[1:])["model.path"] == str(tmp_path / "a b/sft")
    assert cli.main(["pipeline", "published=tulu3-70b-dpo", "hw=t4", "--plan"]) == 2


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("dpo.train.lrr=1", "At the dpo stage.*train.lr"),
        ("train.packing=true", "At the dpo stage.*is for sft"),
        ("dpo.data.path=missing.csv", "At the dpo stage.*no file"),
        ("sft.method=qlora dpo.method=int8", "At the dpo stage.*another quantization"),
        ("stages=sft,rloo", "At the rloo stage.*online.reward"),
        ("stages=sft,rloo online.reward=missing.py:f", "At the rloo stage.*missing.py"),
        ("kto.train.lr=1", "the stages are sft, dpo"),
        ("stages=sft,dop", "There is no stage 'dop'"),
        ("stages=dpo,dpo", "twice"),
        ("dpo.smoke=true", "all of them"),
        ("sft.output_dir=same dpo.output_dir=same", "Two stages"),
        ("published=stackllama-ppo stages=sft,dpo", "sft, then reward, then rloo"),
    ],
)
def test_a_mistake_in_any_stage_is_refused_before_the_first(overrides, message, lab, started):
    with pytest.raises(UserError, match=message):
        pipeline.train(lab.request("sft", *overrides.split(), name="all"))
    assert not started and not (lab.folder / "all").exists()


def test_a_pipeline_goes_on_from_where_it_stopped(lab, started, monkeypatch):
    request = lab.request("sft", "eval.enabled=false", name="all")
    sft, dpo = Run(lab.folder / "all/sft"), Run(lab.folder / "all/dpo")
    launch = jobs.launch.launch
    with monkeypatch.context() as patch:
        patch.setattr(
            jobs.launch, "launch", lambda run, *more: launch(run, *more) if run.folder.name == "sft" else None
        )
        assert pipeline.train(request) == jobs.STOPPED
    trained = sft.metrics_file.stat().st_mtime_ns
    assert pipeline.train(request) == 0
    assert sft.metrics_file.stat().st_mtime_ns == trained
    assert [link["stage"] for link in dpo.record()["chain"]] == ["sft", "dpo"]
    assert dpo.origin().adapter == str(sft.model)


def test_a_failed_stage_ends_the_pipeline(lab, monkeypatch):
    asked = []
    monkeypatch.setattr(pipeline, "run_apart", lambda request: asked.append(request.stage) or 1)
    assert pipeline.train(lab.request("sft")) == 1
    assert asked == ["sft"]


@pytest.mark.slow
def test_the_reward_run_of_a_pipeline_rewards_its_online_stage(lab, started):
    assert pipeline.train(lab.request("sft", "stages=sft,reward,rloo", "online.max_new_tokens=4", name="all")) == 0
    rloo = Run(lab.folder / "all/rloo")
    assert rloo.recipe().online.reward == str(lab.folder / "all/reward")
    assert [link["stage"] for link in rloo.record()["chain"]] == ["sft", "rloo"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["stackllama-ppo", "smollm2-135m-dpo"])
def test_a_published_pipeline_rehearses_each_stage_from_the_one_before(name, tmp_path):
    assert cli.main(["pipeline", f"published={name}", "smoke=true", f"output_dir={tmp_path}"]) == 0
    for folder in tmp_path.iterdir():
        record = Run(folder).record()
        assert record["chain"][0]["stage"] == "sft"
        assert not [line for line in record["deviations"] if line.startswith(("override", "start: H", "start: h"))]

"""Whole runs of ppo: learning, the value model, the KL coefficient, resuming, saving and refusals."""

import json

import pytest
import torch
from transformers import AutoModelForSequenceClassification, BertConfig, LlamaConfig, TrainerCallback

from alignment import api
from alignment.errors import RunFailed, UserError
from alignment.models.sharded import trainable
from alignment.models.speed import unwrap_adapter
from alignment.models.tiny import cached_tiny_form, tiny_model, tiny_tokenizer
from alignment.models.value import is_value_weight
from alignment.recipe.compose import Request
from alignment.recipe.identity import experiment_id
from alignment.recipe.shape import config_of
from alignment.running.worker import work
from scripts import record_ppo_reference
from tests.running.test_resume import assert_identical
from tests.support import distance, load_plainly, weights_of
from tests.training.online_support import online_lab, recorded_samples
from tests.training.test_against_trl import Trace
from tests.training.test_online_runs import reward_file, stopped
from tests.training.test_online_steps import alone
from tests.training.test_same_experiment import assert_same

slow = pytest.mark.slow
BRIEF = ("train.max_steps=2", "online.epochs=2")


@pytest.fixture
def online(lab):
    return online_lab(lab)


def pipeline(online, method="lora", reward_method=None, template="chatml"):
    """The settings of PPO after sft and reward, and that reward run, which adds tokens of its own."""
    first = ("online.reward=null", "train.lr=1e-2", "train.max_steps=2")
    sft = online.train("sft", *first, f"method={method}", f"model.template={template}")
    start = (f"model.path={sft.folder}", "model.template=null")
    reward = online.train("reward", *first, *start, f"method={reward_method or method}", "model.template=gemma")
    return (*start, f"method={method}", f"online.reward={reward.folder}", "ppo.value=reward", *BRIEF), reward


class Keep(TrainerCallback):
    def on_train_end(self, *args, model, **kwargs):
        self.model = unwrap_adapter(model)


def test_a_toy_reward_rises_from_one_sample_a_prompt(online):
    reward = reward_file(online, "[text.count('e') for text in completions]")
    settings = ("method=full", "train.lr=3e-3", "train.max_steps=16", "train.global_batch=11", "loss.beta=0.01")
    settings += ("online.samples_per_prompt=1", "train.schedule=constant", "ppo.value_lr=3e-2", "train.eval_steps=0")
    lines = online.train("ppo", reward, *settings).metrics()
    rewards = [line["reward"] for line in lines]
    assert sum(rewards[-3:]) > 2 * sum(rewards[:3]) > 0
    assert lines[0]["val/explained_variance"] == pytest.approx(0)  # Every value is the same at first.
    assert {"kl", "entropy", "policy/clipfrac_avg", "policy/approxkl_avg", "loss/value_avg"} <= lines[-1].keys()


@pytest.mark.parametrize(
    "case",
    ["lora", *(pytest.param(each, marks=slow) for each in ("qlora", "int8", "full", "full lora", "lora full"))],
)
def test_a_separate_value_model_starts_as_the_reward_model_and_shares_an_adapters_base(online, case):
    settings, reward = pipeline(online, *case.split())
    with recorded_samples() as steps:
        work(run := online.opened("ppo", *settings), (keep := Keep(), trace := Trace()))
    judge = load_plainly(reward)
    for sample in (sample for group in steps[0] for sample in group):
        ids = torch.tensor([[*sample.prompt, *sample.ids]])
        with torch.no_grad():
            inner = unwrap_adapter(judge)
            expected = inner.score(inner.model(input_ids=ids).last_hidden_state)[0, len(sample.prompt) - 1 :, 0]
        assert sample.values == pytest.approx(expected.tolist(), abs=2e-2 if case == "int8" else 1e-4)
    moved = {name for name, value in trace.gradients[-1].items() if value.any()}
    assert {"value_model.score.weight"} < {
        name.removeprefix("base_model.model.") for name in moved if is_value_weight(name)
    }

    policy = {weight.data_ptr() for name, weight in keep.model.named_parameters() if not is_value_weight(name)}
    layers = keep.model.value_model.backbone.layers
    frozen = [weight.data_ptr() in policy for weight in layers.parameters() if not weight.requires_grad]
    assert not any(weight.data_ptr() in policy for weight in trainable(keep.model.value_model).values())
    assert (bool(frozen) and all(frozen)) == (case in ("lora", "qlora", "int8"))
    assert not any(map(is_value_weight, weights_of(run)))
    assert load_plainly(run)(input_ids=ids).logits.isfinite().all()


@slow
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_separate_value_models_gradient_does_not_depend_on_the_micro_batch_or_the_path(online, family):
    """Of another architecture than the policy's, it takes the plain path."""
    for part in (tiny_model(family, seed=3), tiny_tokenizer()):
        part.save_pretrained(online.folder / "other")
    reward = online.train("reward", "online.reward=null", *[f"model.path={online.folder}/other"] * (family != "llama"))
    first, *others = (
        alone(
            online, "ppo", f"online.reward={reward.folder}", "ppo.value=reward", *(f"hw.{pin}" for pin in pins.split())
        )
        for pins in ("micro_batch=5", "micro_batch=1 checkpointing=true", "micro_batch=2 share_prefixes=false")
    )
    for run in others:
        assert_same(run, first)


@slow
@pytest.mark.parametrize("model", ["qwen3_5_0_8b", "gpt_oss_20b"])
def test_a_separate_value_model_follows_the_policys_fast_path_on_recurrent_layers_and_experts(online, model):
    shape = Request("ppo", [f"model={model}"]).compose("lora").model.shape
    online.model = cached_tiny_form(config_of(shape))
    reward = online.train("reward", "online.reward=null", "train.lr=1e-2")
    settings = (f"online.reward={reward.folder}", "ppo.value=reward", "online.epochs=2", "trl.router_aux_loss_coef=0.0")
    fast, plain = (alone(online, "ppo", *settings, f"hw.share_prefixes={each}") for each in ("true", "false"))
    assert fast.record()["fast_path"]
    assert_same(fast, plain)


@pytest.mark.parametrize("value", ["head", pytest.param("reward", marks=slow)])
def test_a_stopped_run_resumes_to_the_same_bits_with_its_adapted_kl_coefficient(online, value):
    settings = pipeline(online)[0] if value == "reward" else ()
    settings += ("train.max_steps=4", "online.epochs=2", "online.mini_batches=2", "lora.dropout=0.1", "loss.beta=0.2")
    settings += ("ppo.kl_target=1e-3", "ppo.kl_horizon=24", "ppo.value_lr=1e-2", "train.lr=1e-2")
    run = stopped(online, "ppo", 2, *settings)
    online.train("ppo", *settings, name="run")
    assert_identical(run, online.train("ppo", *settings))
    lines = run.metrics()
    assert lines[0]["objective/kl"] == 0 and lines[0]["objective/kl_coef"] == 0.2
    for before, after, samples in zip(lines, lines[1:], (12, 12, 9), strict=False):
        error = min(0.2, max(-0.2, before["objective/kl"] / 1e-3 - 1))
        assert after["objective/kl_coef"] == pytest.approx(before["objective/kl_coef"] * (1 + error * samples / 24))


def test_a_constant_added_to_the_reward_changes_nothing(online):
    runs = []
    for offset in (0, 50):
        file = online.folder / f"plus{offset}.py"
        file.write_text(f"def score(completions):\n    return [{offset} + len(text) / 9 for text in completions]\n")
        runs.append(online.train("ppo", *BRIEF, f"online.reward={file}:score", "train.adam_epsilon=1e-4"))
    assert runs[1].metrics()[0]["reward"] == pytest.approx(runs[0].metrics()[0]["reward"] + 50)
    assert distance(*map(weights_of, runs)) < 1e-5


def test_the_value_model_has_its_own_learning_rate(online):
    settings = ("train.max_steps=1", "online.epochs=1", "train.lr=1e-3", "ppo.value_lr=0.25", "loss.beta=0")
    work(run := online.opened("ppo", *settings), (keep := Keep(),))
    # Adam's first update moves each weight by its learning rate.
    assert keep.model.value_model.score.weight.abs().max().item() == pytest.approx(0.25, rel=1e-3)
    ups = [value.abs().max().item() for name, value in weights_of(run).items() if "lora_B" in name]
    assert max(ups) == pytest.approx(1e-3 * 16 / 4, rel=1e-3)
    assert run.metrics()[0]["learning_rate"] == 1e-3 and "objective/kl" not in run.metrics()[0]


def test_a_moving_value_model_does_not_hide_a_policy_that_stands_still(online):
    with pytest.raises(RunFailed, match="weights have not moved"):
        online.train("ppo", *BRIEF, "train.lr=1e-30", "ppo.value_lr=1e-2")


def test_a_constant_reward_stops_the_run(online):
    with pytest.raises(RunFailed, match="the same reward"):
        online.train("ppo", *BRIEF, reward_file(online, "[0.1] * len(completions)"), "online.samples_per_prompt=1")


def test_the_worst_case_pass_reaches_the_value_model_and_has_no_gradient(online):
    trainer = online.built("ppo", "method=full").trainer
    trainer.training_step(trainer.model, trainer.trial_batch(trainer.step_rows(0)))
    assert not any(parameter.grad.any() for parameter in trainer.model.parameters())


@slow
def test_a_run_is_validated_and_judged_and_it_and_its_checkpoints_export_without_the_value_model(online):
    settings = (*BRIEF, "method=full", "eval.enabled=true", "data.eval_fraction=0.4", "train.eval_steps=1")
    run = stopped(online, "ppo", 1, *settings)
    api.export(run.checkpoints / "step-000001", online.folder / "early")
    online.train("ppo", *settings, name="run")
    assert "eval_reward" in run.metrics()[-1] and "reward" in json.loads(run.eval_file.read_text())["figures"]
    api.export(run.folder, online.folder / "last")
    start, early, last = map(weights_of, (online.model, online.folder / "early", online.folder / "last"))
    assert 0 < distance(early, start) < distance(last, start)


@slow
@pytest.mark.parametrize(
    "case",
    [
        "llama method=int8",
        "llama method=qlora",
        "llama lora.use_dora=true",
        "llama method=freeze",
        "llama method=galore galore.rank=4",
        "llama method=full hw.precision=bf16",
        "llama model.template=chatml hw.checkpointing=true",
        "gpt2 model.template=raw train.dropout=true",
        "opt",
        "gemma2",
        "mixtral method=full",
        "gpt_neox",
        "mamba method=full",
    ],
)
def test_other_methods_and_architectures_start_from_their_reference(lab, case):
    family, *overrides = case.split()
    run = online_lab(lab, family).train("ppo", "train.lr=1e-2", "online.epochs=2", *overrides)
    lines = run.metrics()
    assert abs(lines[0]["kl"]) < 1e-6 < abs(lines[-1]["kl"])
    assert all(line["grad_norm"] > 0 for line in lines) and lines[-1]["val/explained_variance"] != 0
    assert not any(map(is_value_weight, weights_of(run)))


def test_a_value_model_needs_a_causal_reward_model_with_the_policys_tokens(online):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    rewards = {
        "is no causal model": (BertConfig(**sizes, num_labels=1), tiny_tokenizer()),
        "probabilities of labels": (LlamaConfig(**sizes, id2label={0: "bad", 1: "good"}), tiny_tokenizer()),
        "mean something else": (record_ppo_reference.model(scorer=True).config, record_ppo_reference.tokenizer()),
    }
    for number, (message, (config, tokenizer)) in enumerate(rewards.items()):
        for part in (AutoModelForSequenceClassification.from_config(config), tokenizer):
            part.save_pretrained(online.folder / f"reward{number}")
        with pytest.raises(UserError, match=message):
            online.train("ppo", "ppo.value=reward", f"online.reward={online.folder}/reward{number}", name="run")
    with pytest.raises(UserError, match="names only functions"):
        online.train("ppo", "ppo.value=reward", name="run")
    assert not (online.folder / "run" / "run.json").exists()


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("ppo ppo.value=critic", "no ppo.value=critic"),
        ("ppo ppo.kl_estimator=k2", "no ppo.kl_estimator=k2"),
        ("ppo ppo.lam=1.5", "from 0 to 1"),
        ("ppo ppo.value_weight=0", "above 0"),
        ("ppo train.global_batch=1", "2 or more"),
        ("ppo online.samples_per_prompt=0", "above 0"),
        ("ppo ppo.kl_target=6 loss.beta=0", "would stay 0"),
        ("ppo ppo.kl_horizon=500", "Add ppo.kl_target"),
        ("ppo ppo.kl_target=6 ppo.kl_horizon=10", "one step has 64"),
        ("ppo method=galore ppo.value_lr=1e-3", "would ignore ppo.value_lr"),
        ("ppo method=freeze ppo.value=reward", "would ignore ppo.value,"),
        ("ppo method=mezo", "mezo"),
        ("grpo ppo.lam=0.5", "would ignore ppo.lam"),
    ],
)
def test_bad_settings_are_refused(case, message):
    stage, *overrides = case.split()
    with pytest.raises(UserError, match=message):
        Request(stage, ["model=zephyr", "method=lora", *overrides]).compose()


def test_its_keys_belong_to_the_experiment():
    ids = [experiment_id(Request("ppo", ["model=zephyr", *keys]).compose("lora")) for keys in ([], ["ppo.lam=0.5"])]
    assert ids[0] != ids[1]

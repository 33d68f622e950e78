"""On fixed rollouts PPO equals the last TRL that had it. scripts/record_ppo_reference.py wrote the expected values."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from alignment.running.worker import work
from alignment.training.rollouts import Sample
from alignment.training.stages.ppo import Ppo
from scripts import record_ppo_reference as fixed
from tests.support import Lab
from tests.training.test_against_trl import Trace

OUR_KEYS = {
    "learning_rate": "train.lr", "num_ppo_epochs": "online.epochs", "num_mini_batches": "online.mini_batches",
    "missing_eos_penalty": "online.unstopped_penalty", "kl_coef": "loss.beta", "cliprange": "online.clip",
    "cliprange_value": "ppo.value_clip", "vf_coef": "ppo.value_weight", "temperature": "online.temperature",
}  # fmt: skip
# TRL averages the others over padding too.
OF_THE_ROLLOUT = ("objective/kl", "objective/entropy", "objective/non_score_reward", "objective/rlhf_reward")
OF_THE_UPDATES = ("loss/policy_avg", "loss/value_avg", "policy/clipfrac_avg", "val/clipfrac_avg")


def close(ours, theirs):
    return float((ours - theirs).norm() / theirs.norm()) < 1e-4


@pytest.mark.parametrize(
    ("case", "hardware"),
    [("separate", "hw.micro_batch=3"), ("head", "hw.micro_batch=16"), ("options", "hw.share_prefixes=false")],
)
def test_advantages_losses_and_gradients_equal_trls(tmp_path, monkeypatch, case, hardware):
    for name in ("policy", "reward"):
        for part in (fixed.model(scorer=name == "reward"), fixed.tokenizer()):
            part.save_pretrained(tmp_path / name)
    (prompts := tmp_path / "prompts.txt").write_text("".join(f"w{a} w{b}\n" for a in range(3, 7) for b in range(3, 11)))
    settings = dict(fixed.CASES[case])
    keys = [f"ppo.value={'head' if settings.pop('shared', False) else 'reward'}", hardware]
    keys += [f"{OUR_KEYS.get(name, f'ppo.{name}')}={value}" for name, value in settings.items()]
    keys += [f"train.global_batch={fixed.PROMPTS}", f"online.max_new_tokens={fixed.LIMIT}", "train.max_grad_norm=0"]
    keys += [f"train.adam_epsilon={fixed.ADAM_EPSILON}", f"train.seed={fixed.SEED}", f"online.reward={tmp_path}/reward"]
    run = Lab(tmp_path, tmp_path / "policy", prompts).opened("ppo", "method=full", "model.template=raw", *keys)

    steps, losses, compute_loss = [], {}, Ppo.compute_loss

    def sample(self, step, rows):
        steps.append([Sample(prompt, ids, stopped=ids[-1] == fixed.STOP) for prompt, ids in fixed.rollout(step)])
        return [steps[-1][row["place"]] for row in rows]

    def recording(self, *args, **kwargs):
        loss = compute_loss(self, *args, **kwargs)
        losses[len(trace.gradients)] = losses.get(len(trace.gradients), 0) + loss.item()
        return loss

    monkeypatch.setattr(Ppo, "sample", sample)
    monkeypatch.setattr(Ppo, "compute_loss", recording)
    monkeypatch.setattr("alignment.judging.scorers.NetworkScorer.score", lambda _, prompts, texts: fixed.reward(texts))
    work(run, (trace := Trace(),))

    expected = load_file(fixed.RECORD)
    for step, samples in enumerate(steps):
        ours = torch.nn.utils.rnn.pad_sequence([torch.tensor(each.token_advantages) for each in samples], True)
        assert close(ours, expected[f"{case}/advantages/{step}"])
    assert list(losses.values()) == pytest.approx(expected[f"{case}/losses"].tolist(), rel=1e-4, abs=1e-6)
    for ours, theirs in zip(trace.gradients, expected[f"{case}/gradients"], strict=True):
        assert close(torch.cat([ours[name].flatten() for name in sorted(ours)]), theirs)
    with safe_open(fixed.RECORD, "pt") as file:
        logs = json.loads(file.metadata()["logs"])[case]
    # The rollouts reach what they are meant to test.
    assert abs(logs[-1]["objective/kl"]) > 0.01
    assert all(max(line[name] for line in logs) > 0.01 for name in ("policy/clipfrac_avg", "val/clipfrac_avg"))
    for ours, theirs in zip(trace.losses, logs, strict=True):
        # TRL gives mini-batches of unequal length the same weight in its log.
        for name in (*OF_THE_ROLLOUT, *(OF_THE_UPDATES if settings["num_mini_batches"] == 1 else ())):
            assert ours[name] == pytest.approx(theirs[name], rel=1e-4, abs=1e-5), name
        assert ours["reward"] == pytest.approx(theirs["objective/scores"], rel=1e-4)

"""Reward models of the architectures for which transformers has no class."""

import dataclasses

import pytest
import torch

from alignment.judging.prompts import Prompt
from alignment.judging.scorers import load_scorer
from alignment.models import shared_prefix
from alignment.models.architecture import auto_class, config_from, skeleton
from alignment.models.reward_head import RewardHead
from alignment.models.route import route_of
from alignment.models.tiny_config import tiny_config
from alignment.results.export import export
from tests.current_models import CURRENT, PARAMETERS, config_of
from tests.models.test_current import TWO_STEPS, export_here
from tests.models.test_multimodal import documented, slow, stop_after_one_step
from tests.support import distance, weights_of


@pytest.mark.parametrize("name", [each if "granite" in each else pytest.param(each, marks=slow) for each in CURRENT])
def test_a_score_takes_the_place_of_the_head(name):
    config = config_from(config_of(name))
    model, text = skeleton(config, scorer=True), config.get_text_config()
    head = 0 if config.tie_word_embeddings else text.vocab_size * text.hidden_size
    assert model.num_parameters() == PARAMETERS[name] - head + text.hidden_size
    assert model.get_output_embeddings() is None and not model.can_generate()


@pytest.mark.parametrize("family", ["granite", "llama4_text"])
def test_a_row_scores_alike_alone_and_padded_on_either_side(family):
    config = tiny_config({"model_type": family}, num_labels=1)
    model, row = auto_class(config, scorer=True).from_config(config).eval(), list(range(3, 12))
    assert isinstance(model, RewardHead)
    ids = torch.tensor([[*row, 7, 7], [7, 7, *row]])
    mask = torch.tensor([[1] * 9 + [0] * 2, [0] * 2 + [1] * 9])
    alone = model.score(model.base_model(input_ids=ids[:1, :9]).last_hidden_state[:, -1])
    torch.testing.assert_close(model(input_ids=ids, attention_mask=mask).logits, alone.expand(2, 1))
    torch.testing.assert_close(model(input_ids=ids[:1, :9]).logits, alone)


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("granite4_1_30b", "lora"),
        *(pytest.param(name, "full", marks=slow) for name in ("ministral3_8b", "gemma4_e2b", "nemotron3_nano")),
    ],
)
def test_it_resumes_and_judges_as_its_export_does(lab, current, monkeypatch, name, method):
    settings = (f"model.path={current(name)}", f"method={method}", *TWO_STEPS)
    stop_after_one_step(lab, monkeypatch, "reward", *settings)
    run, unbroken = (lab.train("reward", *settings, name=each) for each in ("stopped", "unbroken"))
    assert distance(weights_of(run), weights_of(unbroken)) < 1e-6

    folder = export_here(run, lab.folder / "my-reward-model", monkeypatch)
    assert "trust_remote_code=True" in (folder / "README.md").read_text()
    model = documented("my-reward-model", lab.folder, monkeypatch)
    (folder / "modeling_reward.py").write_text("raise SystemExit('A judge must not run this.')")
    question, replies = [{"role": "user", "content": "What is water?"}], ["Wet.", "It is many of the light."]
    for judge in (load_scorer(str(run)), load_scorer(str(folder))):
        rows = [judge._conversations([Prompt([], question)], [reply])[0]["input_ids"] for reply in replies]
        expected = [model(input_ids=torch.tensor([row])).logits.item() for row in rows]
        assert judge.score([Prompt([], question)] * 2, replies) == pytest.approx(expected, abs=1e-5)


@slow
def test_its_export_loads_in_a_process_of_its_own_and_trains_on(lab, current):
    run = lab.train("reward", f"model.path={current('qwen3_vl_4b')}", "method=qlora", *TWO_STEPS)
    assert export(run, lab.folder / "export")["largest"] < 1e-3
    again = lab.train("reward", f"model.path={lab.folder / 'export'}", "method=full", "train.lr=1e-6", *TWO_STEPS)
    torch.testing.assert_close(
        weights_of(again)["score.weight"], weights_of(lab.folder / "export")["score.weight"], atol=1e-5, rtol=0
    )


def test_a_judge_takes_the_fast_path_only_where_it_agrees(lab, monkeypatch, capsys):
    run, asked = lab.train("reward", *TWO_STEPS), [Prompt([], [{"role": "user", "content": "What is water?"}])] * 2
    sound, replies = load_scorer(str(run)), ["Wet.", "It is many of the light."]
    expected = sound.score(asked, replies)
    assert not route_of(sound.model).is_plain

    def reversed_positions(*given, build=shared_prefix.build_layout):
        layout = build(*given)
        return dataclasses.replace(layout, positions=layout.positions[::-1].copy())

    monkeypatch.setattr(shared_prefix, "build_layout", reversed_positions)
    judge = load_scorer(str(run))
    assert route_of(judge.model).is_plain and "self-check rejected" in capsys.readouterr().err
    assert judge.score(asked, replies) == pytest.approx(expected, abs=1e-6)

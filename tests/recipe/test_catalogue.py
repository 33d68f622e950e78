"""The shipped models whose architecture is a file in recipes/configs."""

import json
import sys

import pytest
import yaml

from alignment import cli
from alignment.paths import shipped
from alignment.planning.planner import choose
from alignment.recipe.compose import Request
from alignment.recipe.groups import Groups
from alignment.recipe.shape import Shape, count_parameters
from alignment.specs import STAGES
from tests.current_models import config_of
from tests.support import ROOT

# As the Hub counts each checkpoint. Where that holds more than transformers loads, a comment says what is left out.
PARAMETERS = {
    "qwen3_0_6b": 596_049_920,  # Like the next, as its base model. The chat model stores the tied head again.
    "qwen3_1_7b": 1_720_574_976,
    "qwen3_4b": 4_022_468_096,
    "qwen3_8b": 8_190_735_360,
    "qwen3_14b": 14_768_307_200,
    "qwen3_32b": 32_762_123_264,
    "qwen3_30b_a3b": 30_532_122_624,
    "qwen3_5_0_8b": 852_985_920,  # From Qwen3.5 on, without the layer for multi-token prediction.
    "qwen3_5_2b": 2_213_241_664,
    "qwen3_5_4b": 4_539_265_536,
    "qwen3_5_9b": 9_409_813_744,
    "qwen3_5_27b": 27_356_728_560,
    "qwen3_5_35b_a3b": 35_107_181_936,
    "qwen3_6_35b_a3b": 35_107_181_936,
    "qwen3_8_27b": 27_356_728_560,
    "gemma3_270m": 268_098_176,
    "gemma3_1b": 999_885_952,
    "gemma3_4b": 4_300_079_472,
    "gemma3_12b": 12_187_325_040,
    "gemma3_27b": 27_432_406_640,
    "gemma4_e2b": 5_104_297_504,  # Without buffers, or the key and value weights of layers that share another's.
    "gemma4_e4b": 7_941_100_832,
    "gemma4_12b": 11_959_730_176,
    "gemma4_26b_a4b": 25_805_933_872,
    "gemma4_31b": 31_273_086_512,
    "gpt_oss_20b": 20_914_757_184,
    "llama3_3_70b": 70_553_706_496,  # As Llama 3.1 70B.
    "smollm3_3b": 3_075_098_624,
    "olmo2_1b": 1_484_916_736,
    "olmo2_7b": 7_298_617_344,
    "olmo3_7b": 7_298_011_136,
    "olmo3_32b": 32_233_522_176,
    "phi4": 14_659_507_200,
    "smolvlm_256m": 256_484_928,
    "qwen3_vl_4b": 4_437_815_808,
    "idefics2_8b": 8_402_768_112,  # Like the next, as PEFT prints it in public logs, less the adapter.
    "idefics_9b": 8_929_679_632,
}


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_model_has_its_published_size_and_its_defaults_fit_one_h100(name):
    for stage in ("sft", "dpo"):
        recipe, plan = choose(Request(stage, [f"model={name}", "hw=h100"]).compose)
        assert recipe.model.shape.parameters == PARAMETERS[name] and plan.fits


def test_a_mixture_of_experts_trains_about_as_many_weights_as_a_dense_model_of_its_size():
    def planned(name):
        return choose(Request("dpo", [f"model={name}", "hw=a100_40g"]).compose)[1]

    dense = planned("qwen3_32b").trainable_parameters
    for name in ("qwen3_30b_a3b", "qwen3_5_35b_a3b", "qwen3_6_35b_a3b", "gemma4_26b_a4b", "gpt_oss_20b"):
        plan = planned(name)
        assert (plan.fits, plan.method, plan.offload) == (True, "qlora", False), name
        assert dense / 2 < plan.trainable_parameters < dense * 2, name


@pytest.mark.parametrize("stage", STAGES)
def test_gpt_oss_trains_without_its_heavy_router_loss(stage):
    def deviations(*overrides):
        request = Request(stage, ["model=gpt_oss_20b", "hw=h100", "method=qlora", *overrides])
        return " ".join(choose(request.compose)[1].deviations)

    assert "load-balancing" not in deviations()
    assert stage == "reward" or "(weight 0.5)" in deviations("trl.router_aux_loss_coef=0.5")


def test_a_mixture_keeps_its_settings_when_it_starts_from_other_weights(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config_of("qwen3_30b_a3b")))
    own, other = (
        Request("dpo", ["model=qwen3_30b_a3b", "method=qlora", *more]).compose()
        for more in ([], [f"model.path={tmp_path}"])
    )
    assert (own.train, own.lora) == (other.train, other.lora)


def test_every_config_names_its_source_and_agrees_with_the_facts():
    configs = {file.stem: config_of(file.stem) for file in (shipped("recipes") / "configs").glob("*.json")}
    by_id = {}
    for name, config in configs.items():
        model, _, source = config.pop("_source").partition(", from ")
        assert "/" in model and source, name
        config.pop("quantization_config", None)  # The facts leave it out.
        by_id[model] = (name, config)
    if not (facts := ROOT.parent / "shared/facts/current-models.yaml").exists():
        pytest.skip("the facts are not here")
    for fact in yaml.safe_load(facts.read_text())["models"]:
        name, config = by_id[fact["id"]]
        assert config == fact["config"] and count_parameters(Shape(config=name)) == fact["parameters"]["meta_device"]


def test_a_terminal_gets_every_choice_in_columns(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert cli.main(["list"]) == 0
    text = capsys.readouterr().out
    assert sorted(text.partition("model:\n")[2].partition("\n\n")[0].split()) == Groups().choices("model")
    assert max(map(len, text.splitlines())) < 80

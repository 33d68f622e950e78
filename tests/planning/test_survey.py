"""Plans come from the real architecture."""

import json
import subprocess
import sys

import pytest

from alignment.errors import UserError
from alignment.planning.host import GIB
from alignment.recipe import anatomy
from alignment.recipe.shape import anatomy_of, shape_from_config
from scripts import check_memory, survey_models
from scripts.memory_check import cases
from tests.current_models import CURRENT, MIXTURES, PARAMETERS, config_of

SHIPPED = survey_models.shipped_configs()
SAMPLE = {anatomy.file_name(config_of(name)) for name in ("qwen3_30b_a3b", "lfm2_5_1_2b")}
SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": 99}


@pytest.fixture
def folder(tmp_path):
    def write(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return f"model.path={tmp_path}"

    return write


def test_each_shipped_model_has_its_result_and_no_other_is_shipped():
    assert {file.name for file in survey_models.FOLDER.iterdir()} == SHIPPED.keys(), "run make docs"


@pytest.mark.parametrize(
    "name", [each if each in SAMPLE else pytest.param(each, marks=pytest.mark.slow) for each in SHIPPED]
)
def test_a_shipped_result_is_what_the_loader_gives_today(name):
    from alignment.models.survey import survey

    assert survey(SHIPPED[name]).to_json() == (survey_models.FOLDER / name).read_text(), "run make docs"


def test_shipped_models_are_planned_without_torch():
    code = (
        "import sys; from alignment import cli\n"
        "for name in ('zephyr', 'qwen3_30b_a3b', 'gemma4_e2b'):\n"
        "    cli.main(['plan', 'sft', f'model={name}', 'hw=h100', 'method=qlora'])\n"
        "sys.exit('torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "30,532,122,624 parameters" in done.stdout


@pytest.mark.parametrize("name", CURRENT)
@pytest.mark.sample(8)
def test_parameters_are_the_meta_devices_and_nothing_fits_whose_weights_do_not(planned, folder, name):
    for method, least in (("lora", 2), ("qlora", 0.5)):
        for card in ("t4", "rtx4090", "a100_40g"):
            _, plan = planned(f"dpo {folder(config_of(name))} method={method} hw={card} hw.offload=false")
            assert plan.parameters == PARAMETERS[name]
            assert plan.memory_gib["weights"] * GIB >= least * PARAMETERS[name] * 0.999
            assert not plan.fits or plan.memory_gib["weights"] < plan.budget_gib


def test_qlora_of_a_30b_mixture_fits_one_a100_and_its_lora_does_not(planned):
    _, plan = planned("dpo model=qwen3_30b_a3b hw=a100_40g method=qlora")
    assert (plan.fits, plan.sharding, plan.offload) == (True, "none", False)
    attention, experts = 2 * (2048 + 4096) + 2 * (2048 + 512), 128 * (2048 + 1536 + 768 + 2048)
    assert plan.trainable_parameters == 48 * 4 * (attention + experts)
    packed = 48 * (128 * 3 * 768 * 2048 + 2 * 2048 * (4096 + 512))
    weights = packed * 0.5625 + (plan.parameters - packed) * 2 + plan.trainable_parameters * 4
    assert plan.memory_gib["weights"] == pytest.approx(weights / GIB, abs=1e-3)
    assert "Each expert has its own adapter of rank 4." in plan.notes
    assert not planned("dpo model=qwen3_30b_a3b hw=a100_40g method=lora hw.offload=false")[1].fits


@pytest.mark.parametrize(
    ("line", "note"),
    [
        ("model=qwen3_30b_a3b method=lora lora.targets=[q_proj]", "leaves the routed experts without adapters"),
        ("model=qwen3_30b_a3b method=int8", "cannot quantize most of this model's weights: mlp.experts.gate_up_proj"),
        ("model=gpt_oss_20b method=qlora", "MXFP4 weights are dequantized as they load, and then quantized"),
        ("model=gemma3_4b method=lora", "parameters of its towers are loaded, and stay as they are"),
    ],
)
def test_the_plan_says_what_is_left_alone(planned, line, note):
    assert note in " ".join(planned(f"dpo hw=h100 {line}")[1].notes)


def test_a_heavy_router_loss_is_pointed_out(planned, folder):
    line = f"dpo hw=h100 {folder(config_of('gpt_oss_20b'))}"
    assert "router's loss a weight of 0.9" in " ".join(planned(line)[1].notes)
    plan = planned(f"{line} trl.router_aux_loss_coef=0")[1]
    assert "router" not in " ".join(plan.notes + plan.deviations)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("model=qwen3_8b lora.targets=[q_prj,v_proj]", "'q_prj', which matches no layer"),
        ("model=phi4 lora.targets=[q_proj]", "This model has: down_proj, gate_up_proj, o_proj, qkv_proj"),
        ("model=qwen3_30b_a3b lora.use_dora=true", "cannot hold DoRA and LoRA on stacked experts"),
    ],
)
def test_adapters_that_the_loader_would_refuse_are_refused_at_planning(planned, line, message):
    with pytest.raises(UserError, match=message):
        planned(f"dpo hw=h100 method=lora {line}")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (config_of("qwen3_4b") | {"quantization_config": {"quant_method": "gptq"}}, "already quantized with gptq"),
        (SMALL | {"model_type": "llama", "num_key_value_heads": 3}, "4 attention heads cannot share 3"),
        (SMALL | {"model_type": "bert"}, "attend to later ones"),
        (SMALL | {"model_type": "megatron-bert"}, "attend to later ones"),
        ({"model_type": "t5"}, "does not describe a decoder-only language model"),
        (SMALL | {"model_type": "qwen99"}, "has no architecture of type 'qwen99'"),
        (SMALL | {"model_type": "qwen99", "auto_map": {"AutoConfig": "own.Config"}}, "model.trust_remote_code=true"),
        (SMALL, "has no model_type"),
    ],
)
def test_what_cannot_be_trained_is_refused_at_planning(planned, folder, config, message):
    with pytest.raises(UserError, match=message):
        planned(f"sft hw=h100 {folder(config)}")


def test_a_model_is_built_once_for_all_checkpoints_of_its_config(monkeypatch):
    from alignment.models import survey

    config, built, own = SMALL | {"model_type": "llama", "vocab_size": 101}, [], survey.survey
    monkeypatch.setattr(survey, "survey", lambda values: built.append(values) or own(values))
    first = anatomy.surveyed(config)
    monkeypatch.setattr(anatomy, "_known", {})  # As in another process.
    assert anatomy.surveyed(config | {"dtype": "float16", "eos_token_id": 7}).to_json() == first.to_json()
    assert len(built) == 1
    assert (
        anatomy.surveyed(config | {"vocab_size": 102}).dimensions["parameters"] == first.dimensions["parameters"] + 128
    )

    monkeypatch.setattr(anatomy, "_known", {})
    [file] = anatomy.cache_dir("anatomy").rglob(anatomy.file_name(config))
    file.write_text(file.read_text()[:100])
    assert anatomy.surveyed(config).to_json() == first.to_json()


def test_attention_that_the_fast_path_does_not_serve_is_planned_on_the_plain_one(planned, folder):
    _, plan = planned(f"sft hw=h100 {folder({'model_type': 'bloom', 'hidden_size': 64, 'n_layer': 2, 'n_head': 4})}")
    assert not plan.share_prefixes
    assert any("plain padded path" in note for note in plan.notes)


def test_a_layer_that_loops_over_tokens_is_traced_on_few(monkeypatch):
    from alignment.models import survey_pass

    config = {"model_type": "mamba", "hidden_size": 16, "num_hidden_layers": 1, "state_size": 4, "vocab_size": 99}
    monkeypatch.setattr(survey_pass, "_MOST_OPERATIONS", 200)
    monkeypatch.setattr(survey_pass, "_FEW_TOKENS", 8)
    [layer] = anatomy_of(shape_from_config(config)).kinds
    assert layer.kept.at(4) > 32 * 4 * 4  # At least the state after each token.


@pytest.mark.parametrize(
    ("name", "method", "layers"),
    [
        ("lfm2_5_1_2b", "qlora", 3),
        pytest.param("qwen3_30b_a3b", "qlora", 1, marks=pytest.mark.slow),
        pytest.param("gpt_oss_20b", "lora", 2, marks=pytest.mark.slow),
    ],
)
def test_activations_match_a_trace_of_a_few_layers(name, method, layers):
    """`scripts/check_memory.py --part current` traces all twenty at full size."""
    from scripts.memory_check import traced

    case = cases.Case("sft", name, method, 1, 1024, checkpointing=False, layers=layers)
    assert abs(traced.compare(case)["error"]) < check_memory.OWN_LIMIT


@pytest.mark.parametrize("name", MIXTURES)
def test_a_token_meets_only_its_own_experts(name):
    found = anatomy_of(shape_from_config(config_of(name)))
    assert 2e9 < found.active_parameters < 4e9


@pytest.mark.parametrize(
    ("stage", "method", "tied"),
    [
        ("sft", "lora", False),
        ("sft", "lora", True),
        ("reward", "lora", False),
        ("sft", "full", False),
        ("sft", "freeze", False),
    ],
)
def test_a_runs_plan_counts_the_rows_of_new_tokens(lab, tiny, stage, method, tied):
    model = f"model.path={tiny(tie_word_embeddings=tied)}"
    quick = ("train.max_steps=1", "eval.enabled=false", "freeze.layers=1")
    run = lab.train(stage, model, f"method={method}", "model.template=llama3", *quick)
    assert run.record()["tokens"]["new_ids"]
    assert json.loads(run.plan_file.read_text())["trainable_parameters"] == run.record()["parameters"]["trainable"]

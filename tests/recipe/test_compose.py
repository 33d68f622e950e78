import json

import pytest
import yaml

from alignment.errors import UserError
from alignment.recipe.compose import Request
from alignment.recipe.groups import Groups
from alignment.recipe.identity import experiment_id
from alignment.recipe.schema import METHODS, ONLINE_STAGES, STAGES
from alignment.recipe.shape import count_parameters, shape_from_config
from alignment.recipe.typed import from_yaml, to_yaml
from alignment.running.sweeps import expand
from tests.recipe.test_catalogue import PARAMETERS
from tests.support import ROOT

MODELS = (
    "smollm2_135m smollm2_360m smollm2_1_7b opt_350m qwen2_5_0_5b qwen2_5_7b llama3_2_3b zephyr zephyr_gemma llama2_7b "
    "llama2_13b llama2_70b tulu3_8b tulu3_70b demo llama_7b stackllama opt_13b"
)
HARDWARE = "auto cpu t4 v100_16g v100_32g rtx3090 rtx4090 l4 a10g a40 l40s a100_40g a100_80g h100 h200"
HARDWARE += " rtx3060 rtx4060ti rtx5060ti rtx5090 rtx6000ada rtxpro6000 b200 gb10"


def compose(stage, *overrides, **options):
    return Request(stage, list(overrides), **options).compose()


@pytest.mark.parametrize("model", MODELS.split())
@pytest.mark.sample(2)
def test_every_stage_composes_on_every_hardware_as_one_experiment(model):
    for stage in STAGES:
        # Hardware files hold only `hw` keys, so one stage shows for all that none changes the experiment.
        cards = HARDWARE.split() if stage == "dpo" else ["cpu", "t4"]
        recipes = [compose(stage, f"model={model}", f"hw={hw}") for hw in cards]
        assert len({experiment_id(recipe) for recipe in recipes}) == 1
        assert recipes[0].data.path and recipes[0].train.lr > 0
        methods = [name for name in METHODS if name != "mezo" or stage not in ONLINE_STAGES]
        assert len({experiment_id(compose(stage, f"model={model}", f"method={name}")) for name in methods}) == len(
            methods
        )
    assert count_parameters(recipes[0].model.shape) == recipes[0].model.shape.parameters


def test_the_lists_above_are_everything_that_ships():
    assert Groups().choices("model") == sorted([*MODELS.split(), *PARAMETERS])
    assert Groups().choices("hw") == sorted(HARDWARE.split())


@pytest.mark.parametrize(("method", "rate"), [("full", 5e-7), ("lora", 5e-6), ("qlora", 5e-6)])
def test_zephyr_takes_the_rate_meant_for_its_method(method, rate):
    recipe = compose("dpo", "model=zephyr", f"method={method}")
    assert (recipe.train.lr, recipe.train.global_batch, recipe.loss.beta, recipe.lora.r) == (rate, 128, 0.01, 128)
    assert compose("dpo", "model=zephyr", f"method={method}", "train.lr=1e-6").train.lr == 1e-6


def test_an_unlisted_model_takes_its_sizes_defaults(tmp_path):
    config = {"model_type": "llama", "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
    (tmp_path / "config.json").write_text(json.dumps({**config, "intermediate_size": 11008, "vocab_size": 32000}))
    recipe = compose("sft", f"model.path={tmp_path}", "method=lora")
    assert (recipe.size, recipe.train.lr, recipe.model.shape.parameters) == ("large", 2e-4, 6738415616)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "gemma", "opt", "gpt2"])
def test_parameters_are_counted_as_transformers_counts_them(family):
    from alignment.models.tiny import tiny_model

    model = tiny_model(family)
    assert shape_from_config(model.config.to_dict()).parameters == model.num_parameters()


def test_a_data_path_alone_inherits_no_splits():
    assert compose("dpo", "model=zephyr", "data.path=mine.csv").data.split is None
    assert compose("dpo", "data=ultrafeedback", "data.path=a/mirror").data.split == "train_prefs"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.lrr=1", "Did you mean 'train.lr'"),
        ("+train.lrr=1", "Did you mean 'train.lr'"),
        ("trian.lr=1", "Did you mean 'train.lr'"),
        ("beta=1", "Did you mean 'loss.beta'"),
        ("model=zephir", "Did you mean 'zephyr'"),
        ("hw=a100-40gb", "Did you mean 'a100_40g'"),
        ("method=qlroa", "Did you mean 'qlora'"),
        ("data=ultrafeedbak", "Did you mean 'ultrafeedback'"),
        ("loss.type=sigmod", "Did you mean 'sigmoid'"),
        ("train.schedule=cosin", "Did you mean 'cosine'"),
        ("trl.ld_alpah=1", "Did you mean 'ld_alpha'"),
        ("trl.learning_rate=1", "set train.lr"),
        ("trl.hub_token=secret", "HF_TOKEN"),
        ("train.lr=fast", "train.lr has the wrong kind of value"),
        ("train.lr=-1", "above 0"),
        ("train.lr=nan", "above 0"),
        ("train.global_batch=1.5", "train.global_batch has the wrong kind"),
        ("lora.targets=q_proj", r"lora.targets.*takes a list.* \[a\] for one value"),
        ("model=Qwen/Qwen3-8B-Base", "write model.path=Qwen/Qwen3-8B-Base"),
        ("data=trl-lib/kto-mix-14k", "write data.path=trl-lib/kto-mix-14k"),
        ("train=3", "holds keys"),
        ("train=null", "holds keys"),
        ("train.lr=1,2", "--multirun"),
        ("train.lr", "key=value"),
        ("train.max_length=99999", "8192 positions"),
        ("train.packing=true", "is for sft"),
        ("loss.label_smoothing=0.1", "would ignore"),
        ("model.path=./nowhere", "no folder"),
    ],
)
def test_a_mistake_is_refused_with_its_cure(override, message):
    with pytest.raises(UserError, match=message):
        compose("dpo", override)


@pytest.mark.parametrize("path", ["a b/c=d", "it's (1),2.csv", "données/007", "1e3", "true", "x[1].csv", 'a"b'])
def test_paths_arrive_as_typed_and_survive_the_stored_recipe(path, tmp_path):
    recipe = compose("dpo", f"data.path={path}", f"output_dir={path}", "method=lora")
    assert recipe.data.path == recipe.output_dir == path
    (tmp_path / "recipe.yaml").write_text(to_yaml(recipe))
    assert from_yaml(to_yaml(recipe)) == recipe == compose("dpo", recipe_file=str(tmp_path / "recipe.yaml"))


def write(folder, name, text):
    (file := folder / f"{name}.yaml").parent.mkdir(exist_ok=True)
    file.write_text(text)
    return file


def test_a_users_own_groups(tmp_path):
    write(tmp_path, "model/mine", "defaults: [zephyr, _self_]\nstages: {dpo: {loss: {beta: 0.3}}}")
    write(tmp_path, "data/ultrafeedback", "path: our/mirror")
    write(tmp_path, "hw/ours", "defaults: [a40, _self_]\ndevices: 3")
    write(tmp_path, "experiment/short", "# @package _global_\ndefaults:\n- override /method: qlora\ntrain: {epochs: 2}")
    recipe = compose("dpo", "model=mine", "hw=ours", "+experiment=short", config_dirs=(str(tmp_path),))
    assert (recipe.loss.beta, recipe.lora.r, recipe.data.path) == (0.3, 128, "our/mirror")
    assert (recipe.hw.devices, recipe.method, recipe.train.epochs) == (3, "qlora", 2)


def test_hardware_cannot_change_the_recipe(tmp_path):
    write(tmp_path, "hw/sly", "# @package _global_\ntrain: {lr: 1.0}")
    with pytest.raises(UserError, match="may not change the recipe"):
        compose("dpo", "hw=sly", config_dirs=(str(tmp_path),))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_recipe_file_in_any_encoding_sits_below_the_command_line(tmp_path, encoding):
    text = "model: zephyr\r\nhw: t4\r\ndata:\r\n  path: données.csv\r\ntrain:\r\n  lr: 1e-6\r\n  seed: 1\r\n"
    (file := tmp_path / "mine.yaml").write_bytes(text.encode(encoding))
    recipe = compose("dpo", "train.seed=2", "hw=l4", recipe_file=str(file))
    assert (recipe.model.name, recipe.hw.name, recipe.data.path) == ("zephyr", "l4", "données.csv")
    assert (recipe.train.lr, recipe.train.seed) == (1e-6, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  lr: 1\n seed: 2", "line 3"),
        ("", "empty"),
        ("model:", "no value"),
        ("model: a\nmodel: b", "duplicate"),
        ("- a", "key: value"),
        ("stage: sft", "sft"),
    ],
)
def test_a_bad_recipe_file(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        compose("dpo", recipe_file=str(write(tmp_path, "mine", text)))


def test_a_pasted_recipe_reads_like_a_clean_one(tmp_path):
    clean = write(tmp_path, "clean", "model: zephyr\ntrain:\n  lr: 1e-6\n")
    (pasted := tmp_path / "pasted.yaml").write_text("```yaml\nModel:\xa0ZEPHYR\ntrain:\n\tlr: 1e-6\n```\n", "utf-8")
    assert compose("dpo", recipe_file=str(pasted)) == compose("dpo", recipe_file=str(clean))


def test_a_sweep_gives_each_combination_its_own_directory():
    runs = expand(Request("dpo", ["loss.beta=0.1,0.5", "train.seed=range(1,3)", "output_dir=my out"]))
    recipes = [each.compose() for each in runs.values()]
    assert [(recipe.loss.beta, recipe.train.seed) for recipe in recipes] == [(0.1, 1), (0.1, 2), (0.5, 1), (0.5, 2)]
    assert recipes[0].output_dir == "my out/loss.beta=0.1,train.seed=1"
    assert len({recipe.output_dir for recipe in recipes}) == 4
    interpolated = expand(Request("dpo", ["loss.beta=0.1,0.5", "output_dir=b${loss.beta}"]))
    assert [each.compose().output_dir for each in interpolated.values()] == ["b0.1", "b0.5"]
    with pytest.raises(UserError, match="zephyr"):
        expand(Request("dpo", ["model=demo,zephir"]))


def test_the_page_of_keys_is_current():
    from scripts import recipe_keys

    assert recipe_keys.PAGE.read_text() == recipe_keys.page(), "run `make docs`"


def test_model_shapes_are_the_published_ones():
    facts = ROOT.parent / "shared/facts/architectures.yaml"
    if not facts.exists():
        pytest.skip("the published shapes are not here")
    published = {model["id"]: model for model in yaml.safe_load(facts.read_text())["models"]}
    for name in set(MODELS.split()) - {"demo"}:
        model = compose("sft", f"model={name}").model
        path = model.path.replace("huggyllama/llama-7b", "meta-llama/Llama-2-7b-hf")
        assert model.shape.parameters == published[path]["parameters"]


def test_a_methods_own_values_beat_the_sizes_and_the_models(tmp_path):
    own = "methods: {mezo: {stages: {dpo: {full: {train: {lr: 1.0e-7}}, adapter: {train: {lr: 5.0e-5}}}}}}"
    write(tmp_path, "method/mezo", f"# @package _global_\ntrain: {{optimizer: sgd}}\n{own}")
    write(tmp_path, "model/mine", "defaults: [demo, _self_]\nmethods: {mezo: {train: {lr: 3.0e-7}}}")

    def rate(stage, *overrides):
        return compose(stage, "method=mezo", *overrides, config_dirs=(str(tmp_path),)).train.lr

    assert [rate("dpo"), rate("dpo", "mezo.lora=true"), rate("dpo", "model=mine")] == [1e-7, 5e-5, 3e-7]
    assert rate("dpo", "train.lr=1e-3") == 1e-3
    assert rate("sft", "model=zephyr", "mezo.lora=true") == 2e-4
    assert rate("dpo", "method=full") == 3e-5

import functools
import json

import pytest
import yaml

from alignment import cli
from alignment.errors import UserError
from alignment.planning.planner import choose
from alignment.recipe import published
from alignment.recipe.compose import Request
from alignment.recipe.groups import Groups
from alignment.recipe.identity import experiment_id
from alignment.recipe.online_schema import CLIP
from alignment.recipe.overlays import chain, load_overlay
from alignment.recipe.typed import to_yaml
from alignment.stages.reference_free import gamma
from tests.support import ROOT

# Stage, method, global batch, rate, schedule, warmup (a share, or steps), epochs or steps, tokens, prompt tokens, beta,
# optimizer, and LoRA's rank/alpha/dropout/number of targets. `-` does not apply, and `?` is not in the source.
PUBLISHED = """
zephyr-beta-sft-paper            sft    full  512  2e-5    cosine   0.1  1      2048 -    -    adamw   -
zephyr-beta-dpo-paper            dpo    full  32   5e-7    linear   0.1  3      ?    ?    0.1  adamw   -
zephyr-beta-sft-handbook-2023-11 sft    full  512  2e-5    cosine   0    1      2048 -    -    adamw   -
zephyr-beta-dpo-handbook-2023-11 dpo    full  64   5e-7    linear   0.1  3      1024 512  0.1  rmsprop -
zephyr-beta-sft-lora-2023-11     sft    lora  512  2e-5    cosine   0    1      2048 -    -    adamw   64/16/0.1/4
zephyr-beta-dpo-lora-2023-11     dpo    lora  64   5e-7    linear   0.1  3      1024 512  0.1  rmsprop 64/16/0.1/4
zephyr-beta-sft-handbook-2024    sft    full  128  2e-5    cosine   0.1  1      2048 -    -    adamw   -
zephyr-beta-dpo-handbook-2024    dpo    full  128  5e-7    cosine   0.1  1      1024 512  0.01 adamw   -
zephyr-beta-sft-qlora            sft    qlora 8    2e-4    cosine   0.1  1      2048 -    -    adamw   16/16/0.05/7
zephyr-beta-dpo-qlora            dpo    qlora 16   5e-6    cosine   0.1  1      1024 512  0.01 paged   128/128/0.05/7
zephyr-gemma-sft                 sft    full  128  2e-5    cosine   0.1  3      2048 -    -    adamw   -
zephyr-gemma-dpo                 dpo    full  128  5e-7    cosine   0.1  2      1024 512  0.05 adamw   -
smollm2-135m-sft                 sft    full  128  1e-3    cosine   0.1  2      8192 -    -    adamw   -
smollm2-135m-dpo                 dpo    full  128  1e-6    cosine   0.1  2      1024 512  0.5  adamw   -
smollm2-360m-sft                 sft    full  128  1e-3    cosine   0.1  2      8192 -    -    adamw   -
smollm2-360m-dpo                 dpo    full  128  1e-6    cosine   0.1  2      1024 512  0.5  adamw   -
smollm2-1.7b-sft                 sft    full  128  3e-4    cosine   0.1  2      8192 -    -    adamw   -
smollm2-1.7b-dpo                 dpo    full  128  1e-6    cosine   0.1  3      1024 512  0.5  adamw   -
tulu3-8b-sft                     sft    full  128  5e-6    linear   0.03 2      4096 -    -    adamw   -
tulu3-70b-sft                    sft    full  128  2e-6    linear   0.03 2      4096 -    -    adamw   -
tulu3-8b-dpo                     dpo    full  128  5e-7    linear   0.1  1      2048 -    5    adamw   -
tulu3-70b-dpo                    dpo    full  128  2e-7    linear   0.1  1      2048 -    5    adamw   -
tulu3-8b-rm                      reward full  256  3e-6    linear   0    1      2048 2048 -    adamw   -
kto-archangel-llama7b            kto    full  32   5e-7    ?        150  1      2048 1024 0.1  rmsprop -
kto-zephyr-paper                 kto    full  ?    ?       ?        ?    ?      ?    ?    0.1  ?       -
kto-trl-example                  kto    full  16   1e-5    cosine   0.1  1      ?    ?    0.1  adamw   -
pref-scan-zephyr                 dpo    full  128  5e-7    cosine   0.1  1      ?    512  0.01 adamw   -
pref-scan-openhermes             dpo    full  128  5e-7    cosine   0.1  1      ?    512  0.6  adamw   -
stackllama-sft                   sft    int8  128  1e-5    cosine   100  5000   1024 -    -    adamw   16/32/0.05/2
stackllama-rm                    reward lora  32   2e-5    linear   0    1      512  -    -    adamw   8/32/0.1/2
stackllama-rl                    ppo    int8  64   1.4e-5  ?        ?    ?      ?    512  0.2  adamw   16/32/0.05/2
stackllama-ppo                   rloo   int8  ?    1.4e-5  ?        ?    ?      ?    512  0.2  adamw   16/32/0.05/2
stack-llama-2-sft                sft    qlora ?    1e-4    cosine   100  500    1024 -    -    paged   8/16/0.05/2
stack-llama-2-dpo                dpo    qlora ?    5e-4    cosine   100  1000   1024 512  0.1  paged   8/16/0.05/3
trl-opt-350m-rm                  reward full  1024 1.41e-5 linear   0    1      512  -    -    adamw   -
simpo-mistral-7b-base            simpo  full  128  3e-7    cosine   0.1  1      1024 512  2    adamw   -
simpo-llama3-8b-instruct         simpo  full  128  1e-6    cosine   0.1  1      2048 1800 2.5  adamw   -
simpo-gemma2-9b-it               simpo  full  128  8e-7    cosine   0.1  1      2048 1800 10   adamw   -
mistral-orpo-beta                orpo   full  32   5e-6    inverse_sqrt 200 5   2048 1792 0.1  paged   -
olmo2-1b-sft                     sft    full  128  3e-5    linear   0.03 2      4096 -    -    adamw   -
olmo2-1b-dpo                     dpo    full  128  2.5e-6  linear   0.1  1      2048 -    5    adamw   -
olmo3-7b-instruct-dpo            dpo    full  128  1e-6    linear   0.1  1      16384 -   5    adamw   -
smollm3-sft                      sft    full  128  2e-5    cosine_with_min_lr 0.03 5 65536 - - adamw   -
smollm3-apo                      dpo    full  32   1e-6    cosine_with_min_lr 0.1 1 24576 - 0.05 adamw -
openr1-distill-7b                sft    full  128  4e-5    cosine_with_min_lr 0.03 5 32768 - - adamw   -
rlhflow-llama3-8b-rm             reward full  ?    2e-6    cosine   0.03 1      4096 -    -    paged   -
mezo-opt-full                    sft    mezo  16   1e-7    constant 0    20000  2048 -    -    sgd     -
mezo-opt-lora                    sft    mezo  16   5e-5    constant 0    20000  2048 -    -    sgd     8/16/0/2
idefics2-8b-dpo-rlaif-v          dpo    lora  64   ?       ?        ?    1      ?    ?    ?    adamw   16/16/0/0
otter-idefics-9b                 sft    freeze ?   1e-5    cosine   0.01 9      ?    -    -    adamw   -
"""
ROWS = {line.split()[0]: line.split()[1:] for line in PUBLISHED.strip().splitlines()}
ZEPHYR = "zephyr-beta-dpo-handbook-2024"


def request(name, *overrides, **options):
    return Request(ROWS[name][0], [f"published={name}", *overrides], **options)


@functools.cache
def recipe_of(name):
    return request(name).compose()


def overrides_of(recipe):
    return [line.removeprefix("override: ") for line in published.deviations(recipe) if line.startswith("override")]


def test_stackllamas_ppo_settings_are_the_published_ones_under_either_id():
    recipe = recipe_of("stackllama-rl")
    online, ppo = recipe.online, recipe.ppo
    assert (online.samples_per_prompt, online.epochs, online.updates, online.max_new_tokens) == (1, 4, 4, 128)
    assert (online.top_k, online.top_p, online.clip or CLIP, online.stop_kl) == (0, 1, 0.2, pytest.approx(1.5 * 0.1))
    assert (ppo.value, ppo.kl_target, ppo.kl_horizon, ppo.gamma, ppo.lam) == ("head", 6, 10000, 1, 0.95)
    assert (ppo.value_clip, ppo.value_weight, recipe.train.seed, online.unstopped_penalty) == (0.2, 0.1, 0, None)
    assert Request("ppo", ["published=stackllama-ppo"]).compose() == recipe


def test_the_table_above_is_everything_that_ships(capsys):
    assert cli.main(["list"]) == 0
    assert f"published: {' '.join(sorted(ROWS))}\n" in capsys.readouterr().out


@pytest.mark.parametrize("name", ROWS)
def test_composed_values_are_the_published_ones(name):
    recipe, overlay = recipe_of(name), load_overlay(Groups(), name)
    train, lora = recipe.train, recipe.lora
    ours = {
        "stage": recipe.stage,
        "method": recipe.method,
        "train.global_batch": train.global_batch,
        "train.lr": train.lr,
        "train.schedule": train.schedule,
        "train.warmup_ratio": train.warmup_steps or train.warmup_ratio,
        "train.epochs": train.max_steps or train.epochs,
        "train.max_length": train.max_length,
        "train.max_prompt_length": train.max_prompt_length or "-",
        "loss.beta": "-" if recipe.stage in ("sft", "reward") else recipe.loss.beta,
        "train.optimizer": train.optimizer.replace("paged_adamw_32bit", "paged"),
        "lora": f"{lora.r}/{lora.alpha:g}/{lora.dropout:g}/{len(lora.targets or [])}" if recipe.uses_adapter else "-",
    }
    for (key, value), wanted in zip(ours.items(), ROWS[name], strict=True):
        assert (key in overlay.ours) == (wanted == "?"), key
        assert wanted == "?" or value == (wanted if isinstance(value, str) else float(wanted)), key
    if recipe.stage == "sft":
        assert train.packing != name.startswith(("tulu", "olmo", "mezo", "openr1", "otter"))
        assert train.assistant_only == name.startswith(("tulu", "olmo", "mezo", "smollm3", "otter"))
    if recipe.stage == "dpo":
        normed = name.startswith(("tulu", "olmo"))
        assert recipe.loss.type == ("apo_zero" if name.endswith("apo") else "sigmoid_norm" if normed else "sigmoid")
    assert {"duplicates", "identical", "ties"} <= set(recipe.data.keep)
    assert overrides_of(recipe) == []
    *earlier, _ = chain(Groups(), name)
    assert [each.stage for each in earlier] == ["sft", "reward"][: len(earlier)]


@pytest.mark.parametrize("name", ROWS)
def test_the_facts_agree(name):
    if not (facts := _facts()) or name.startswith("otter"):
        pytest.skip("the published facts are not here")
    source = facts["stackllama-ppo"]
    facts = facts | {"stackllama-rl": source | {"global_batch": source["ppo"]["rollout_batch"] * source["gpus"]}}
    fact, recipe, overlay = facts[name], recipe_of(name), load_overlay(Groups(), name)
    for key in ("global_batch", "lr", "epochs", "max_steps", "max_length", "max_prompt_length", "weight_decay", "seed",
                "packing", "assistant_only", "max_grad_norm"):  # fmt: skip
        if key in fact:
            silent = fact[key] is None
            assert f"train.{key}" in overlay.ours if silent else getattr(recipe.train, key) == fact[key], key
    for key, value in (fact.get("lora") or {}).items():
        if key == "trainable_parameters":
            assert choose(request(name, "hw=a100_80g").compose)[1].trainable_parameters == value
        else:
            assert value is None or isinstance(value, str) or getattr(recipe.lora, key) == value, key
    for key, value in fact.get("loss", {}).items():
        key = {"lambda": "beta", "nll_covers_prompt": "nll_on_prompt"}.get(key, key)
        if key in ("beta", "desirable_weight", "undesirable_weight", "gamma_beta_ratio", "nll_on_prompt"):
            assert f"loss.{key}" in overlay.ours if value is None else getattr(recipe.loss, key) == value, key
    assert "gamma" not in fact.get("loss", {}) or gamma(recipe.loss) == pytest.approx(fact["loss"]["gamma"])
    assert "eps" not in fact or recipe.mezo.eps == fact["eps"]
    if isinstance(schedule := fact.get("schedule"), dict) and "min_lr_rate" in schedule:
        assert {"type": recipe.train.schedule, **recipe.trl["lr_scheduler_kwargs"]} == schedule
    path, _, revision = fact["base_model"].partition(", revision ")
    if " " not in path:
        assert (recipe.model.path, recipe.model.revision or "") == (path, revision) and not overlay.stand_in
    assert overlay.stand_in or "output of" not in fact["base_model"]
    if isinstance(data := fact["data"], dict) and "split_weights" in data:
        assert {(source.path, source.config) for source in recipe.data.mix} == {(data["id"], data["config"])}
        assert {source.split: source.weight for source in recipe.data.mix} == data["split_weights"]
    elif isinstance(data, dict) and " " not in data["id"]:
        assert (recipe.data.path, recipe.data.config) == (data["id"], data.get("config", recipe.data.config))
        assert (recipe.data.data_dir or recipe.data.split) == data.get("train", "train").partition(",")[0]
        assert data.get("eval") is None or " " in data["eval"] or recipe.data.eval_split == data["eval"]
    figures = {value for result in fact.get("results") or [] for value in result.values() if isinstance(value, float)}
    percents = {round(100 * value, 2) for value in figures if value < 1}
    assert all(result.value in figures or (result.task and result.value in percents) for result in overlay.results)


@functools.cache
def _facts():
    files = (ROOT.parent / "shared/facts").glob("published-runs*.yaml")
    return {run["id"]: run for file in files for run in yaml.safe_load(file.read_text())["runs"]}


def test_the_zephyr_model_has_the_settings_of_the_2024_handbook():
    for stage in ("sft", "dpo"):
        plain = Request(stage, ["model=zephyr", "method=full", f"train.assistant_only={stage != 'sft'}"]).compose()
        exact = recipe_of(f"zephyr-beta-{stage}-handbook-2024")
        assert (plain.model, plain.train, plain.loss) == (exact.model, exact.train, exact.loss)


@pytest.mark.parametrize(
    ("overrides", "lines"),
    [
        ("hw=t4 hw.devices=3 hw.micro_batch=1 output_dir=x train.log_steps=5 eval.enabled=false trl.run_name=a", []),
        ("train.lr=5e-7 method=full data=ultrafeedback model=zephyr lora.r=2 smoke=true", []),
        ("train.lr=1e-6", ["train.lr=1e-06 in place of the published 5e-07"]),
        ("train.weight_decay=0.1", ["train.weight_decay=0.1 in place of our 0"]),
        ("trl.ld_alpha=0.5", ["trl.ld_alpha=0.5, which the published recipe leaves unset"]),
        ("data.system=null", ["data.system=null in place of the published ''"]),
        ("data.path=mine.csv", ["data.path=mine.csv in place of the published HuggingFaceH4/ultrafeedback_binarized"]),
        (
            "method=qlora",
            ["method=qlora in place of the published full", "train.lr=5e-06 in place of the published 5e-07"],
        ),
    ],
)
def test_an_override_is_a_deviation_if_it_changes_the_experiment(overrides, lines):
    recipe = request(ZEPHYR, *overrides.split()).compose()
    assert overrides_of(recipe) == lines
    assert not lines or experiment_id(recipe) != experiment_id(recipe_of(ZEPHYR))


def test_the_method_falls_back_only_when_asked_and_says_so():
    name = "zephyr-beta-sft-paper"
    assert choose(request(name, "hw=t4").compose)[0].method == "full"
    recipe, plan = choose(request(name, "hw=t4", "method=auto").compose)
    assert (recipe.method, recipe.train.lr, recipe.train.global_batch) == ("qlora", 2e-4, 512)
    assert "override: method=qlora in place of the published full" in plan.deviations


def test_a_published_rate_stays_with_its_kind_of_method():
    name = "zephyr-beta-sft-lora-2023-11"
    assert request(name, "method=qlora").compose().train.lr == 2e-5
    assert request("stack-llama-2-dpo", "method=full").compose().train.lr == 5e-7


def test_your_own_data_keeps_the_rules_for_rows_and_nothing_of_the_source():
    for override in ("data.path=mine.csv", "data=hh"):
        data = request("tulu3-8b-rm", override).compose().data
        assert (data.eval_path, data.eval_rows, "ties" in data.keep) == (None, None, True)
    assert request("kto-archangel-llama7b", "data.path=mine.csv").compose().data.mix == []
    assert request("mezo-opt-full", "data.path=mine.csv").compose().data.first_rows is None


def test_a_share_that_you_ask_for_is_not_silenced_by_a_published_count():
    recipe = request("stackllama-sft", "train.epochs=2", "train.warmup_ratio=0.2", "data.eval_fraction=0").compose()
    assert (recipe.train.max_steps, recipe.train.warmup_steps, recipe.data.eval_rows) == (None, None, None)
    assert request("stackllama-sft", "train.epochs=2", "train.max_steps=7").compose().train.max_steps == 7


def test_a_stated_deviation_ends_when_its_key_is_overridden():
    def topics(*overrides):
        return [line.split(":")[0] for line in published.deviations(request("tulu3-8b-sft", *overrides).compose())]

    assert topics() == ["loss", "data.eval_rows"]
    assert topics("data.eval_rows=0") == ["override", "loss"]


def test_only_the_published_earlier_run_is_the_published_start(tmp_path):
    (tmp_path / "model").mkdir()
    config = {"model_type": "llama", "hidden_size": 64, "num_hidden_layers": 2, "vocab_size": 100}
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    (tmp_path / "model/chain.json").write_text("{}")

    def start(record, path=tmp_path):
        (tmp_path / "run.json").write_text(json.dumps(record))
        lines = published.deviations(request("zephyr-beta-dpo-paper", f"model.path={path}").compose())
        return [line for line in lines if line.startswith(("start", "override"))]

    assert published.deviations(recipe_of("zephyr-beta-dpo-paper"))[0].startswith("start: alignment-handbook/")
    right = {"published": {"id": "zephyr-beta-sft-paper"}, "deviations": ["packing: ..."]}
    assert start(right) == start(right, tmp_path / "model") == []
    assert start({}) == [f"override: model.path={tmp_path} in place of the output of zephyr-beta-sft-paper"]
    assert "has overrides of its own" in start(right | {"deviations": ["override: train.lr=1"]})[0]


@pytest.mark.parametrize(
    ("stage", "name", "message"),
    [
        ("sft", ZEPHYR, "alignment dpo.*published=zephyr-beta-sft-handbook-2024"),
        ("dpo", "stackllama-ppo", "alignment rloo"),
        ("dpo", "zephyr-beta-dpo-papr", "Did you mean 'zephyr-beta-dpo-paper'"),
        ("dpo", "gone.yaml", "published=null"),
    ],
)
def test_a_wrong_id_or_stage_is_refused(stage, name, message):
    with pytest.raises(UserError, match=message):
        Request(stage, [f"published={name}"]).compose()


@pytest.mark.parametrize("name", ROWS)
def test_a_stored_recipe_composes_to_itself(name, tmp_path):
    (file := tmp_path / "recipe.yaml").write_text(to_yaml(recipe_of(name)))
    assert Request(ROWS[name][0], recipe_file=str(file)).compose() == recipe_of(name)


@pytest.fixture
def house(tmp_path):
    """A user's own groups, with the overlay that docs/published.md shows."""
    text = (ROOT / "docs/published.md").read_text().split("```yaml\n")[1].partition("```")[0]
    for name, content in (
        ("published/house-dpo", text.replace("model: zephyr", "model: house")),
        ("model/house", "defaults: [zephyr, _self_]\npath: our/model"),
    ):
        (tmp_path / name).parent.mkdir()
        (tmp_path / f"{name}.yaml").write_text(content)
    return tmp_path


def test_your_own_overlay_is_found_again_from_the_recipe_alone(house):
    recipe = Request("dpo", ["published=house-dpo", "train.seed=1"], (str(house),)).compose()
    assert (recipe.model.path, recipe.loss.beta) == ("our/model", 0.05)
    (file := house / "recipe.yaml").write_text(to_yaml(recipe))
    again = Request("dpo", recipe_file=str(file)).compose()
    assert published.deviations(again) == [
        "override: train.seed=1 in place of our 42",
        "filter: the original dropped rows by a list that is lost",
    ]
    assert published.record(again)["id"] == "house-dpo"
    (house / "published/house-dpo.yaml").unlink()
    assert experiment_id(Request("dpo", ["published=null"], recipe_file=str(file)).compose()) == experiment_id(recipe)


def test_a_file_of_yours_in_front_of_a_shipped_one_is_a_deviation(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/ultrafeedback.yaml").write_text("path: our/mirror")
    assert overrides_of(request(ZEPHYR, config_dirs=(str(tmp_path),)).compose())[0].startswith("data.path=our/mirror")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("title:", "titel:", "titel"),
        ("  method: full\n", "", "needs a `method`"),
        ("[train.seed]", "[train.sed]", "train.seed"),
        ("loss.beta", "loss.bta", "loss.beta"),
        ("value: 0.74", "value: high", "not a published run"),
        ("{filter: the original dropped rows by a list that is lost}", "[a]", "not a published run"),
        ("[train.seed]", "{a: b}", "not a published run"),
        ("ours:", "after: [nothing]\nours:", "published=nothing"),
    ],
)
def test_a_bad_overlay_is_refused(house, old, new, message):
    file = house / "published/house-dpo.yaml"
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(UserError, match=message):
        published.deviations(Request("dpo", [f"published={file}"]).compose())


def test_the_page_is_current():
    from scripts import published_table

    assert published_table.PAGE.read_text() == published_table.page(), "run `make docs`"

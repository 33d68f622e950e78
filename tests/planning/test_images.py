"""Plans count images by the real processor and the real tower."""

import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from alignment import api
from alignment.errors import UserError
from alignment.planning import hardware, image_memory
from alignment.planning.display import plan_summary, plan_text
from alignment.planning.host import GIB
from alignment.planning.settings import Strategy
from alignment.planning.workload import Choice, build_step
from alignment.recipe.compose import Request
from alignment.recipe.processors import SHARES, SIDES, Processor, grid_around, shipped_settings
from alignment.running import jobs
from scripts import check_memory, survey_models
from scripts.memory_check import cases
from tests.current_models import config_of
from tests.support import plan_of
from tests.vision import draw, write_image_pairs

UNSPLIT = "images.processor.do_image_splitting=false"
EVERY_PART = "images.train=[language,connector,tower]"
SIGHTS, TABLES = survey_models.shipped_sights(), survey_models.shipped_tables()


def step_of(line, checkpointing=False, micro_batch=1):
    stage, *overrides = line.split()
    recipe = Request(stage, overrides).compose()
    return recipe, build_step(recipe, hardware.resolve(recipe.hw), Choice(Strategy("none"), checkpointing, micro_batch))


def pairs(folder, sizes):
    """One row for each list of sizes."""
    lines = []
    for row, own in enumerate(sizes):
        names = [f"{row}-{place}.png" for place in range(len(own))]
        for name, size in zip(names, own, strict=True):
            draw(row, size).save(folder / name)
        lines.append(
            json.dumps({"prompt": f"What is {row}?", "chosen": "A shape.", "rejected": "No.", "images": names})
        )
    (folder / "pairs.jsonl").write_text("\n".join(lines))
    return folder / "pairs.jsonl"


def test_each_shipped_tower_and_processor_has_its_result_and_no_other_is_shipped():
    assert {file.name for file in survey_models.SIGHT.iterdir()} == {*SIGHTS, *TABLES}, "run make docs"


@pytest.mark.slow
@pytest.mark.parametrize("name", SIGHTS)
def test_a_shipped_tower_is_what_the_loader_gives_today(name):
    from alignment.models.survey_sight import survey_sight

    assert survey_sight(SIGHTS[name]).to_json() == (survey_models.SIGHT / name).read_text(), "run make docs"


@pytest.mark.slow
@pytest.mark.parametrize("name", TABLES)
def test_shipped_answers_are_the_processors_and_hold_between_their_sizes(name):
    from alignment.models.survey_sight import looks_at

    processor, between = TABLES[name], [(500, 333), (301, 700), (1000, 999), (480, 640)]
    # The shipped sizes lie on their long side. Upright, an image has more rows of tiles, and each ends in a token.
    assert looks_at(processor, [(640, 480)]) == [processor.look((640, 480))]
    for size, real in zip(between, looks_at(processor, between), strict=True):
        planned = processor.look(size)
        assert real.values <= planned.values <= 1.5 * real.values and real.tokens <= 1.1 * planned.tokens


@pytest.mark.slow
def test_the_shipped_settings_of_smolvlm_give_the_real_checkpoints_tokens():
    from alignment.models.survey_sight import looks_at

    config = config_of("smolvlm_256m")
    real = Processor(config, {"image_processor": {}}, ("HuggingFaceTB/SmolVLM-256M-Instruct", None))
    sizes = [(640, 480), (512, 512), (1280, 320)]
    assert looks_at(real, sizes) == [Processor(config, shipped_settings("idefics3")).look(size) for size in sizes]


@settings(max_examples=50)
@given(st.integers(1, 9000), st.integers(1, 9000))
def test_a_size_lies_between_the_shipped_sizes_around_it(width, height):
    around = grid_around((width, height))
    assert {*around} <= {(side, int(side * share)) for side in SIDES for share in SHARES}
    assert around[0][0] <= max(width, height, SIDES[0]) and around[-1][0] >= min(max(width, height), SIDES[-1])
    assert around[-1][1] + 1 > around[-1][0] * min(width, height) / max(width, height)


@pytest.mark.parametrize(
    ("line", "tokens"),
    [
        ("model=smolvlm_256m images.size=[640,480]", 13 * 66 + 4),  # Each tile has two markers, and each row a break.
        (f"model=smolvlm_256m images.size=[640,480] {UNSPLIT}", 64 + 3),
        ("model=idefics2_8b", 5 * 65 + 1),
        ("model=qwen3_vl_4b images.size=[640,480]", 20 * 15 + 2),
        ("model=qwen3_5_9b images.size=[4000,3000] images.max_side=1024", 32 * 24 + 2),
        ("model=gemma3_4b", 256 + 4),
    ],
)
def test_an_image_has_the_processors_tokens(planned, line, tokens):
    recipe, plan = planned(f"dpo hw=h100 method=lora images.per_row=1 {line}")
    assert (plan.images["tokens"], plan.images["exact"]) == (tokens, True)
    assert all(f"the largest {tokens} tokens" in text(recipe, plan) for text in (plan_text, plan_summary))
    assert plan.memory_gib["images"] > 0 and "It trains on text" not in " ".join(plan.notes)


def test_a_plan_for_text_has_no_trace_of_images(planned):
    recipe, plan = planned("dpo hw=h100 method=lora model=gemma3_4b")
    assert plan.images is None and "image" not in plan_text(recipe, plan)


def test_local_images_are_counted_without_torch(tmp_path):
    data = pairs(tmp_path, [[(1280, 320)], [], [(64, 64), (96, 32)], [(640, 160)]])
    code = (
        "import sys; from alignment import cli\n"
        f"cli.main(['plan', 'dpo', 'model=smolvlm_256m', 'hw=h100', 'data.path={data}', '--json'])\n"
        "sys.exit('torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    images = json.loads(done.stdout)["images"]
    # The small square is cut into more tiles than the large strip.
    assert (images["per_row"], images["size"], images["tokens"]) == (2, [64, 64], 1127)
    assert images["cache_mib_an_image"] == pytest.approx(17 * 64 * 576 * 2 / 2**20, abs=1e-3) and images["cache_gib"]


def test_lengths_and_time_count_image_tokens(tmp_path):
    from alignment.data.lengths import estimated_lengths

    data = pairs(tmp_path, [[(640, 480)]] * 4)
    whole, split = (
        api.plan("dpo", "hw=h100", "data.eval_fraction=0", *more, model="smolvlm_256m", data=data)
        for more in ([UNSPLIT], [])
    )
    one, thirteen = (estimated_lengths(each.recipe) for each in (whole, split))
    assert (thirteen.prompts - one.prompts).tolist() == [862 - 67] * 4 and one.images == 4
    assert split.step_seconds > 5 * whole.step_seconds


def test_a_budget_holds_when_it_is_full_of_images_or_else_rows_are_counted(planned):
    line = "sft hw=h100 method=lora model=idefics2_8b images.per_row=1 images.size=[980,980] train.max_length=1024"
    step = step_of(f"{line} {UNSPLIT}", micro_batch=2)[1]
    assert step.seen.within_budget and step.seen.count == pytest.approx(2048 / 66)
    assert image_memory.features(step) == pytest.approx(2048 / 66 * 64 * 4096 * 2)
    assert planned(f"{line} {UNSPLIT}")[1].micro_batch_tokens
    # 31 images in a tower that trains would hold many times what the rows do.
    assert step_of(f"{line} {UNSPLIT} {EVERY_PART}", micro_batch=2)[1].seen.count == 2
    assert planned(f"{line} {UNSPLIT} {EVERY_PART}")[1].micro_batch_tokens is None
    assert planned("sft hw=h100 method=lora model=idefics_9b images.per_row=1")[1].micro_batch_tokens is None


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("model=zephyr images.train=[tower]", "images.train is for a model that sees images"),
        ("model=zephyr images.per_row=1", "Add images.per_row=null"),
        ("model=gemma3_4b method=lora images.train=[connector]", "no linear layer for LoRA.*method=freeze"),
        ("model=gemma3_4b method=freeze freeze.layers=2 images.train=[connector]", "Add `language` to images.train"),
        ("model=gemma3_4b method=galore images.train=[connector]", "galore.targets"),
        ("model=gemma3_4b images.per_row=1 train.max_length=256", "at least 260 tokens.*Raise train.max_length\\."),
        ("model=gemma3_4b images.per_row=1 train.max_prompt_length=200", "Raise train.max_prompt_length"),
        ("model=smolvlm_256m images.per_row=1 train.max_length=256", f"or add {UNSPLIT}"),
        ("model=gemma3_4b method=lora lora.targets=[fc1]", "'fc1', which matches no layer"),
        ("model=qwen3_vl_4b method=lora lora.targets=[q_proj] images.train=[language,tower]", "`tower`.*qkv, proj"),
        ("model=gemma3_4b method=lora lora.targets=[fc1] images.train=[language,tower]", "`language`.*q_proj"),
    ],
)
def test_what_cannot_train_is_refused_at_planning(planned, line, message):
    with pytest.raises(UserError, match=message):
        planned(f"dpo hw=h100 {line}")


def test_the_plan_warns_of_an_image_that_does_not_fit_and_says_what_it_assumed(planned, tmp_path):
    notes = " ".join(planned("dpo hw=h100 method=lora model=qwen3_vl_4b images.per_row=2")[1].notes)
    assert "assumes 2 a row" in notes and "16,386 tokens" in notes and "add images.max_side=768" in notes
    (tmp_path / "config.json").write_text(json.dumps(config_of("gemma3_4b")))
    plan = planned(f"dpo hw=h100 method=lora model.path={tmp_path} images.per_row=1 images.size=[64,64]")[1]
    assert "counted by those of the shipped gemma3 model" in " ".join(plan.notes)


def test_a_refusal_suggests_smaller_images_and_a_frozen_tower(planned):
    line = f"dpo model=smolvlm_256m method=lora hw=t4 hw.micro_batch=3 hw.checkpointing=false {EVERY_PART}"
    plan = planned(f"{line} hw.offload=false train.max_length=1280")[1]
    assert not plan.fits and "images " in plan.refusal.splitlines()[1]
    assert f"{UNSPLIT}, which" in plan.refusal and "images.train=[language,connector], which" in plan.refusal


def test_otters_way_on_one_and_on_four_40_gb_gpus(planned):
    line = "sft published=otter-idefics-9b hw=a100_40g"
    one, four, refused = (planned(f"{line} {more}")[1] for more in ("", "hw.devices=4", "hw.offload=false"))
    perceiver, crossing, tables = 125_961_984, 1_434_519_568, 2 * 32_002 * 4096
    assert one.trainable_parameters == four.trainable_parameters == perceiver + crossing + tables
    assert (one.fits, one.sharding, one.offload) == (True, "zero2", True)
    assert (four.fits, four.sharding, four.offload) == (True, "zero2", False)
    # What trains has fp32 weights, gradients and two moments.
    state = sum(refused.memory_gib[name] for name in ("weights", "gradients", "optimizer")) * GIB
    assert not refused.fits and state >= 0.999 * (2 * one.parameters + 14 * one.trainable_parameters)
    assert "hw.devices=" in refused.refusal and "method=lora" in refused.refusal
    # As Otter's users found, it does not fit one such GPU with fp32 weights.
    assert not planned(f"{line} hw.precision=fp32 hw.offload=false hw.micro_batch=4")[1].fits


@pytest.mark.sample(1)
@pytest.mark.parametrize("parts", ["connector", "tower", "language,connector", "language,connector,tower"])
@pytest.mark.parametrize("method", ["lora", "full", "freeze", "mezo"])
@pytest.mark.parametrize(
    "name", ["smolvlm_256m", "idefics2_8b", "gemma3_4b", "qwen3_vl_4b", "gemma4_e2b", "idefics_9b"]
)
def test_the_trainable_parameters_are_those_of_the_loaded_model(name, method, parts):
    from scripts.memory_check import traced

    if (name, method, parts) == ("gemma3_4b", "lora", "connector"):
        parts = "connector,tower"  # Alone it is refused.
    stage = "reward" if parts == "tower" else "sft"
    recipe, step = step_of(f"{stage} hw=cpu model={name} method={method} images.train=[{parts}]")
    built = traced.build(recipe, step)
    assert step.trainable == sum(each.numel() for each in built.parameters() if each.requires_grad)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("gemma3_4b", f"method=lora {EVERY_PART}"),
        ("idefics_9b", "method=freeze images.train=[language,connector] freeze.modules=[embed_tokens,lm_head]"),
        ("qwen3_vl_4b", "method=full images.train=[connector]"),
        ("smolvlm_256m", f"method=galore galore.rank=4 {EVERY_PART}"),
    ],
)
def test_a_runs_plan_counts_what_it_trains(lab, seeing, name, line):
    data = write_image_pairs(lab.folder / "pairs.jsonl", 4)
    template = ["model.template=idefics"] * (name == "idefics_9b")
    quick = ("train.max_steps=1", "eval.enabled=false", "train.max_length=256", *template)
    run = lab.train("dpo", f"model.path={seeing(name)}", f"data.path={data}", *line.split(), *quick)
    assert plan_of(run).trainable_parameters == run.record()["parameters"]["trainable"]


def test_images_that_the_plan_missed_are_counted_before_anything_trains(lab, seeing, monkeypatch, capsys):
    from alignment.data import image_counts

    monkeypatch.setattr(image_counts, "_ROWS_READ", 2)
    data = write_image_pairs(lab.folder / "pairs.jsonl", [0, 0, 0, 2])
    request = lab.request("dpo", f"model.path={seeing('smolvlm_256m')}", f"data.path={data}", "train.max_length=256")
    decided = jobs.decide(request)
    assert decided[2].images is None
    with pytest.raises(UserError, match="Add images.per_row=2"), jobs.opened(request, *decided, may_replan=False):
        pass
    assert not decided[0].exists()
    with jobs.opened(request, *decided) as (run, recipe, plan, _):
        assert plan_of(run).images["per_row"] == run.recipe().images.per_row == 2
        assert plan.experiment_id == decided[2].experiment_id
    assert "Planning again" in capsys.readouterr().out
    monkeypatch.setattr(type(run), "has_progress", lambda run: True)
    assert jobs.decide(request)[2].images["per_row"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("case", cases.IMAGES, ids=lambda case: case.id)
def test_a_plan_with_images_is_within_a_tenth_of_a_trace_at_full_size(case):
    from scripts.memory_check import traced

    assert abs(traced.compare(case)["error"]) < check_memory.OWN_LIMIT

"""`smoke=true` with images, and the processor that a later stage starts from."""

import json

import pytest

from alignment.errors import UserError
from alignment.inputs import stored_inputs
from alignment.recipe.compose import Request
from alignment.running import jobs
from tests.current_models import config_of
from tests.vision import SEEING, write_image_pairs

QUICK = ("hw=cpu", "train.global_batch=2", "eval.prompts=1", "eval.max_new_tokens=3", "eval.skills=false")


def rehearsed(folder, stage, *settings):
    run, status = jobs.carry_out(Request(stage, [*settings, "smoke=true", *QUICK, f"output_dir={folder / 'run'}"]))
    assert status == 0 and run.record()["status"] == "finished"
    assert [line["step"] for line in run.metrics()] == [1, 2]
    return run


def config_only(folder, name):
    (folder / "real").mkdir()
    (folder / "real" / "config.json").write_text(json.dumps(config_of(name)))
    return f"model.path={folder / 'real'}"


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", SEEING)
def test_data_that_is_not_here_is_rehearsed_on_drawn_images(lab, name):
    stage = ("dpo", "sft", "kto", "reward")[SEEING.index(name) % 4]
    settings = ("data.path=someone/pictures", "images.per_row=2", "method=lora")
    run = rehearsed(lab.folder, stage, config_only(lab.folder, name), *settings)
    assert run.origin().config["model_type"] == config_of(name)["model_type"]
    assert run.record()["data"]["images"]["count"] == 48


@pytest.mark.slow
def test_local_images_are_rehearsed_with_the_switches_and_not_the_sizes(lab):
    data = write_image_pairs(lab.folder / "pairs.jsonl", 8)
    settings = ("images.processor.do_image_splitting=false", "images.processor.max_image_size.longest_edge=384")
    run = rehearsed(lab.folder, "dpo", config_only(lab.folder, "smolvlm_256m"), f"data.path={data}", *settings)
    inputs = stored_inputs(run)
    picture = inputs.data.images.picture(inputs.data.images.marks()[0].code)
    assert inputs.chat.vision.inputs(picture)["pixel_values"].shape == (1, 1, 3, 32, 32)


def test_a_text_model_is_not_rehearsed_on_images(lab):
    with pytest.raises(UserError, match="images"):
        rehearsed(lab.folder, "dpo", "model=zephyr", "images.per_row=1")


@pytest.mark.slow
@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_later_stage_keeps_the_processors_settings(lab, seeing, method):
    data = [f"data.path={write_image_pairs(lab.folder / 'pairs.jsonl', 4)}", f"method={method}", "eval.enabled=false"]
    model = f"model.path={seeing('smolvlm_256m')}"
    first = lab.train("sft", model, *data, "images.processor.do_image_splitting=false", "model.template=chatml")
    later = stored_inputs(lab.train("dpo", f"model.path={first.folder}", *data))
    assert later.chat.vision.ids(96, 32) == stored_inputs(first).chat.vision.ids(96, 32)
    assert later.chat.vision.ids(96, 32).count(later.chat.vision.token_id) == 4


@pytest.mark.slow
def test_the_published_idefics2_run_is_rehearsed(tmp_path):
    overrides = ["published=idefics2-8b-dpo-rlaif-v", "smoke=true", f"output_dir={tmp_path / 'run'}"]
    run, status = jobs.carry_out(Request("dpo", overrides))
    assert status == 0 and run.record()["status"] == "finished"
    assert run.origin().config["model_type"] == "idefics2" and run.record()["data"]["images"]["count"] == 48

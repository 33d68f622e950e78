"""Training on rows with images: against stock TRL, on any hardware, and with each choice of what trains."""

import json
import shutil

import peft
import pytest
import torch
import transformers

from alignment.errors import RunFailed, UserError
from alignment.inputs import stored_inputs
from alignment.models import image_features
from alignment.models.architecture import auto_class
from alignment.models.cross_attention import serve_text
from alignment.models.parts import parts_of
from alignment.models.scoring import Answer
from alignment.recipe.schema import Train
from alignment.results.export import export
from alignment.results.policy import Policy
from alignment.running.worker import work
from alignment.training.batching import Schedule
from tests.models.test_multimodal import stop_after_one_step
from tests.stand_in_gpu import A100, T4, as_gpu
from tests.support import STAGES, Lab, distance, weights_of
from tests.training.stock_vision import raw_pairs, stock_trainer
from tests.training.test_against_trl import Trace, assert_equal
from tests.training.test_same_experiment import alone, assert_same, launched, needs_deepspeed
from tests.vision import SEEING, write_image_pairs

ALL = "images.train=[language,connector,tower]"
slow = pytest.mark.slow


class ImageLab(Lab):
    def overrides(self, *overrides, name=None):
        return super().overrides("train.max_length=400", "eval.enabled=false", *overrides, name=name)


@pytest.fixture
def lab_of(lab, seeing, tmp_path):
    return lambda name, rows=8: ImageLab(tmp_path, seeing(name), write_image_pairs(tmp_path / "pairs.jsonl", rows))


def both(lab, stage, *overrides):
    run = lab.opened(stage, "train.max_steps=2", "train.lr=1e-5", "hw.micro_batch=2", *overrides)
    work(run, (ours := Trace(),))
    adapter = peft.LoraConfig.from_pretrained(run.model) if run.recipe().uses_adapter else None
    if adapter:
        adapter.lora_alpha = run.recipe().lora.alpha
    stock = stock_trainer(run, lab.data, adapter)
    stock.add_callback(theirs := Trace(ours.start))
    stock.train()
    for line in theirs.losses:  # Our SFT rows keep the line break after the answer, which is not trained.
        del line["num_tokens"]
    return run, ours, theirs


@pytest.mark.parametrize("name", SEEING)
@pytest.mark.parametrize("stage", ["dpo", "sft", "kto"])
@pytest.mark.sample(1)
def test_loss_and_gradients_are_those_of_stock_trl(lab_of, name, stage):
    # PEFT lays out an adapter on stacked experts in another way.
    run, ours, theirs = both(lab_of(name), stage, ALL, *["method=full"] * (name == "gemma4_26b_a4b"))
    assert_equal(ours, theirs)
    assert run.record()["fast_path"] == (name != "idefics_9b")
    assert run.record()["self_check"]["path"] == run.record()["self_check"]["planned"]


@slow
@pytest.mark.parametrize(
    "variant", ["images.train=[language]", "images.train=[language,connector]", f"method=full {ALL}"]
)
@pytest.mark.parametrize("name", ["smolvlm_256m", "qwen3_vl_4b", "gemma3_4b"])
def test_other_choices_of_what_trains_against_stock_trl(lab_of, name, variant):
    assert_equal(*both(lab_of(name), "dpo", "hw.checkpointing=true", *variant.split())[1:])


@slow
def test_swapping_two_rows_images_changes_the_loss_as_stock_trl_says(lab_of):
    lab, losses = lab_of("smolvlm_256m", [1, 0, 1, 1, 1, 0, 0, 0]), []
    for _ in range(2):
        _, ours, theirs = both(lab, "sft", "train.global_batch=8", "method=full", ALL)
        losses.append([trace.losses[0]["loss"] for trace in (ours, theirs)])
        # They are of one size, so the rows keep their token ids.
        first, second, spare = (lab.folder / f"pairs-{row}-0.png" for row in (0, 4, "spare"))
        for source, target in ((first, spare), (second, first), (spare, second)):
            source.rename(target)
    ours, theirs = (after - before for before, after in zip(*losses, strict=True))
    assert abs(theirs) > 1e-4
    assert ours == pytest.approx(theirs, abs=2e-6)


def traced(lab, *overrides, start=None):
    work(run := lab.opened("dpo", "train.max_steps=2", "train.lr=1e-5", *overrides), (trace := Trace(start),))
    assert run.record()["self_check"]["path"] == run.record()["self_check"]["planned"]
    return trace


@slow
@pytest.mark.parametrize(("name", "capability"), [("gemma3_4b", A100), ("gemma4_26b_a4b", T4), ("qwen3_vl_4b", A100)])
def test_a_gpus_code_takes_the_same_steps(lab_of, name, capability):
    expected = traced(lab := lab_of(name), ALL, "method=full", "hw.share_prefixes=false")
    with as_gpu(capability) as operators:
        assert_equal(traced(lab, ALL, "method=full"), expected)
    assert operators.calls


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("parts", ["language", "language,connector", "language,connector,tower"])
@pytest.mark.parametrize("name", SEEING)
def test_this_gpu_keeps_its_planned_path_and_follows_the_cpu(lab_of, name, parts):
    expected = traced(lab := lab_of(name), f"images.train=[{parts}]")
    found = traced(lab, f"images.train=[{parts}]", "hw=auto", "hw.devices=1", start=expected.start)
    assert found.losses[0]["logps/chosen"] == pytest.approx(expected.losses[0]["logps/chosen"], rel=0.02)
    assert distance({name: each.cpu() for name, each in found.gradients[0].items()}, expected.gradients[0]) < 0.3


@slow
@pytest.mark.parametrize(
    ("method", "parts"), [("lora", "language,connector"), ("full", "connector"), ("qlora", "tower")]
)
@pytest.mark.parametrize("name", ["gemma3_4b", "qwen3_vl_4b", "idefics_9b"])
def test_half_precision_reaches_every_weight_that_fp32_does(lab_of, name, method, parts):
    """Autocast keeps the casts of weights, and those from a frozen tower's pass would lead to no gradient."""
    lab, settings = lab_of(name, 4), (f"method={method}", f"images.train=[{parts}]")
    expected = traced(lab, *settings)
    found = traced(lab, *settings, "hw.precision=bf16", "hw.checkpointing=true", start=expected.start)
    reached = [{name for name, each in trace.gradients[0].items() if each.any()} for trace in (found, expected)]
    assert {name for name in reached[1] if expected.gradients[0][name].norm() > 1e-6} <= reached[0]
    assert distance(found.gradients[0], expected.gradients[0]) < 0.3


def plainly(folder, auto=transformers.AutoModelForImageTextToText):
    return serve_text(auto.from_pretrained(folder)).eval()


@pytest.mark.parametrize("method", ["full", "lora"])
@pytest.mark.parametrize("name", SEEING)
@pytest.mark.sample(1)
def test_a_reward_models_scores_are_those_of_a_plain_forward_pass(lab_of, name, method):
    run = (lab := lab_of(name, 4)).train("reward", f"method={method}", "images.train=[language,connector]")
    inputs, folder = stored_inputs(run), run.model
    if method == "lora":
        export(run, folder := lab.folder / "export")
    model = plainly(folder, auto_class(transformers.AutoConfig.from_pretrained(folder), scorer=True))
    rows, expected = list(inputs.data.train), []
    for row, pair in zip(rows, raw_pairs(lab.data, inputs.chat), strict=True):
        ids = torch.tensor([row["prompt_ids"] + row["chosen_ids"]])
        given = {"input_ids": ids.where(ids >= 0, inputs.chat.vision.token_id)}
        if pair["images"]:
            processor = inputs.chat.vision.processor
            prompts = {"text": [pair["prompt"]], "images": [pair["images"]]}
            given = (
                dict(processor(**{"text": [pair["images"]]} if name == "idefics_9b" else prompts, return_tensors="pt"))
                | given
            )
            is_image = given["input_ids"] == inputs.chat.vision.token_id
            per_token = {
                "attention_mask": torch.ones_like(ids),
                "image_attention_mask": is_image.cumsum(1)[..., None] == torch.arange(1, len(pair["images"]) + 1),
            }
            given |= {
                key: per_token.get(key, is_image.long()) for key in given if key in per_token or "type_ids" in key
            }
        expected.append(model(**given).logits.item())
    scores = Policy.trained(run).score([Answer.after(row["prompt_ids"], row["chosen_ids"]) for row in rows])
    assert scores == pytest.approx(expected, abs=1e-5)


@slow
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("name", ["qwen3_5_9b", "gemma3_4b"])
def test_micro_batches_and_paths_change_nothing(lab_of, name, stage):
    lab = lab_of(name, 11)
    baseline = alone(lab, stage, ALL, "hw.micro_batch=4")
    assert_same(alone(lab, stage, ALL, "hw.micro_batch=1", "hw.checkpointing=true"), baseline)
    assert_same(alone(lab, stage, ALL, "hw.micro_batch=2", "hw.share_prefixes=false"), baseline)


@slow
@pytest.mark.parametrize("name", ["smolvlm_256m", "qwen3_vl_4b", "qwen3_5_9b", "gemma3_4b"])
def test_packed_rows_keep_their_images_apart(lab_of, name):
    lab, once = lab_of(name, 8), ("train.global_batch=8", "train.max_steps=1", "method=full", ALL)
    traces = []
    for packing in (False, True):
        work(run := lab.opened("sft", *once, f"train.packing={packing}"), (trace := Trace(),))
        traces.append(trace.gradients[0])
        assert (run.record()["data"]["train_rows"] < 8) == packing
    assert distance(*traces) < 1e-5
    with pytest.raises(UserError, match="packed rows with images need the fast path"):
        lab.train("sft", "train.packing=true", "hw.share_prefixes=false")


@slow
@pytest.mark.parametrize(
    "sharding", ["ddp", "fsdp", *(pytest.param(each, marks=needs_deepspeed) for each in ("zero2", "zero3"))]
)
def test_two_ranks_agree_with_one_when_one_alone_has_an_image(lab_of, seeing, sharding):
    # A step has one row with images at most, or KTO's two of one prompt, and one step has none.
    lab = lab_of("smolvlm_256m", [2, *[0] * 9, 1])
    cases = [
        ("dpo", "method=lora"),
        ("sft", "method=full", ALL),
        ("kto", "method=lora", "images.train=[language,connector]", f"model.path={seeing('gemma3_4b')}"),
        ("reward", "method=lora", ALL, "hw.checkpointing=true", f"model.path={seeing('qwen3_vl_4b')}"),
        (
            "dpo",
            "method=freeze",
            "images.train=[language,connector]",
            "freeze.modules=[embed_tokens,lm_head]",
            f"model.path={seeing('idefics_9b')}",
        ),
        ("sft", "method=full", "images.train=[connector]", f"model.path={seeing('gemma4_26b_a4b')}"),
        ("dpo", "method=qlora", "images.train=[language,connector]", f"model.path={seeing('idefics2_8b')}"),
    ]
    full = write_image_pairs(lab.folder / "full.jsonl", [1] * 11)  # Its lone last row leaves a rank a filler.
    # This template has no new markers, so nothing but an image takes the backward pass into its language model.
    cases += [("sft", "method=full", "images.train=[connector]", "model.template=zephyr", f"data.path={full}")]
    cases += [("sft", "method=lora", "images.train=[tower]", f"model.path={seeing('idefics_9b')}", f"data.path={full}")]
    runs = launched(lab, ("hw.devices=2", f"hw.sharding={sharding}", "hw.micro_batch=2"), cases)
    for run, (stage, *case) in zip(runs, cases, strict=True):
        assert_same(run, alone(lab, stage, *case, "hw.micro_batch=4"))


CHOICES = [
    ("smolvlm_256m", "lora", "connector,tower"),
    ("smolvlm_256m", "full", "language"),
    ("gemma3_4b", "qlora", "language,connector"),
    ("qwen3_vl_4b", "int8", "language,tower"),
    ("qwen3_vl_4b", "full", "connector"),
    ("qwen3_5_9b", "freeze", "language,connector"),
    ("gemma4_e2b", "lora", "language,connector,tower"),
    ("gemma4_e2b", "full", "tower"),
    ("idefics2_8b", "galore", "language,connector"),
    ("smolvlm2", "mezo", "connector"),
    ("idefics_9b", "full", "language"),
    ("idefics_9b", "lora", "connector"),
    ("idefics_9b", "qlora", "language,connector,tower"),
]


def changed_parts(before, after):
    first, second = (dict(each.named_parameters()) for each in (before, after))
    assert first.keys() == second.keys()
    return {
        part for name, part in parts_of(before).items() if name in first and not torch.equal(first[name], second[name])
    }


@slow
@pytest.mark.parametrize(("name", "method", "parts"), CHOICES)
def test_the_chosen_parts_change_in_the_export_and_no_other(lab_of, name, method, parts):
    lab = lab_of(name, 4)
    run = lab.train("sft", f"method={method}", f"images.train=[{parts}]", "galore.rank=4", "train.epochs=2")
    export(run, lab.folder / "export")
    new_rows = {"language"} if run.record()["tokens"]["new_ids"] else set()
    assert changed_parts(plainly(lab.model), plainly(lab.folder / "export")) == {*parts.split(","), *new_rows}
    assert run.record()["parameters"]["trainable"] >= json.loads(run.plan_file.read_text())["trainable_parameters"]


@slow
@pytest.mark.parametrize("method", ["full", "freeze", "lora"])
def test_a_later_stage_on_text_keeps_what_an_adapter_did_to_the_tower(lab_of, pairs, method):
    lab = lab_of("gemma3_4b", 4)
    first = lab.train("sft", ALL)
    later = lab.train("dpo", f"method={method}", f"model.path={first.folder}", f"data.path={pairs}")
    for run in (first, later):
        export(run, run.folder / "export")
    exports = [plainly(run.folder / "export") for run in (first, later)]
    assert changed_parts(plainly(lab.model), exports[0]) == {"language", "connector", "tower"}
    assert changed_parts(*exports) == {"language"}


@slow
@pytest.mark.parametrize("parts", ["language", "language,connector", "language,connector,tower"])
def test_a_resumed_run_ends_with_the_same_bits_without_its_cache(lab_of, monkeypatch, parts):
    lab, settings = lab_of("idefics2_8b"), (f"images.train=[{parts}]", "lora.dropout=0.2", "train.epochs=2")
    stopped = stop_after_one_step(lab, monkeypatch, "dpo", *settings)
    shutil.rmtree(stopped.image_cache)
    resumed = weights_of(lab.train("dpo", *settings, name="stopped"))
    straight = weights_of(lab.train("dpo", *settings))
    assert all(torch.equal(resumed[name], straight[name]) for name in straight)


@pytest.mark.parametrize(("parts", "times"), [("language", 1), ("language,connector", 1), ("tower", 3)])
@pytest.mark.sample(1)
def test_how_often_an_image_is_encoded(lab_of, monkeypatch, parts, times):
    """A trained tower sees it for the reference and in each of two epochs."""
    seen, own = [], image_features.ImageEncoder.inputs
    monkeypatch.setattr(image_features.ImageEncoder, "inputs", lambda self, code: seen.append(code) or own(self, code))
    settings = f"images.train=[{parts}]", f"images.max_side={500 + len(parts)}"  # Which no cached reference has.
    run = lab_of("smolvlm_256m").train("dpo", *settings, "train.epochs=2", "hw.micro_batch=2")
    assert {seen.count(mark.code) for mark in stored_inputs(run).data.images.marks()} == {times}


@slow
def test_a_new_run_in_the_same_folder_finds_no_features_of_the_last(lab_of):
    (run := (lab := lab_of("smolvlm_256m")).opened("dpo", name="same")).image_cache.mkdir()
    lab.opened("dpo", "train.lr=1e-5", name="same")
    assert not run.image_cache.exists()


@slow
def test_a_reward_model_of_otters_kind_judges_text(lab_of, pairs):
    lab = lab_of("idefics_9b", 4)
    export(lab.train("reward"), judge := lab.folder / "judge")
    settings = f"eval.judge={judge}", "eval.enabled=true", "eval.samples=1", "eval.max_new_tokens=2"
    run = lab.train("sft", f"data.path={pairs}", "data.eval_fraction=0.3", *settings)
    assert json.loads(run.eval_file.read_text())["judge"]


@slow
def test_steps_without_images_are_no_stall_where_the_language_model_is_frozen(lab_of):
    order = Schedule(8, Train(global_batch=1))
    lab = lab_of("gemma3_4b", [int(row == order.rows_of(5)[0]) for row in range(8)])
    settings = "method=full", "images.train=[connector]", "train.global_batch=1", "model.template=zephyr"
    assert [bool(line["grad_norm"]) for line in lab.train("sft", *settings).metrics()] == [n == 5 for n in range(8)]
    with pytest.raises(RunFailed, match="No step had a gradient"):
        lab.train("sft", *settings, "train.max_steps=4")


def test_targets_that_leave_a_part_without_an_adapter_are_refused(lab_of):
    with pytest.raises(UserError, match="connector"):
        lab_of("smolvlm_256m").opened("sft", "images.train=[language,connector]", "lora.targets=[q_proj]")


def test_a_part_that_no_image_reaches_is_refused(lab_of, pairs):
    with pytest.raises(UserError, match="no row has an image"):
        lab_of("smolvlm_256m").train("sft", f"data.path={pairs}", "images.train=[language,connector]")

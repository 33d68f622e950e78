"""A run that format 1 wrote must open in every later release. Never regenerate those in tests/stored_runs."""

import json
import shutil

import pytest
import transformers

from alignment import cli
from alignment.models.sharded import trainable
from alignment.planning.earlier_run import left_whole
from alignment.recipe.compose import Request
from alignment.recipe.origin import resolve_origin
from alignment.running import jobs
from alignment.runs import Run
from tests.models.test_experts import assert_close, logits
from tests.support import ROOT, load_plainly, weights_of, write_pairs


@pytest.fixture
def stored(request, tmp_path, monkeypatch):
    """A copy, told where its base model now lies."""
    folder = shutil.copytree(ROOT / "tests/stored_runs" / getattr(request, "param", "format-1"), tmp_path / "stored")
    for file in folder.rglob("*.json"):
        if "@BASE@" in (text := file.read_text()):
            file.write_text(text.replace("@BASE@", str(folder / "base")))
    monkeypatch.chdir(folder)
    return folder


# QLoRA of a mixture, from when its experts were neither adapted nor quantized.
with_experts = pytest.mark.parametrize("stored", ["format-1-experts"], indirect=True)
AS_TYPED = (
    "dpo model.path=base model.template=zephyr data.path=pairs.jsonl hw=cpu method=qlora lora.r=2 lora.dropout=0 "
    "data.eval_fraction=0 train.global_batch=2 train.lr=0.01 train.max_length=96 eval.samples=0"
)


@pytest.fixture
def scales_as_recorded(monkeypatch):
    """With AVX-512, bitsandbytes reads a matrix whose rows are shorter than a block by its first scale alone.

    The stored QLoRA run has such rows, and was made on such a processor. This gives any other the same weights.
    """
    from bitsandbytes import functional

    def quantize(*args, own=functional.quantize_4bit, **kwargs):
        packed, state = own(*args, **kwargs)
        state.absmax.fill_(state.absmax[0].item())
        return packed, state

    monkeypatch.setattr(functional, "quantize_4bit", quantize)


@pytest.mark.parametrize("stored", ["format-1", "format-1-experts"], indirect=True)
def test_the_interrupted_run_resumes_as_the_finished_one_went(stored, capsys, scales_as_recorded):
    assert cli.main(["dpo", "--recipe", "interrupted/recipe.yaml"]) == 0
    assert "Resuming from step 2" in capsys.readouterr().out
    ours, theirs = ([line["loss"] for line in Run(name).metrics()] for name in ("interrupted", "finished"))
    assert len(ours) == 4 and ours == pytest.approx(theirs, rel=1e-4)


def test_the_finished_run_loads_and_is_a_starting_point(stored):
    run = Run("finished")
    assert (run.record()["format"], run.record()["status"]) == (1, "finished")
    assert load_plainly(run).peft_config["default"].r == 2
    assert [link["stage"] for link in resolve_origin("finished").chain] == ["dpo"]


@with_experts
def test_a_mixture_is_planned_with_the_layers_that_it_began_with(stored):
    def planned(*overrides, recipe_file=None):
        _, recipe, plan = jobs.decide(Request("dpo", list(overrides), recipe_file=recipe_file))
        return plan.trainable_parameters, left_whole(recipe)

    typed, began = AS_TYPED.split()[1:], Run("interrupted").record()["parameters"]["trainable"]
    experts = {f"model.layers.0.mlp.experts.{name}" for name in ("gate_up_proj", "down_proj")}
    assert planned(*typed, "output_dir=interrupted") == (began, experts)
    assert planned(recipe_file="interrupted/recipe.yaml") == (began, experts)
    assert planned(*typed, "output_dir=interrupted", "lora.use_dora=true")[1] == experts
    adapted = began + 4 * 2 * (16 + 32 + 16 + 16)
    assert planned(*typed, "output_dir=new") == (adapted, set())
    assert planned(*typed, "model.path=finished", "output_dir=later") == (adapted, experts)


@pytest.mark.slow
@with_experts
def test_a_mixture_keeps_its_model_in_evaluation_export_and_a_later_stage(stored, lab):
    assert cli.main(["eval", "finished", f"data.path={write_pairs(stored / 'other.jsonl', 4, seed=5)}"]) == 0
    assert cli.main(["export", "finished", "exported"]) == 0
    assert weights_of(stored / "exported").keys() == weights_of(stored / "base").keys()
    exported = transformers.AutoModelForCausalLM.from_pretrained("exported")
    later = lab.built("dpo", "model.path=finished", "method=qlora").trainer.model.eval()
    assert any(".experts." in name for name in trainable(later))
    for model in (exported, later):
        assert_close(logits(model), logits(load_plainly(Run("finished"))))


def test_a_later_format_is_refused(stored, capsys):
    run = Run("finished")
    run.record_file.write_text(json.dumps(run.record() | {"format": 99}))
    assert cli.main(["export", "finished", "out"]) == 2
    assert "later release" in capsys.readouterr().err

import json
import math

import pytest
import torch
from transformers import TrainerCallback

from alignment.errors import UserError
from alignment.inputs import stored_inputs
from alignment.models.sharded import trainable
from alignment.recipe.trl_names import LOSS_TYPES
from alignment.running.worker import work
from tests.support import STAGES, Lab, load_plainly, weights_of

IDS = torch.tensor([[0, 40, 41, 300, 512, 77, 513, 90]])


class LastLogits(TrainerCallback):
    """What the model in the trainer computes before the first step and after the last."""

    def on_train_begin(self, args, state, control, model, **kwargs):
        self.first = logits_of(model)

    def on_train_end(self, args, state, control, model, **kwargs):
        self.last = logits_of(model)


@torch.no_grad()
def logits_of(model):
    return model.eval()(input_ids=IDS).logits.float()


def watched(lab, stage, *overrides):
    run, seen = lab.opened(stage, *overrides), LastLogits()
    work(run, (seen,))
    return run, seen


@pytest.mark.parametrize("method", ["full", "lora", "qlora", "int8"])
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.sample(3)
def test_every_stage_trains_with_every_method_and_saves_what_it_trained(lab, stage, method):
    run, seen = watched(lab, stage, f"method={method}", "train.epochs=3", "train.lr=3e-3")
    losses = [line["loss"] for line in run.metrics()]
    epoch = len(losses) // 3
    assert sum(losses[-epoch:]) < 0.98 * sum(losses[:epoch])
    torch.testing.assert_close(logits_of(load_plainly(run)), seen.last, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(seen.first, seen.last, atol=1e-3)


@pytest.mark.parametrize(
    ("stage", "loss"), [(stage, loss) for stage in ("sft", "dpo", "kto") for loss in LOSS_TYPES[stage]]
)
@pytest.mark.sample(3)
def test_every_loss_type_trains(lab, stage, loss):
    smoothing = ["loss.label_smoothing=0.01"] if loss == "exo_pair" else []
    run = lab.train(stage, f"loss.type={loss}", "train.max_steps=2", *smoothing)
    assert all(math.isfinite(line["loss"]) and line["grad_norm"] > 0 for line in run.metrics())


def test_dpo_losses_combine_by_weight(lab):
    first = {
        name: lab.train("dpo", "train.max_steps=1", *overrides).metrics()[0]["loss"]
        for name, overrides in {
            "sft": ["loss.type=sft"],
            "both": ["loss.type=[sigmoid,sft]", "loss.weights=[2,0.5]"],
        }.items()
    }
    assert first["both"] == pytest.approx(2 * math.log(2) + 0.5 * first["sft"], rel=1e-5)


def test_the_reference_follows_length_desensitised_dpo(lab):
    assert lab.train("dpo", "trl.ld_alpha=0.3").metrics()[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("first", "second"),
    [("lora", "lora"), ("qlora", "qlora"), ("int8", "int8"), ("full", "lora"), ("lora", "full"), ("qlora", "lora"),
     ("qlora", "full")],
)  # fmt: skip
@pytest.mark.sample(2)
def test_a_stage_starts_from_exactly_the_earlier_policy(tmp_path, tiny, pairs, first, second, tied):
    lab = Lab(tmp_path, tiny(tie_word_embeddings=tied), pairs)
    sft, before = watched(lab, "sft", f"method={first}", "train.lr=1e-2", "lora.targets=[q_proj,down_proj]")
    dpo, after = watched(lab, "dpo", f"method={second}", f"model.path={sft.folder}", "lora.r=8", "lora.alpha=4")
    torch.testing.assert_close(after.first, before.last, atol=1e-4, rtol=1e-4)
    assert dpo.metrics()[0]["loss"] == pytest.approx(math.log(2), abs=1e-3 if first == "int8" else 1e-5)
    tolerance = 5e-2 if first == "int8" else 1e-4  # 8-bit layers round their inputs, which magnifies any difference.
    torch.testing.assert_close(logits_of(load_plainly(dpo)), after.last, atol=tolerance, rtol=1e-4)
    assert [link["stage"] for link in dpo.record()["chain"]] == ["sft", "dpo"]


def test_the_earlier_adapter_stays_frozen_inside_the_saved_one(lab):
    sft = lab.train("sft")
    dpo = lab.train("dpo", f"model.path={sft.folder}", "lora.r=8")
    earlier, later = weights_of(sft), weights_of(dpo)
    assert json.loads((dpo.model / "adapter_config.json").read_text())["r"] == 12
    for name, value in earlier.items():
        assert torch.equal(later[name][tuple(slice(size) for size in value.shape)], value)


@pytest.mark.parametrize("family", ["gpt2", "opt", "gemma2"])
@pytest.mark.parametrize("stage", ["reward", "kto"])
@pytest.mark.sample(1)
def test_other_layouts_chain_too(tmp_path, tiny, pairs, family, stage):
    lab = Lab(tmp_path, tiny(family), pairs)
    sft = lab.train("sft")
    run, seen = watched(lab, stage, f"model.path={sft.folder}")
    torch.testing.assert_close(logits_of(load_plainly(run)), seen.last, atol=1e-4, rtol=1e-4)


def test_an_adapter_written_by_peft_is_a_starting_point(lab, tmp_path):
    import peft
    from transformers import AutoModelForCausalLM

    settings = {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"q_proj": 3}}
    config = peft.LoraConfig(r=4, init_lora_weights=False, modules_to_save=["lm_head"], **settings)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(lab.model), config)
    model.lm_head.modules_to_save["default"].weight.data.mul_(2)
    model.save_pretrained(tmp_path / "theirs")
    built = lab.built("dpo", f"model.path={tmp_path / 'theirs'}", "model.template=zephyr")
    with torch.no_grad():
        ours, theirs = (each(input_ids=IDS % 500).logits for each in (built.trainer.model, model))
    torch.testing.assert_close(ours[..., :512], theirs, atol=1e-5, rtol=1e-4)


def test_a_quantized_chain_is_never_requantized(lab):
    sft = lab.train("sft", "method=qlora", "quant.double=true")
    with pytest.raises(UserError, match="method=qlora quant.type=nf4 quant.double=true"):
        lab.train("dpo", f"model.path={sft.folder}", "method=int8")


def test_a_reward_model_is_no_start_for_a_policy(lab):
    reward = lab.train("reward", "method=full")
    with pytest.raises(UserError, match="lm_head.weight, which would start random"):
        lab.train("dpo", f"model.path={reward.folder}")


@pytest.mark.parametrize("method", ["full", "lora"])
@pytest.mark.parametrize("stage", ["dpo", "kto"])
def test_no_second_model_is_loaded(lab, stage, method):
    trainer = lab.built(stage, f"method={method}").trainer
    assert trainer.ref_model is None
    assert list(getattr(trainer.model, "peft_config", ["default"])) == ["default"]


@pytest.mark.parametrize("method", ["full", "lora", "qlora", "int8"])
@pytest.mark.parametrize("stage", STAGES)
def test_trainable_weights_stay_fp32_under_bf16(lab, stage, method):
    trainer = lab.built(stage, f"method={method}", "hw.precision=bf16").trainer
    assert trainer.args.bf16
    assert {parameter.dtype for parameter in trainable(trainer.model).values()} == {torch.float32}


@pytest.mark.parametrize(("stage", "method"), [("dpo", "full"), ("kto", "qlora"), ("reward", "int8"), ("sft", "lora")])
@pytest.mark.sample(2)
def test_a_tiny_rate_moves_the_weights_in_bf16(lab, stage, method):
    run = lab.train(stage, f"method={method}", "hw.precision=bf16", "train.lr=5e-7", "data.eval_fraction=0.2")
    assert run.record()["status"] == "finished"  # The guard against still weights saw them move.
    assert {value.dtype for value in weights_of(run).values()} == {torch.float32}


@pytest.mark.parametrize("tied", [False, True])
def test_new_markers_train_under_lora_and_stop_generation(tmp_path, tiny, pairs, tied):
    from transformers import GenerationConfig

    run = Lab(tmp_path, tiny(tie_word_embeddings=tied), pairs).train("sft", "model.template=chatml")
    end = stored_inputs(run).chat.tokenizer.convert_tokens_to_ids("<|im_end|>")
    model = load_plainly(run)
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        assert (table.weight[end] - table.weight[:512].mean(0)).abs().max() > 1e-4
    assert end in GenerationConfig.from_pretrained(run.model).eos_token_id


def test_the_template_travels_with_the_weights(lab):
    from transformers import AutoTokenizer

    sft = lab.train("sft", "model.template=tulu")
    dpo = lab.train("dpo", "model=zephyr", f"model.path={sft.folder}")
    first, second = (AutoTokenizer.from_pretrained(run.model).chat_template for run in (sft, dpo))
    assert first == second


def test_a_reward_is_read_at_the_last_attended_token(lab):
    run = lab.train("reward", "method=full", "model.template=tulu")
    model, inputs = load_plainly(run), stored_inputs(run)
    row = inputs.data.train[0]
    ids = torch.tensor([row["prompt_ids"] + row["chosen_ids"]])
    assert ids[0, -1] == inputs.chat.tokenizer.eos_token_id
    padded = torch.nn.functional.pad(ids, (0, 3), value=inputs.chat.tokenizer.pad_token_id)
    with torch.no_grad():
        expected = model.score(model.model(ids).last_hidden_state[:, -1])
        torch.testing.assert_close(model(padded).logits, expected)


@pytest.mark.parametrize("asked", [False, True])
def test_dropout_is_off_unless_the_recipe_asks(tmp_path, tiny, pairs, asked):
    model = (
        Lab(tmp_path, tiny(attention_dropout=0.1), pairs).built("dpo", f"train.dropout={asked}").trainer.model.train()
    )
    first, second = (model(input_ids=IDS, use_cache=False).logits for _ in range(2))
    assert torch.equal(first, second) != asked


def test_a_router_loss_is_logged_on_the_fast_path(tmp_path, tiny, pairs):
    run = Lab(tmp_path, tiny("mixtral"), pairs).train("dpo", "method=full", "data.eval_fraction=0.2")
    assert run.record()["fast_path"]
    assert "aux_loss" in run.metrics()[0]


def test_rounding_an_earlier_full_run_is_a_deviation(lab):
    start = (f"model.path={lab.train('sft', 'method=full').folder}", "hw.precision=bf16")
    assert "rounded to bf16" in lab.opened("dpo", *start).record()["deviations"][0]
    assert not lab.opened("dpo", *start, "method=full").record()["deviations"]

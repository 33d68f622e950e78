"""On the fast path, tiny forms of the twenty current models take the step that transformers' own classes give."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.nn.utils.rnn import pad_sequence
from transformers import TrainerCallback

from alignment.inputs import stored_inputs
from alignment.models.tiny import tiny_form, tiny_tokenizer
from alignment.running.worker import work
from tests.current_models import CURRENT, RECURRENT, config_of
from tests.stand_in_gpu import A100, T4, as_gpu
from tests.support import Lab, distance, write_pairs
from tests.training.test_against_trl import Trace, assert_equal

SETTINGS = (
    "model.template=zephyr", "train.max_steps=2", "train.max_grad_norm=1e9", "train.lr=1e-5", "loss.beta=0.1",
    "hw.micro_batch=4",
)  # fmt: skip
ROUTER_WEIGHT = 0.5
# What each architecture has of these is made to bite at a tiny size.
FELT = {"final_logit_softcapping": 2.0, "router_aux_loss_coef": ROUTER_WEIGHT}


def cells(sample, kinds):
    slow = [pytest.mark.slow]
    return [
        pytest.param(*cell, marks=[] if cell in sample else slow) for cell in [(n, k) for n in CURRENT for k in kinds]
    ]


def lively(name):
    """Fresh weights make attention a mean and logits near 0, which would hide a wrong window, sink or scale."""
    values = config_of(name)
    text = tiny_form(values).config.get_text_config()
    felt = {key: value for key, value in FELT.items() if getattr(text, key, None)}
    model = tiny_form(values, **felt, **{"vocab_size": 520} if "qwen" in name else {})  # Its tokenizer adds a token.
    generator = torch.Generator().manual_seed(0)
    for own, weight in model.named_parameters():
        if "A_log" in own:
            weight.data.fill_(-4)
        elif "sinks" in own:
            weight.data.normal_(1, 1, generator=generator)
        elif weight.ndim > 1:
            weight.data.normal_(0, weight.shape[-1] ** -0.5, generator=generator)
    return model


@pytest.fixture
def lab(lab, tmp_path, name):
    lively(name).save_pretrained(folder := tmp_path / "model")
    tiny_tokenizer().save_pretrained(folder)
    return Lab(tmp_path, folder, write_pairs(tmp_path / "pairs.jsonl", 4, seed=name))


class Tokens(TrainerCallback):
    """Counts those that enter the model in the first step."""

    def on_step_begin(self, args, state, control, model, **kwargs):
        if not state.global_step:
            self.counts, table = [], model.get_input_embeddings()
            self.hook = table.register_forward_pre_hook(lambda _, given: self.counts.append(given[0].numel()))

    def on_step_end(self, *args, **kwargs):
        self.hook.remove()


def traced(lab, stage, *overrides, start=None):
    run = lab.opened(stage, *SETTINGS, *overrides)
    work(run, (trace := Trace(start), tokens := Tokens()))
    return run, trace, max(tokens.counts)


def own_scores(model, documents, masks):
    """Each document's summed log-probability, and the weighted router loss, from one call on padded rows."""
    ids, attended, scored = (
        pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
        for rows in (documents, [[1] * len(each) for each in documents], masks)
    )
    balances = getattr(model.config.get_text_config(), "router_aux_loss_coef", 0)
    routed = {"output_router_logits": True} if balances else {}
    output = model(input_ids=ids, attention_mask=attended, use_cache=False, **routed)
    log_probs = output.logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None]).squeeze(2)
    return (log_probs * scored[:, 1:]).sum(1), balances * output.aux_loss if balances else 0


def own_dpo(model, rows):
    sides = [(row["prompt_ids"], row[side]) for side in ("chosen_ids", "rejected_ids") for row in rows]
    documents = [prompt + answer for prompt, answer in sides]
    scores, router = own_scores(model, documents, [[0] * len(prompt) + [1] * len(answer) for prompt, answer in sides])
    chosen, rejected = (scores - scores.detach()).chunk(2)
    return -F.logsigmoid(0.1 * (chosen - rejected)).mean() + router, documents


def own_sft(model, rows):
    documents, masks = [], []
    for row in rows:
        lengths = row.get("seq_lengths") or [len(row["input_ids"])]
        documents += [each.tolist() for each in torch.tensor(row["input_ids"]).split(lengths)]
        masks += [each.tolist() for each in torch.tensor(row["loss_mask"]).split(lengths)]
    scores, router = own_scores(model, documents, masks)
    return -scores.sum() / sum(sum(mask[1:]) for mask in masks) + router, documents


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("name", "stage"),
    cells([("gpt_oss_20b", "dpo"), ("gemma4_e2b", "dpo"), ("qwen3_6_35b_a3b", "sft")], ("dpo", "sft")),
)
def test_the_first_step_is_that_of_the_models_own_class(lab, name, stage):
    packing = ("train.packing=true", "train.max_length=160") if stage == "sft" else ()
    run, trace, tokens = traced(lab, stage, "method=full", *packing)
    own = getattr(transformers, config_of(name)["architectures"][0]).from_pretrained(
        lab.model, attn_implementation="eager", dtype=torch.float32
    )
    loss, documents = {"dpo": own_dpo, "sft": own_sft}[stage](own, list(stored_inputs(run).data.train))
    loss.backward()

    record = run.record()
    assert record["fast_path"] is True and record["self_check"]["path"] == record["self_check"]["planned"]
    assert ("tree recurrence" in record["self_check"]["path"]) == (name in RECURRENT)
    assert tokens == len({tuple(each[:end]) for each in documents for end in range(1, len(each) + 1)})
    assert min(map(len, documents)) > (getattr(own.config.get_text_config(), "sliding_window", 0) or 0)
    assert trace.losses[0]["loss"] == pytest.approx(loss.item(), rel=1e-4)
    expected = {key: weight.grad for key, weight in own.named_parameters() if weight.grad is not None}
    assert distance(trace.gradients[0], expected) < 1e-4
    # A router's or a sink's gradient is a small part of the whole.
    least = 1e-2 * max(each.norm() for each in expected.values())
    for key, gradient in expected.items():
        assert (trace.gradients[0][key] - gradient).norm() <= 1e-4 * max(gradient.norm(), least), key


@pytest.mark.parametrize(
    ("name", "job"), cells([("granite4_1_30b", "kto lora")], ("dpo qlora", "kto lora", "reward lora"))
)
def test_adapters_take_the_steps_of_the_plain_path(lab, name, job):
    stage, method = job.split()
    settings = (f"method={method}", f"hw.checkpointing={stage == 'dpo'}", "train.adam_epsilon=1", "train.lr=0.01")
    run, ours, fewer = traced(lab, stage, *settings)
    plain, theirs, tokens = traced(lab, stage, *settings, "hw.share_prefixes=false", start=ours.start)
    assert (run.record()["fast_path"], plain.record()["fast_path"]) == (True, False) and fewer < tokens
    assert run.record()["self_check"]["path"] == run.record()["self_check"]["planned"]
    assert_equal(ours, theirs)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [A100, T4])
@pytest.mark.parametrize("name", ["gpt_oss_20b", "gemma4_e2b", "gemma3_4b", "qwen3_30b_a3b", "granite4_1_30b"])
def test_a_gpus_code_takes_the_same_steps(lab, name, capability):
    _, expected, _ = traced(lab, "dpo", "method=full", "hw.share_prefixes=false")
    with as_gpu(capability) as operators:
        run, found, _ = traced(lab, "dpo", "method=full")
    assert operators.calls and run.record()["self_check"]["path"] == run.record()["self_check"]["planned"]
    assert_equal(found, expected)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("name", CURRENT)
def test_this_gpu_keeps_its_planned_path_and_follows_the_cpu(lab, name):
    _, expected, _ = traced(lab, "sft", "hw.share_prefixes=false")
    run, found, _ = traced(lab, "sft", "hw=auto", "hw.devices=1", start=expected.start)
    assert run.record()["fast_path"] and run.record()["self_check"]["path"] == run.record()["self_check"]["planned"]
    assert found.losses[0]["loss"] == pytest.approx(expected.losses[0]["loss"], rel=0.02)

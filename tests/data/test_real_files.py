"""Public data sets and tokenizers, where they are at hand."""

import json
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

from alignment.data.tokenizer import load_chat
from alignment.errors import UserError
from alignment.recipe.data_schema import Columns, Labels
from alignment.recipe.schema import Recipe

FOLDER = Path(__file__).resolve().parents[3] / "shared" / "data"
needs_files = pytest.mark.skipif(not FOLDER.is_dir(), reason="the public data files are not beside this checkout")
ALL = ("sft", "reward", "dpo", "kto")
FILES = {
    "hh_helpful_base_test.jsonl": (1987, ALL),
    "ultrafeedback_flat_train.jsonl": (1000, ALL),
    "ultrafeedback_flat_eval.jsonl": (200, ALL),
    "ultrafeedback_binarized_firefly.jsonl": (16, ALL),
    "dpo_en_demo.json": (300, ALL),
    "kto_en_demo.json": (300, ("sft", "kto")),
    "glaive_toolcall_en_demo.json": (300, ("sft",)),
    "orca_openai_dpo_format.jsonl": (284, ALL),
    "toolcall_openai_format.jsonl": (86, ("sft",)),
    "gsm8k_messages.jsonl": (50, ("sft",)),
    "dpo_zh_question_response.jsonl": (500, ALL),
    "stack_exchange_paired.json": (25, ALL),
    "pandalm_human_votes.json": (999, ALL),
    "polite_short_pairs.json": (1100, ALL),
    "gsm8k_test.jsonl": (1319, ("sft",)),
    "sst2_dev.txt": (872, ("sft",)),
    "sst2_test.txt": (1821, ("sft",)),
    "sst2_train.txt": (6920, ("sft",)),
}
PROMPTS = {"ifeval.jsonl": 541, "gsm8k_test.jsonl": 1319, "mt_bench/question.jsonl": 80}
REFUSED = [
    ("gsm8k_test.jsonl", "dpo", "which suit sft"),
    ("glaive_toolcall_en_demo.json", "kto", "which suit sft"),
    ("ifeval.jsonl", "sft", "no column holds the completion"),
    ("mt_bench/question.jsonl", "sft", "expected a list of turns"),
    ("mt_bench/judge_prompts.jsonl", "sft", "no known shape has the columns"),
    ("mt_bench/gpt-4.jsonl", "sft", "no known shape has the columns"),
]
VOTES = {"columns": Columns(winner=["annotator1", "annotator2", "annotator3"]), "labels": Labels(tie=0)}


def keys(name):
    return VOTES if name.startswith("pandalm") else {}


@needs_files
@pytest.mark.parametrize("name", FILES)
def test_every_file_is_read_whole_and_starts_each_of_its_stages(name, read, prepared):
    rows, stages = FILES[name]
    _, counts = read(FOLDER / name, stages[-1], **keys(name))
    assert counts["read"] == rows and counts["kept"] >= rows * 0.75
    for stage in stages:
        assert prepared(FOLDER / name, stage, first_rows=4, **keys(name))[0].summary["read"] == 4


@needs_files
@pytest.mark.parametrize("name", PROMPTS)
def test_files_of_prompts_are_read_whole_for_an_online_stage(name, read):
    counts = read(FOLDER / name, "grpo")[1]
    assert counts["read"] == counts["kept"] == PROMPTS[name]


@needs_files
@pytest.mark.parametrize(("name", "stage", "message"), REFUSED)
def test_a_file_that_does_not_suit_the_stage_is_refused(name, stage, message, read):
    with pytest.raises(UserError, match=message):
        read(FOLDER / name, stage)


@needs_files
@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_every_file_prepares_whole_for_each_of_its_stages(name, prepared):
    rows, stages = FILES[name]
    tokenizer = public_chat("HuggingFaceTB/SmolLM2-135M-Instruct").tokenizer
    for stage in stages:
        result, _ = prepared(FOLDER / name, stage, None, tokenizer, eval_fraction=0.05, **keys(name))
        assert result.summary["read"] == rows and len(result.train) > rows / 3 and len(result.eval)


@needs_files
@pytest.mark.parametrize(
    ("name", "reason", "count"),
    [
        ("hh_helpful_base_test.jsonl", "identical answers", 2),
        ("hh_helpful_base_test.jsonl", "empty answer", 3),
        ("ultrafeedback_flat_train.jsonl", "tie", 111),
        ("pandalm_human_votes.json", "tie", 105),
    ],
)
def test_known_flaws_are_found(name, reason, count, read):
    assert read(FOLDER / name, **keys(name))[1]["dropped"][reason] == count


def public_chat(source, stage="dpo"):
    """Only the Hub's own client can say that the Hub is out of reach. Any refusal of ours then fails the test."""
    try:
        hf_hub_download(source, "tokenizer.json")
    except (HfHubHTTPError, LocalEntryNotFoundError):
        pytest.skip(f"{source} is neither cached nor served here")
    return load_chat(Recipe(stage=stage), source)


@pytest.mark.parametrize(
    ("source", "new"),
    [
        ("HuggingFaceTB/SmolLM2-135M", ["<|im_start|>", "<|im_end|>"]),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", []),
        ("distilbert/distilgpt2", ["<|im_start|>", "<|im_end|>", "<|pad|>"]),
    ],
)
def test_public_tokenizers(source, new):
    chat = public_chat(source, "reward")
    assert chat.tokenizer.convert_ids_to_tokens(chat.new_ids) == new
    assert chat.tokenizer.decode(chat.stop_ids[0]) == "<|im_end|>" and chat.tokenizer.pad_token_id not in chat.stop_ids


@needs_files
def test_a_model_s_own_template_gives_its_serving_ids(prepared):
    path, tokenizer = FOLDER / "gsm8k_messages.jsonl", public_chat("HuggingFaceTB/SmolLM2-135M-Instruct").tokenizer
    result, _ = prepared(path, "sft", None, tokenizer)
    for row, line in zip(result.train, path.read_text(encoding="utf-8").splitlines(), strict=True):
        turns = json.loads(line)["messages"]
        trained = [token for token, on in zip(row["input_ids"], row["loss_mask"], strict=True) if on]
        assert row["input_ids"] == tokenizer.apply_chat_template(turns, return_dict=False)
        assert tokenizer.decode(trained).strip() == turns[-1]["content"].lstrip() + "<|im_end|>"

"""Runs on rows with images, and plain transformers' way with the same."""

import functools
import json

import peft
import pytest
import torch
import transformers
from PIL import Image

from tests import vision

chat_of = functools.lru_cache(4)(vision.chat_of)
LONG = "train.max_length=512"
HELD = ("data.eval_fraction=0.5", "eval.samples=4", "eval.max_new_tokens=5", "eval.temperature=0")


@pytest.fixture(autouse=True)
def unregistered(monkeypatch):
    """Loading an export's own reward class registers it for the whole process, where a later run would find it."""
    monkeypatch.setattr(transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, "_extra_content", {})


def train(lab, folder, stage, *overrides, name=None):
    """Two steps on eight pairs, with a learning rate that moves a tiny model far."""
    data = lab.folder / "pictured.jsonl"
    if not data.exists():
        vision.write_image_pairs(data, 8)
    given = (f"model.path={folder}", f"data.path={data}", LONG, "train.max_steps=2", "train.lr=2e-2")
    return lab.train(stage, *given, *overrides, name=name)


def rows_of(lab):
    """By prompt, with their images opened."""
    rows = map(json.loads, (lab.folder / "pictured.jsonl").read_text().splitlines())
    return {row["prompt"]: row | {"images": [Image.open(lab.folder / name) for name in row["images"]]} for row in rows}


def plain_model(folder):
    if not (folder / "adapter_config.json").exists():
        return transformers.AutoModelForImageTextToText.from_pretrained(folder).eval()
    base = plain_model(type(folder)(peft.PeftConfig.from_pretrained(folder).base_model_name_or_path))
    return peft.PeftModel.from_pretrained(base, folder).eval()


def plain_inputs(folder, turns):
    """From the processor in `folder`. `turns` are lists of texts and images, the user's first."""
    processor = chat_of(folder).vision.processor
    roles, asks = ["user", "assistant"] * len(turns), len(turns) % 2 == 1
    if isinstance(processor, transformers.IdeficsProcessor):
        images = [each for turn in turns for each in turn if not isinstance(each, str)]
        texts = ["".join(each if isinstance(each, str) else "<image>" for each in turn) for turn in turns]
        messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
        text = processor.tokenizer.apply_chat_template(messages, add_generation_prompt=asks, tokenize=False)
        first, *rest = text.removeprefix(processor.tokenizer.bos_token).split("<image>")
        parts = [first, *(each for pair in zip(images, rest, strict=True) for each in pair if each != "")]
        return processor(text=[parts], return_tensors="pt")

    def part(each):
        return {"type": "text", "text": each} if isinstance(each, str) else {"type": "image", "image": each}

    messages = [{"role": role, "content": list(map(part, turn))} for role, turn in zip(roles, turns, strict=False)]
    return processor.apply_chat_template(
        messages, add_generation_prompt=asks, tokenize=True, return_dict=True, return_tensors="pt"
    )


@torch.no_grad()
def plain_reply(model, folder, turns, most):
    """The greedy ids."""
    inputs = plain_inputs(folder, turns)
    output = model.generate(**inputs, max_new_tokens=most, do_sample=False, eos_token_id=chat_of(folder).stop_ids)
    return output[0, inputs["input_ids"].shape[1] :].tolist()

"""Stock TRL on raw rows with images: its own collators, the model's processor, and pixels for every sequence."""

import json

import datasets
import peft
import torch
import transformers
import trl
from PIL import Image
from transformers.models.idefics import processing_idefics as idefics

from alignment.inputs import stored_inputs
from alignment.training.batching import Schedule
from alignment.training.trl_private import expose_head_bias

CLASSES = {
    stage: [getattr(trl, f"{stage.upper()}{kind}") for kind in ("Trainer", "Config")] for stage in ("sft", "dpo", "kto")
}


def raw_pairs(file, chat):
    """As the template writes them. An answer ends with its terminator, where TRL would go on to a line break."""
    for row in map(json.loads, file.read_text().splitlines()):
        images = [Image.open(file.parent / name).convert("RGB") for name in row["images"]]
        if not chat.vision.placeholder:  # Idefics 1 has a published format, and no template.
            shown = "<fake_token_around_image>".join(["", *["<image>"] * len(images), ""]) if images else " "
            answers = {side: f" {row[side]}<end_of_utterance>" for side in ("chosen", "rejected")}
            yield {
                "prompt": f"<s>User:{shown}{row['prompt']}<end_of_utterance>\nAssistant:",
                "images": images,
                **answers,
            }
            continue
        asked = [
            {"role": "user", "content": [*[{"type": "image"}] * len(images), {"type": "text", "text": row["prompt"]}]}
        ]
        prompt = chat.tokenizer.apply_chat_template(asked, tokenize=False, add_generation_prompt=True)
        answers = {}
        for side in ("chosen", "rejected"):
            answered = [*asked, {"role": "assistant", "content": [{"type": "text", "text": row[side]}]}]
            whole, stop = (
                chat.tokenizer.apply_chat_template(answered, tokenize=False),
                chat.tokenizer.decode(chat.stop_ids[0]),
            )
            start = len(prompt) if whole.startswith(prompt) else whole.rindex(row[side])
            answers[side] = whole[start : whole.rindex(stop)] + stop
        yield {"prompt": prompt, "images": images, **answers}


def stock_trainer(run, file, adapter):
    """One micro-batch a step, of the rows that the run's step has. `adapter` is the run's LoraConfig, or None."""
    recipe, inputs = run.recipe(), stored_inputs(run)
    pairs, train, rows = list(raw_pairs(file, inputs.chat)), recipe.train, []
    for index in (index for step in range(2) for index in Schedule(len(inputs.data.train), train).rows_of(step)):
        stored = inputs.data.train[index]
        pair, label = pairs[stored["source_row"]], stored.get("label", True)
        alone = {
            "prompt": pair["prompt"],
            "images": pair["images"],
            "completion": pair["chosen" if label else "rejected"],
        }
        rows.append({"dpo": pair, "sft": alone, "kto": alone | {"label": label}}[recipe.stage])
    trainer_class, config_class = CLASSES[recipe.stage]
    args = config_class(
        output_dir=str(run.folder / "stock"), per_device_train_batch_size=train.global_batch, max_steps=2,
        learning_rate=train.lr, lr_scheduler_type=train.schedule, max_grad_norm=train.max_grad_norm, max_length=None,
        train_sampling_strategy="sequential", activation_checkpointing=False, bf16=False, use_cpu=True,
        logging_steps=1, save_strategy="no", disable_tqdm=True, pad_to_multiple_of=None,
        **({} if recipe.stage == "sft" else {"beta": recipe.loss.beta}),
    )  # fmt: skip
    model = transformers.AutoModelForImageTextToText.from_pretrained(inputs.origin.base)
    processor = inputs.chat.vision.processor
    if model.config.model_type == "idefics":
        model, processor = _within_trls_reach(model, processor)
    features = datasets.Dataset.from_list([row | {"images": None} for row in rows[:1]]).features
    features["images"] = datasets.List(datasets.Image())
    data = datasets.Dataset.from_list(rows, features)
    adapter = adapter and peft.LoraConfig(
        **{
            name: getattr(adapter, name)
            for name in ("r", "lora_alpha", "target_modules", "modules_to_save", "trainable_token_indices")
        }
    )
    trainer = trainer_class(model=model, args=args, train_dataset=data, processing_class=processor, peft_config=adapter)
    expose_head_bias(
        trainer.model
    )  # Random weights look as if they had never learnt the markers, whose rows then train.
    return trainer


def _within_trls_reach(model, processor):
    """TRL's head reads one of Idefics 1's two tables of tokens, and its collators cannot call that processor.

    So this is the same model with its tables joined, and with a processor that is called as the others are.
    """
    weights, config, tokenizer = model.state_dict(), model.config, processor.tokenizer
    for table, second in (("model.embed_tokens", "additional_embedding"), ("lm_head", "additional_fc")):
        weights[f"{table}.weight"] = torch.cat([weights[f"{table}.weight"], weights.pop(f"{table}.{second}.weight")])
    config.vocab_size, config.additional_vocab_size = len(weights["lm_head.weight"]), 0
    joined = type(model)(config)
    joined.load_state_dict(weights)

    def with_mask(backbone, args, kwargs):
        seen, _ = idefics.image_attention_mask_for_packed_input_ids(kwargs["input_ids"], tokenizer, "pt")
        mask = idefics.incremental_to_binary_attention_mask(seen, "pt", kwargs["pixel_values"].shape[1])
        return args, kwargs | {"image_attention_mask": mask}

    def call(self, text, images=None, **options):
        batch = tokenizer(text, **options)
        pixels = own_call(self, text=[["", *each] for each in images or [[]] * len(text)])["pixel_values"]
        return batch | {"pixel_values": pixels}

    own_call = type(processor).__call__
    processor.__class__ = type(type(processor).__name__, (type(processor),), {"__call__": call})
    joined.model.register_forward_pre_hook(with_mask, with_kwargs=True)
    return joined, processor

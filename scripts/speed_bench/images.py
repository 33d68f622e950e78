"""Stock TRL's DPO on the image pairs of `scripts/image_study.py`, in the run's order and on the same weights.

TRL processes images in its collator, and refuses to precompute the reference for them.
"""

import json
from pathlib import Path
from typing import Any

from datasets import Dataset, Image
from peft import LoraConfig
from transformers import AutoModelForImageTextToText, AutoProcessor
from trl import DPOConfig, DPOTrainer

from alignment.inputs import stored_inputs
from alignment.models.loading import DTYPES
from alignment.models.lora import adaptable_weights
from alignment.runs import Run
from alignment.selftest.stock import ordered_rows


def stock_image_trainer(run: Run, plan: dict[str, Any], micro_batch: int) -> DPOTrainer:
    recipe, inputs = run.recipe(), stored_inputs(run)
    train, file = recipe.train, Path(str(recipe.data.path))
    given = [json.loads(line) for line in file.read_text().splitlines()]
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    rows = [
        {name: [{"role": role, "content": row[name]}] for name, role in roles.items()}
        | {"image": str(file.parent / row["image"])}
        for row in (given[each["source_row"]] for each in ordered_rows(run, inputs.data.train))
    ]
    model = AutoModelForImageTextToText.from_pretrained(
        inputs.origin.base, revision=inputs.origin.revision, dtype=DTYPES[plan["precision"]], device_map=plan["device"]
    )
    # TRL's `all-linear` would adapt the tower too, which costs it a backward pass there.
    targets = [name.removesuffix(".weight") for name in adaptable_weights(model)]
    args = DPOConfig(
        output_dir=str(run.folder / "stock"),
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=train.global_batch // micro_batch,
        max_steps=train.max_steps or -1,
        num_train_epochs=train.epochs,
        learning_rate=train.lr,
        lr_scheduler_type=train.schedule,
        max_grad_norm=train.max_grad_norm,
        max_length=train.max_length,
        beta=recipe.loss.beta,
        seed=train.seed,
        train_sampling_strategy="sequential",
        activation_checkpointing=plan["checkpointing"],
        bf16=plan["precision"] == "bf16",
        use_cpu=plan["device"] == "cpu",
        pad_to_multiple_of=None,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    return DPOTrainer(
        model=model,
        args=args,
        train_dataset=Dataset.from_list(rows).cast_column("image", Image()),
        processing_class=AutoProcessor.from_pretrained(run.tokenizer),
        peft_config=LoraConfig(r=recipe.lora.r, lora_alpha=recipe.lora.alpha, target_modules=targets),
    )

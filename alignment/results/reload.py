"""Run as a script: loads an exported model with transformers alone, and writes its outputs for some rows of ids."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file


@torch.no_grad()
def outputs(model: Any, rows: list[list[int]], reward: bool) -> list[float]:
    """Each row's score, or each token's log-probability."""
    values: list[float] = []
    for row in rows:
        ids = torch.tensor([row], device=model.device)
        logits = model(input_ids=ids, use_cache=False).logits[0].float()
        picked = logits if reward else logits[:-1].log_softmax(-1).gather(1, ids[0, 1:, None].to(logits.device))
        values += picked.flatten().tolist()
    return values


@torch.no_grad()
def last_outputs(model: Any, inputs: dict[str, torch.Tensor], count: int, reward: bool) -> list[float]:
    """Of one row with whatever else a processor gives: its score, or the log-probabilities of its last tokens."""
    logits = model(**inputs, use_cache=False).logits[0]
    if reward:
        return logits.flatten().tolist()
    picked = logits[-count - 1 : -1].float().log_softmax(-1).gather(1, inputs["input_ids"][0, -count:, None])
    return picked.flatten().tolist()


def main(folder: str, exchange: Path) -> None:
    job = json.loads(exchange.read_text())
    auto_class = getattr(transformers, job["auto_class"])
    model, report = auto_class.from_pretrained(folder, output_loading_info=True, **job["options"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=job["trust_tokenizer"])
    result = {
        "missing": sorted(report["missing_keys"]),
        "template": tokenizer.chat_template,
        "outputs": outputs(model.eval(), job["rows"], job["reward"]),
    }
    if image := job.get("image"):
        result["outputs"] += last_outputs(model, load_file(image["file"]), image["count"], job["reward"])
    exchange.write_text(json.dumps(result))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))

"""The four stages, chained, on the real model and real data. Skipped where the data is absent."""

import math

import pytest

from tests.support import ROOT, Lab, load_plainly

DATA = ROOT.parent / "shared" / "data"


@pytest.mark.slow
@pytest.mark.skipif(not DATA.is_dir(), reason="the real data is not here")
def test_sft_then_dpo_reward_and_kto_from_its_adapter(tmp_path):
    import torch

    short = ("train.max_steps=2", "train.global_batch=2", "train.max_length=256", "train.lr=1e-4", "eval.enabled=false")
    sft = Lab(tmp_path, "HuggingFaceTB/SmolLM2-135M", DATA / "gsm8k_messages.jsonl").train("sft", *short, name="sft")
    later = Lab(tmp_path, sft.folder, DATA / "ultrafeedback_binarized_firefly.jsonl")
    dpo = later.train("dpo", *short, "lora.r=8")
    reward = later.train("reward", *short)
    kto = later.train("kto", *short, f"data.path={DATA / 'kto_en_demo.json'}")
    assert dpo.metrics()[0]["loss"] == pytest.approx(math.log(2), abs=1e-4)
    for run in (sft, dpo, reward, kto):
        assert all(line["grad_norm"] > 0 for line in run.metrics())
        assert load_plainly(run)(input_ids=torch.tensor([[1, 200, 300]])).logits.isfinite().all()

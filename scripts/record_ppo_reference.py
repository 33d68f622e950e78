"""Records what TRL's last PPO trainer computes on fixed rollouts, as tests/training/test_ppo_against_trl.py expects it.

It needs an environment of its own, since the TRL that this project installs has no PPO:

    python -m venv /tmp/trl-ppo && /tmp/trl-ppo/bin/pip install trl==1.12.0
    /tmp/trl-ppo/bin/python scripts/record_ppo_reference.py

The test builds the same models and rollouts from this file. Only sampling, the reward and the order of mini-batches are
replaced; the trainer's own loop does the rest.
"""

import importlib
import importlib.metadata
import json
import math
import tempfile
import zlib
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

RELEASE = "1.12.0"
RECORD = Path(__file__).resolve().parents[1] / "tests" / "references" / f"trl-{RELEASE}-ppo.safetensors"
WORDS = ["<pad>", "</s>", "<unk>", *(f"w{number}" for number in range(3, 16))]
PAD, STOP = 0, 1
STEPS, PROMPTS, LIMIT, SEED, ADAM_EPSILON = 2, 16, 6, 42, 1e-2
# By TRL's names. `shared` puts the value head on the policy's own backbone.
CASES: dict[str, dict[str, Any]] = {
    "separate": {"learning_rate": 0.02, "num_ppo_epochs": 2, "num_mini_batches": 2, "missing_eos_penalty": 1.0},
    "head": {"learning_rate": 0.03, "num_ppo_epochs": 3, "num_mini_batches": 1, "kl_coef": 0.3, "shared": True},
    "options": {
        "learning_rate": 0.02, "num_ppo_epochs": 2, "num_mini_batches": 1, "kl_coef": 0.5, "kl_estimator": "k3",
        "whiten_rewards": True, "gamma": 0.9, "lam": 0.7, "cliprange": 0.1, "cliprange_value": 0.05, "vf_coef": 0.5,
        "temperature": 0.8,
    },
}  # fmt: skip


def tokenizer() -> Any:
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    names = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **names)


def model(scorer: bool) -> Any:
    """Each weight is drawn from its name, so that no library's initialization matters."""
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = {"vocab_size": len(WORDS), "pad_token_id": PAD, "eos_token_id": STOP, "bos_token_id": None}
    config = transformers.LlamaConfig(**sizes, **tokens, **{"num_labels": 1} if scorer else {})
    built = (transformers.LlamaForSequenceClassification if scorer else transformers.LlamaForCausalLM)(config)
    for name, weight in built.named_parameters():
        noise = np.random.RandomState([zlib.crc32(name.encode()), scorer]).normal(size=weight.shape)
        weight.data.copy_(torch.tensor(0.3 * noise + (weight.ndim == 1)))
    return built


def rollout(step: int) -> list[tuple[list[int], list[int]]]:
    """Prompts and replies of unequal lengths. Some replies are cut in the first step, and all stop in the second."""
    chance = np.random.RandomState(step)

    def words(count: int) -> list[int]:
        return chance.randint(3, len(WORDS), count).tolist()

    lengths = [place % (LIMIT + 2 if step == 0 else LIMIT - 1) for place in range(PROMPTS)]
    return [(words(chance.randint(1, 6)), [*words(length), STOP][:LIMIT]) for length in lengths]


def reward(completions: list[str]) -> list[float]:
    return [sum(math.sin(WORDS.index(word)) for word in text.split()) for text in completions]


def scores(step: int) -> list[float]:
    return reward([" ".join(WORDS[id] for id in reply if id != STOP) for _, reply in rollout(step)])


def record(name: str, shared: bool = False, **settings: Any) -> tuple[dict[str, torch.Tensor], list[dict[str, float]]]:
    from datasets import Dataset

    ppo = importlib.import_module("trl.experimental.ppo")
    source = ppo.ppo_trainer
    policy, value, judge = model(scorer=False), model(scorer=True), model(scorer=True)
    if shared:
        value.model, value.score = policy.model, torch.nn.Linear(policy.config.hidden_size, 1)
        # Ours starts at the mean reward of the first rollout's states.
        states = [min(len(reply) + 1, LIMIT) for _, reply in rollout(0)]
        torch.nn.init.zeros_(value.score.weight)
        torch.nn.init.constant_(value.score.bias, float(np.average(scores(0), weights=states)))
    config = ppo.PPOConfig(
        output_dir=tempfile.mkdtemp(), per_device_train_batch_size=PROMPTS, total_episodes=STEPS * PROMPTS,
        response_length=LIMIT, stop_token="eos", lr_scheduler_type="linear", adam_epsilon=ADAM_EPSILON, bf16=False,
        gradient_checkpointing=False, use_cpu=True, num_sample_generations=0, save_strategy="no", disable_tqdm=True,
        report_to="none", **{"temperature": 1.0} | settings,
    )  # fmt: skip
    rows = Dataset.from_dict({"input_ids": [[3]] * STEPS * PROMPTS})
    trainer = ppo.PPOTrainer(config, tokenizer(), policy, None, judge, rows, value, eval_dataset=rows)

    def padded(step: int, part: int, side: str) -> torch.Tensor:
        return source.pad([torch.tensor(pair[part]) for pair in rollout(step)], PAD, side)

    def generate(network: Any, prompts: torch.Tensor, *_: Any) -> tuple[torch.Tensor, torch.Tensor]:
        whole = torch.cat([prompts, padded(trainer.state.global_step, 1, "right")], 1)
        return whole, source.forward(network, whole, PAD).logits[:, prompts.shape[1] - 1 : -1] / config.temperature

    def score(network: Any, ids: torch.Tensor, *rest: Any) -> Any:
        if network is not judge:
            return get_reward(network, ids, *rest)
        return None, torch.tensor(scores(trainer.state.global_step)), None

    def whiten(values: torch.Tensor, mask: torch.Tensor, shift_mean: bool = True) -> torch.Tensor:
        whitened = masked_whiten(values, mask, shift_mean)
        found[f"{name}/advantages/{trainer.state.global_step}"] = whitened * mask  # Advantages come last.
        return whitened

    def backward(loss: torch.Tensor) -> None:
        loss.backward()
        ours = {f"value_model.{key.replace('model.', 'backbone.')}": each for key, each in value.named_parameters()}
        named = {each: key for key, each in (ours | dict(policy.named_parameters())).items()}
        gradients.append(torch.cat([each.grad.flatten() for each in sorted(named, key=named.__getitem__)]))
        losses.append(loss.detach())

    found: dict[str, torch.Tensor] = {}
    gradients: list[torch.Tensor] = []
    losses: list[torch.Tensor] = []
    get_reward, masked_whiten = source.get_reward, source.masked_whiten
    seeds = [[SEED, step, epoch] for step in range(STEPS) for epoch in range(config.num_ppo_epochs)]
    orders = [np.random.RandomState(seed).permutation(PROMPTS) for seed in seeds]
    trainer.dataloader = [{"input_ids": padded(step, 0, "left")} for step in range(STEPS)]
    trainer.accelerator.backward = backward
    with (
        mock.patch.multiple(source, batch_generation=generate, get_reward=score, masked_whiten=whiten),
        mock.patch.object(np.random, "permutation", side_effect=orders),
    ):
        trainer.train()
    found |= {f"{name}/gradients": torch.stack(gradients), f"{name}/losses": torch.stack(losses)}
    return found, [{key: each for key, each in line.items() if "/" in key} for line in trainer.state.log_history]


def main() -> None:
    versions = {package: importlib.metadata.version(package) for package in ("trl", "transformers", "torch")}
    if versions["trl"] != RELEASE:
        raise SystemExit(f"This is TRL {versions['trl']}. Run it in an environment that has trl=={RELEASE}.")
    tensors, logs = {}, {}
    for name, settings in CASES.items():
        found, logs[name] = record(name, **settings)
        tensors |= found
    RECORD.parent.mkdir(exist_ok=True)
    save_file(tensors, RECORD, {"logs": json.dumps(logs), "versions": json.dumps(versions)})


if __name__ == "__main__":
    main()

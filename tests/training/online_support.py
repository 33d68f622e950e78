"""A lab for the online stages, and stock TRL on given samples."""

import contextlib
import functools
from unittest import mock

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM

from alignment.inputs import stored_inputs
from alignment.models.tiny import tiny_model, tiny_tokenizer
from alignment.recipe.rewards import STAND_IN, stand_in
from alignment.training.online_trainer import OnlineTrainer
from tests.support import Lab
from tests.training.test_against_trl import CHANGES

ONLINE = ("rloo", "grpo")  # Those that stock TRL has.
SETTINGS = (f"online.reward={STAND_IN}", "online.samples_per_prompt=3", "online.max_new_tokens=8", "eval.enabled=false")


def stopping_model(family="llama"):
    """A tiny random model that often ends its reply, so that samples differ in length."""
    # Under the usual cap of 0.5, no token could be much likelier than another.
    model = tiny_model(
        family, **CHANGES.get(family, {}) | ({"final_logit_softcapping": 6.0} if family == "gemma2" else {})
    )
    head, states = model.get_output_embeddings(), []
    with torch.no_grad(), head.register_forward_hook(lambda layer, inputs, output: states.append(inputs[0])):
        model.get_input_embeddings().weight[:, 0] += 0.2
        model.eval()(input_ids=torch.arange(2, 66).view(4, 16))
        usual = states[0].mean((0, 1))
        head.weight[1] += 4 * usual / usual.square().sum()
    return model


@functools.cache
def stopping_folder(parent, family):
    for part in (stopping_model(family), tiny_tokenizer()):
        part.save_pretrained(parent / f"stopping-{family}")
    return parent / f"stopping-{family}"


class OnlineLab(Lab):
    def overrides(self, *overrides, name=None):
        return super().overrides(*SETTINGS, "model.template=zephyr", *overrides, name=name)


def online_lab(lab, family="llama"):
    return OnlineLab(lab.folder, stopping_folder(lab.model.parent, family), lab.data)


@contextlib.contextmanager
def recorded_samples():
    """Yields a list that receives each step's groups of samples, in the step's order."""
    steps, reward = [], OnlineTrainer.reward

    def recording(self, rows, samples, step=None):
        if step is not None:
            size = self.recipe.online.samples_per_prompt
            groups = {row["place"]: samples[index * size :][:size] for index, row in enumerate(rows)}
            steps.append([groups[place] for place in sorted(groups)])
        return reward(self, rows, samples, step)

    with mock.patch.object(OnlineTrainer, "reward", recording):
        yield steps


def stock_trainer(run, steps):
    """TRL's own rewards, reference, advantages, loss and loop, with a whole step in one pass."""
    recipe, inputs = run.recipe(), stored_inputs(run)
    groups = [group for step in steps for group in step]
    waiting = [[sample.ids for group in step for sample in group] for step in steps]
    rloo = recipe.stage == "rloo"

    class Stock(trl.RLOOTrainer if rloo else trl.GRPOTrainer):
        def _tokenize_prompts(self, prompts):
            return [list(groups[int(prompt)][0].prompt) for prompt in prompts], None, {}

        def _generate_single_turn(self, *args, **kwargs):
            return waiting.pop(0) if rloo else (waiting.pop(0), None, None)

    def reward(completions, **kwargs):
        return stand_in([text.removeprefix(" ") for text in completions])

    reward.__name__ = "stand_in"
    online, train = recipe.online, recipe.train
    args = (trl.RLOOConfig if rloo else trl.GRPOConfig)(
        output_dir=str(run.folder / "stock"),
        per_device_train_batch_size=train.global_batch * online.samples_per_prompt,
        num_generations=online.samples_per_prompt,
        max_completion_length=online.max_new_tokens,
        temperature=online.temperature,
        beta=recipe.loss.beta,
        max_steps=len(steps) * online.updates,
        num_iterations=online.updates,
        epsilon=online.clip or 0.2,
        epsilon_high=online.clip_high,
        learning_rate=train.lr,
        lr_scheduler_type=train.schedule,
        adam_epsilon=train.adam_epsilon,
        shuffle_dataset=False,
        activation_checkpointing=False,
        bf16=False,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        **({} if rloo else {"loss_type": recipe.loss.type}) | recipe.trl,
    )
    eager = {"attn_implementation": "eager"} if inputs.origin.config.get("attn_logit_softcapping") else {}
    adapter = LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=recipe.lora.alpha, target_modules="all-linear")
    return Stock(
        model=AutoModelForCausalLM.from_pretrained(inputs.origin.base, dtype=torch.float32, **eager),
        reward_funcs=reward,
        args=args,
        train_dataset=Dataset.from_dict({"prompt": list(map(str, range(len(groups))))}),
        processing_class=inputs.chat.tokenizer,
        peft_config=adapter if recipe.uses_adapter else None,
    )

"""`alignment download`: fetches what a training command reads from the Hub, so that it then runs without a network."""

import dataclasses
from collections.abc import Collection

import torch
from huggingface_hub import constants
from transformers.utils.import_utils import is_env_variable_true

from alignment.data.sources import resolve
from alignment.inputs import gather_inputs
from alignment.judging.judge import check_judge
from alignment.judging.rewarding import require_reward
from alignment.judging.scorers import scorer_tokenizer
from alignment.judging.specs import find_network
from alignment.models.adapters import Adapter
from alignment.models.architecture import skeleton
from alignment.models.hub_kernels import hub_kernels
from alignment.models.loading import load_config
from alignment.models.portable import find_sentencepiece
from alignment.models.weight_files import download_weights
from alignment.recipe.compose import Request
from alignment.recipe.eval_schema import is_endpoint
from alignment.recipe.origin import Origin
from alignment.recipe.rewards import names_function, rewards_of
from alignment.recipe.schema import Recipe
from alignment.results.benchmarks import download_tasks
from alignment.running import jobs
from alignment.runs import Run


def download(request: Request) -> None:
    recipe = jobs.placed(request).compose()
    download_stage(recipe, Run(jobs.output_dir(recipe)))
    conclude()


def download_stage(recipe: Recipe, run: Run, to_be_trained: Collection[str] = ()) -> None:
    """`to_be_trained` are the keys and rewards that name an earlier stage's run. The weights come last."""
    if recipe.smoke:
        print("A rehearsal downloads nothing. Leave out smoke=true for what the real run needs.")
        return
    if run.has_progress():
        recipe.commits = run.recipe().commits  # It resumes on these, wherever the Hub has moved since.
    scorers = _scorers(recipe, to_be_trained)
    if recipe.eval.enabled:
        download_tasks(recipe)
    for source in recipe.data.mix or [recipe.data]:
        for part in resolve(source, recipe.commits):
            if part and part.download:
                print(f"Data: {part.name}{_at(part.revision)}", flush=True)
                part.download()
    if "model.path" not in to_be_trained:
        inputs = gather_inputs(recipe)
        print(f"Prepared {len(inputs.data.train):,} training rows and {len(inputs.data.eval):,} held-out rows.")
        _download_model("Model", inputs.origin)
        find_sentencepiece(dataclasses.replace(recipe, commits=inputs.commits), [inputs.origin], inputs.chat.tokenizer)
        _download_kernels(recipe, inputs.origin)
    for key, origin in scorers:
        _download_model(key, origin)
        scorer_tokenizer(origin, key)


def _scorers(recipe: Recipe, to_be_trained: Collection[str]) -> list[tuple[str, Origin]]:
    """The rewards and the judge, where they are models. A function's file is run, as it may load a model of its own."""
    named, commits = [], dict(recipe.commits)
    if recipe.is_online:
        require_reward(recipe)
        rewards = [each for each in rewards_of(recipe) if each.spec not in to_be_trained]
        named += [("online.reward", each.spec, each.label) for each in rewards]
    if recipe.eval.enabled and recipe.eval.judge and "eval.judge" not in to_be_trained:
        check_judge(recipe.eval, commits=commits)
        named.append(("eval.judge", recipe.eval.judge, recipe.eval.judge_label))
    return [
        (key, find_network(spec, label, key, commits).origin)
        for key, spec, label in named
        if not (is_endpoint(spec) or names_function(spec))
    ]


def _download_model(role: str, origin: Origin) -> None:
    print(f"{role}: {origin.base}{_at(origin.revision)}", flush=True)
    download_weights(origin.base, origin.revision)
    if origin.adapter:
        print(f"{role}: the adapter {origin.adapter}{_at(origin.adapter_revision)}", flush=True)
        Adapter.read(origin.adapter, origin.adapter_revision)


def _download_kernels(recipe: Recipe, origin: Origin) -> None:
    """A run can do without them, so a failure is only reported."""
    config = load_config(recipe, origin)
    if recipe.hw.is_cpu or not is_env_variable_true("USE_HUB_KERNELS", default="YES"):
        return
    if not torch.version.cuda:
        print("Kernels: none, since this torch is not built for CUDA. docs/install.md says how to choose its build.")
        return
    try:
        for kernel in hub_kernels(skeleton(config, trust_remote_code=recipe.model.trust_remote_code)):
            try:
                kernel.download()
                print(f"Kernel: {kernel.repo}", flush=True)
            except FileNotFoundError:
                print(f"Kernel: {kernel.repo} has no build for this torch, so runs do without it.")
    except Exception as error:  # The Hub, `kernels` and a model's own code share no base class.
        print(f"Kernels: not fetched ({_first_line(error)}). Training goes without them, a little more slowly.")


def conclude() -> None:
    print(f"Done. With HF_HOME={constants.HF_HOME} and HF_HUB_OFFLINE=1, the training command needs no network.")


def _at(commit: str | None) -> str:
    return f" at {commit[:8]}" if commit else ""


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__

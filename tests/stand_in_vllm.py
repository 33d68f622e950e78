"""vLLM's engine on a CPU, for TRL's own code to send weights to and to sample from."""

import contextlib
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from trl.generation import vllm_generation

from alignment.models.sampling import Sampling, Wish, sample_sharing
from alignment.running.worker import work
from alignment.runs import Run
from alignment.training.strategy import loading_whole
from tests.training.online_support import stopping_model


class Engine:
    """Stands in for `vllm.LLM` under TRL's own `VLLMGeneration`: a second model that knows only what it is sent."""

    def __init__(self, model, **options):
        with loading_whole():
            self.model, self.options, self.calls = stopping_model().eval(), options, 0
        runner = SimpleNamespace(model_runner=SimpleNamespace(model=self))
        self.llm_engine = SimpleNamespace(model_executor=SimpleNamespace(driver_worker=runner))

    def load_weights(self, named):
        for name, value in named:
            self.model.get_parameter(name).data.copy_(value)

    def reset_prefix_cache(self):
        self.calls += 1

    @torch.no_grad()
    @loading_whole()  # Under ZeRO-3, transformers would wait for the other rank at every token.
    def generate(self, prompts, sampling_params, use_tqdm):
        settings, results = sampling_params, []
        for number, prompt in enumerate(each["prompt_token_ids"] for each in prompts):
            wish = Wish(tuple(prompt), (self.calls, number), settings.max_tokens)
            ids = sample_sharing(self.model, [wish], Sampling(settings.stop_token_ids))[0]
            scores = self.model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 :].log_softmax(-1)
            tops = [{i: SimpleNamespace(rank=1, logprob=float(row[i]))} for i, row in zip(ids, scores, strict=False)]
            output = SimpleNamespace(token_ids=ids, logprobs=None if settings.logprobs is None else tops)
            results.append(SimpleNamespace(prompt_token_ids=prompt, outputs=[output]))
        return results


@contextlib.contextmanager
def serving(run):
    """For a run that was planned without vLLM, since the planner refuses that on a CPU."""
    recipe = run.recipe()
    recipe.online.vllm = True
    stand_ins = {
        "is_vllm_available": lambda **versions: not versions,
        "LLM": Engine,
        "SamplingParams": SimpleNamespace,
        "os": SimpleNamespace(environ={}),
        "ensure_master_addr_port": lambda: None,
    }
    with (
        mock.patch.multiple(vllm_generation, create=True, **stand_ins),
        mock.patch.object(Run, "recipe", lambda _: recipe),
    ):
        yield


if __name__ == "__main__":
    for folder in (Path(sys.argv[1]) / "runs.txt").read_text().splitlines():
        with serving(run := Run(Path(folder))):
            work(run)
    os._exit(0)  # gloo sometimes aborts a rank as its interpreter shuts down.

"""Micro-batches of samples: their size, their forward pass, their weight in an update, and TRL's loss of them."""

from typing import Any

import torch
from torch import Tensor, nn

from alignment.training import ranks, rollouts, trl_private
from alignment.training.packing import Size
from alignment.training.rollouts import Sample
from alignment.training.trainer import Row, StepTrainer

DRIFT = "policy/approxkl_avg"  # The KL from the policy that drew the samples, for each token.


class SampleTrainer(StepTrainer):
    filler = {"prompt_ids": [0]}
    loss_unit = "samples"
    metric_units = dict.fromkeys(("entropy", "kl", DRIFT), "scored_tokens")

    def loss_inputs(self, samples: list[Sample], log_probs: Tensor) -> dict[str, Any]:
        """What the stage adds to the batch that TRL's loss is given."""
        raise NotImplementedError

    def counts(self, row: Row) -> dict[str, int]:
        return {"tokens": len(row["prompt_ids"])}

    def size(self, row: Row) -> Size:
        if "samples" in row:
            return Size.of(len(row["prompt_ids"]), [len(sample.ids) for sample in row["samples"]])
        limit = rollouts.sample_limit(self.recipe, row["prompt_ids"])
        return Size.of(len(row["prompt_ids"]), [limit] * self.recipe.online.samples_per_prompt)

    def scores(self, model: nn.Module, samples: list[Sample], **options: Any) -> Any:
        options |= {"temperature": self.recipe.online.temperature, "statistics": torch.is_grad_enabled()}
        with self.accelerator.autocast():
            return rollouts.token_scores(model, samples, self.args.device, **options)

    @torch.no_grad()
    def log_probs(self, samples: list[Sample]) -> list[list[float]]:
        """Where weights are split, every rank must make equally many calls, if need be without samples."""
        if not samples:
            if self.plan.splits_weights:
                self.scores(self.model, self.trial_batch([self.filler])["samples"])
            return []
        rows = self.scores(self.model, samples).log_probs.tolist()
        return [row[: len(sample.ids)] for row, sample in zip(rows, samples, strict=True)]

    @property
    def is_noisy(self) -> bool:
        """Whether a training pass gives other log-probabilities than a scoring one."""
        recipe = self.recipe
        dropout = recipe.train.dropout or (recipe.uses_adapter and recipe.lora.dropout)
        return bool(dropout or self.args.neftune_noise_alpha or recipe.method_spec.bits == 8)

    @torch.no_grad()
    def score_as_drawn(self, passes: list[list[Sample]], **options: Any) -> None:
        """A filler is scored too, since ranks with split weights meet in every forward pass."""
        for samples in passes:
            samples = samples or self.trial_batch([self.filler])["samples"]
            rollouts.keep_scores(samples, self.scores(self.model, samples, **options))

    def sample_counts(self, samples: list[Sample]) -> dict[str, float]:
        return {
            "rows": len(samples) / self.recipe.online.samples_per_prompt,
            "samples": len(samples),
            "tokens": sum(len(sample.prompt) + len(sample.ids) for sample in samples),
            # Every sample may be masked, and a mean over the step still needs something to divide by.
            "scored_tokens": sum(len(sample.ids) for sample in samples if sample.trained) or 1e-9,
        }

    def micro_batches(self, passes: list[list[Sample]], is_repeat: bool = False) -> list[dict[str, Any]]:
        """This rank's of one update. `is_repeat`: an earlier epoch has counted these samples' tokens."""
        own = self.sample_counts([sample for samples in passes for sample in samples])
        everyone = ranks.gather(own)
        totals = {name: max(1, round(sum(counts[name] for counts in everyone))) for name in own}
        batches = [
            self.pass_of(each, totals[self.loss_unit]) if each else self.trial_batch([self.filler]) for each in passes
        ]
        for batch in batches:
            batch["step_counts"] = totals
            batch["counts"] |= {"tokens": 0} if is_repeat else {}
        return batches

    def pass_of(self, samples: list[Sample], step_total: int) -> dict[str, Any]:
        counts = self.sample_counts(samples)
        weight = counts[self.loss_unit] / step_total * ranks.world_size()
        return {"samples": samples, "counts": counts, "weight": weight}

    def trial_batch(self, rows: list[Row]) -> dict[str, Any]:
        """Samples as long as allowed, which share nothing but their prompt."""
        samples = []
        for row in rows:
            length = 1 if row is self.filler else rollouts.sample_limit(self.recipe, row["prompt_ids"])
            for number in range(self.recipe.online.samples_per_prompt):
                zeros = [0.0] * length
                samples.append(Sample(row["prompt_ids"], [number] * length, reference=zeros, sampler=zeros))
        return {"samples": samples, "counts": {}, "weight": 0.0}

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Tensor:
        samples = inputs["samples"]
        output = self.scores(model, samples, **trl_private.router_options(self))
        if not inputs["weight"] or not samples[0].old:
            rollouts.keep_scores(samples, output)
        if not inputs["weight"]:
            # Against any other reference the ratio of a made-up token can overflow, and 0 times that is not 0.
            for sample in samples:
                sample.reference = sample.sampler = sample.old
        return super().compute_loss(model, inputs | {"output": output})

    def micro_batch_loss(
        self, model: nn.Module, inputs: dict[str, Any], step_counts: dict[str, int]
    ) -> tuple[Tensor, dict[str, float]]:
        samples, output, device = inputs["samples"], inputs["output"], self.args.device
        trained = rollouts.padded([[int(sample.trained)] * len(sample.ids) for sample in samples], device)
        loss, metrics = self.loss_of(samples, output, trained, step_counts)
        if self.recipe.online.updates > 1:
            moved = (output.log_probs.detach() - rollouts.padded([sample.old for sample in samples], device)) * trained
            metrics[DRIFT] = float(moved.square().sum() / 2 / trained.sum().clamp(min=1))
        return loss, metrics

    def loss_of(
        self, samples: list[Sample], output: Any, trained: Tensor, totals: dict[str, int]
    ) -> tuple[Tensor, dict[str, float]]:
        """By default TRL's. `trained` masks the tokens of `output`, and `totals` are the counts of the whole update."""
        ids = rollouts.padded([sample.ids for sample in samples], trained.device)
        batch = {
            "prompt_ids": ids[:, :0],
            "prompt_mask": ids[:, :0],
            "completion_ids": ids,
            "completion_mask": trained,
            "advantages": torch.tensor([sample.advantage for sample in samples], device=trained.device),
        }
        batch |= self.loss_inputs(samples, output.log_probs.detach())
        # The forward pass is done, so TRL gets a model that only hands over its result.
        handing_over: Any = lambda **_: output  # noqa: E731
        return super().micro_batch_loss(handing_over, batch, totals)

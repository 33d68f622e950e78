"""What every stage adds to its TRL trainer: steps whose rows and update do not depend on the hardware.

Each micro-batch's loss is TRL's mean over it, weighted by its share of the global batch. The weighted losses of all
ranks add up to the mean over the step, however it was dealt out.
"""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, TypeVar

import torch
from datasets import Dataset
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import Trainer

from alignment.errors import UserError
from alignment.models.scoring import Answer, log_probs
from alignment.models.sharded import full_shape, trainable
from alignment.planning.plan import Plan
from alignment.planning.workload import optimizer_state
from alignment.recipe.schema import Recipe
from alignment.training import held_out_pass, ranks, trl_private
from alignment.training.batching import Schedule, deal
from alignment.training.curve import Curve
from alignment.training.metrics import Pass, combined
from alignment.training.packing import Budget, Size, pack

Row = dict[str, Any]
T = TypeVar("T")
_SPLIT = ("zero2", "zero3", "fsdp")
_ROWS_PACKED_TOGETHER = 512  # For the reference. The last micro-batch of so many is the only one left part empty.


class StepTrainer(trl_private.PreparedRows, Trainer):
    """Comes before a TRL trainer in a stage's bases."""

    loss_is_scaled_for_ga = True

    config_class: ClassVar[Any]
    filler: ClassVar[Row]  # The smallest row that reaches every trainable weight.
    loss_unit: ClassVar[str] = "rows"  # The count that the loss is a mean over.
    metric_units: ClassVar[dict[str, str]] = {}  # The same for each metric that is not a mean over rows.
    reshuffles: ClassVar[bool] = True
    uses_reference = False  # True where the loss cannot do without one. A stage's spec may ask for one anyway.

    def __init__(
        self, recipe: Recipe, plan: Plan, schedule: Schedule, rows: Dataset, fast: bool, **trl_arguments: Any
    ) -> None:
        self.recipe, self.plan, self.schedule, self.rows, self.fast = recipe, plan, schedule, rows, fast
        if self.uses_reference and not recipe.stage_spec.reference:
            raise UserError(f"The trainer of {recipe.stage} needs a reference. Give its Stage reference=True.")
        self.uses_reference, self.takes_gradients = recipe.stage_spec.reference, recipe.method_spec.gradients
        self.first_step = 0
        self.reference: dict[str, float] = {}
        self.image_settings: str | None = None  # The processor's fingerprint, where rows have images.
        self.tokens_seen = 0
        self.carried: dict[str, Any] = {}  # JSON values of a stage's own, which checkpoints keep.
        self.held_out: list[Row] = []
        self.curve = Curve()
        self.validation_figures: Callable[[int], dict[str, float]] = lambda step: {}
        self._passes: list[Pass] = []
        with trl_private.no_reference_model(), trl_private.whole_token_tables(trl_arguments["model"]):
            super().__init__(train_dataset=rows, **trl_arguments)
        if self.uses_reference:
            trl_private.read_reference_from_batches(self)

    # What a stage defines.

    @classmethod
    def config_fields(cls, recipe: Recipe, summary: dict[str, Any], flatten: bool) -> dict[str, Any]:
        """The stage's own fields of its TRL config. `flatten`: whether packed rows may be joined into one."""
        raise NotImplementedError

    def counts(self, row: Row) -> dict[str, int]:
        """At least `tokens` (all that the row holds) and `scored_tokens`."""
        raise NotImplementedError

    def example(self, row: Row) -> Row:
        """The row as TRL's collator takes it."""
        raise NotImplementedError

    def reference_answers(self, row: Row) -> list[Answer]:
        return []

    def micro_batch_loss(
        self, model: nn.Module, inputs: dict[str, Any], step_counts: dict[str, int]
    ) -> tuple[Tensor, dict[str, float]]:
        """The mean loss and metrics of this rank's micro-batch, by default TRL's. `step_counts`: of the whole step."""
        with trl_private.pass_metrics(self) as metrics:
            return super().compute_loss(model, inputs), metrics

    def add_parts(self) -> list[nn.Module]:
        """Adds whatever trains beside the policy to the finished model, and returns it."""
        return []

    def hold_out(self, rows: Dataset) -> None:
        """Takes the rows to validate on."""
        self.held_out = list(rows)

    def validate(self, rows: list[Row]) -> dict[str, float]:
        """The figures of held-out rows, without `eval_`. Every rank calls this, in eval mode and without gradients."""
        return held_out_pass.figures(self, rows)[0]

    # Steps and micro-batches.

    @property
    def last_step(self) -> int:
        """Earlier than the schedule's once train.patience has run out."""
        return self.curve.stopped_at or self.schedule.steps

    def step_rows(self, step: int) -> list[Row]:
        return [self.rows[index] for index in self.schedule.rows_of(step)]

    def size(self, row: Row) -> Size:
        """Every stage's row is a prompt, if it has one, and the sequences that follow it."""
        answers = [len(ids) for name, ids in row.items() if name.endswith("_ids") and name != "prompt_ids"]
        return Size.of(len(row.get("prompt_ids", ())), answers)

    def budget(self, scoring: bool = False) -> Budget | None:
        """None where a micro-batch is a number of rows. `scoring`: for micro-batches that no backward pass follows."""
        plan, padded = self.plan, not self.fast
        if not (tokens := plan.reference_tokens if scoring else plan.micro_batch_tokens):
            return None
        multiple = getattr(self.args, "pad_to_multiple_of", None) if padded and not scoring else None
        return Budget(tokens, plan.micro_batch, padded, multiple or 1)

    def dealt(self, rows: list[Row], by_rows: bool = False) -> list[list[list[Row]]]:
        """A step's rows by rank, then micro-batch. An empty one is a filler. `by_rows` sets a token budget aside."""
        plan, count = self.plan, ranks.world_size()
        if (budget := self.budget()) and not by_rows:
            packed = pack([self.size(row) for row in rows], budget, count)
            hands = [packed[rank::count] for rank in range(count)]
        else:
            lengths = [self.counts(row)["tokens"] for row in rows]
            hands = [list(filter(None, hand)) for hand in deal(lengths, plan.micro_batch, count, plan.accumulation)]
        most = max(map(len, hands))
        return [self.with_fillers([[rows[index] for index in indices] for indices in hand], most) for hand in hands]

    def with_fillers(self, passes: list[list[T]], most: int) -> list[list[T]]:
        """`most`: the busiest rank's count. Ranks meet in every micro-batch under ZeRO and FSDP, else once a step."""
        needed = most if self.plan.sharding in _SPLIT else 1
        return passes + [[] for _ in range(needed - len(passes))]

    def scoring_passes(self, groups: list[tuple[int, list[Answer]]]) -> list[list[Answer]]:
        """Each group is the length of a prompt and the answers to it, which stay together. It needs a budget."""
        budget = self.budget(scoring=True)
        assert budget is not None
        sizes = [Size.of(prompt, [len(answer.ids) - prompt for answer in answers]) for prompt, answers in groups]
        return [[answer for index in indices for answer in groups[index][1]] for indices in pack(sizes, budget)]

    def reference_batches(self) -> Iterator[list[Answer]]:
        """The rows of the first epoch, which are all that the run will see. With a budget, micro-batches span steps."""
        steps = range(min(self.schedule.steps, self.schedule.steps_per_epoch))
        together = math.ceil(_ROWS_PACKED_TOGETHER / self.schedule.batch) if self.budget(scoring=True) else 1
        for first in steps[::together]:
            rows = [row for step in steps[first : first + together] for row in self.step_rows(step)]
            if self.budget(scoring=True):
                yield from self.scoring_passes([(len(row["prompt_ids"]), self.reference_answers(row)) for row in rows])
            else:
                passes = (own for hand in self.dealt(rows) for own in hand if own)
                yield from ([answer for row in own for answer in self.reference_answers(row)] for own in passes)

    def score(self, answers: list[Answer]) -> list[float]:
        """Log-probabilities under the policy as it is now. Every rank must make equally many calls."""
        if self.model.training:
            self.model_wrapped.eval()
        return log_probs(self.model_wrapped, answers, self.args.device, self.fast)

    def reference_of(self, row: Row) -> list[float]:
        return [0.0 if "weightless" in row else self.reference[answer.key] for answer in self.reference_answers(row)]

    def total_counts(self, rows: list[Row]) -> dict[str, int]:
        totals: dict[str, int] = defaultdict(int, rows=len(rows))
        for row in rows:
            for name, count in self.counts(row).items():
                totals[name] += count
        return totals

    def collate(self, rows: list[Row], step_total: int) -> dict[str, Any]:
        if not rows:
            return self.trial_batch([self.filler])
        counts = self.total_counts(rows)
        batch = self._batch(rows)
        # Ranks' gradients are averaged, not summed.
        return {**batch, "counts": dict(counts), "weight": counts[self.loss_unit] / step_total * ranks.world_size()}

    def trial_batch(self, rows: list[Row]) -> dict[str, Any]:
        """A micro-batch that does all its work and adds nothing to the gradient."""
        return {**self._batch([{**row, "weightless": True} for row in rows]), "counts": {}, "weight": 0.0}

    def _batch(self, rows: list[Row]) -> dict[str, Any]:
        batch = self.data_collator([self.example(row) for row in rows])
        # Under DeepSpeed, Trainer rounds every float tensor of a batch to half precision. It leaves lists alone.
        return {name: value.tolist() if name.startswith("ref_") else value for name, value in batch.items()}

    def step_batches(self, step: int) -> list[dict[str, Any]]:
        """This rank's micro-batches of one step: `accumulation` of them at most."""
        rows = self.step_rows(step)
        totals = dict(self.total_counts(rows))
        hand = self.dealt(rows)[ranks.rank()]
        assert len(hand) <= self.plan.accumulation  # The loader has no room for more.
        return [self.collate(own, totals[self.loss_unit]) | {"step_counts": totals} for own in hand]

    def seed_step(self) -> None:
        """Seeding each step afresh leaves no random state to carry through a checkpoint."""
        torch.manual_seed(hash((self.recipe.train.seed, self.state.global_step, ranks.rank())) % 2**63)

    # What a method may change.

    def decay_groups(self) -> list[dict[str, Any]]:
        """The trainable weights as Trainer groups them for its own optimizers."""
        decaying = set(self.get_decay_parameter_names(self.model))
        named = [(name, parameter) for name, parameter in self.model.named_parameters() if parameter.requires_grad]
        return [
            {"params": [each for name, each in named if (name in decaying) == decays], "weight_decay": rate}
            for decays, rate in ((True, self.args.weight_decay), (False, 0.0))
        ]

    def room_for_state(self) -> list[Tensor]:
        """Tensors as large as this rank's share of the state that the optimizer's first step will make on the GPU."""
        if self.plan.offload and self.plan.sharding != "fsdp":
            return []
        tables = {layer.weight for layer in self.model.modules() if isinstance(layer, nn.Embedding)}
        split = ranks.world_size() if self.plan.sharding in _SPLIT else 1
        sizes = [
            full_shape(weight).numel() * optimizer_state(self.recipe.train.optimizer, weight in tables) / split
            for weight in trainable(self.model).values()
        ]
        return [torch.empty(math.ceil(size), dtype=torch.uint8, device=self.args.device) for size in sizes]

    def try_pass(self, batch: dict[str, Any]) -> None:
        """Forward and backward passes over a `trial_batch`, beside room for the optimizer. They leave no trace."""
        reserved = self.room_for_state()
        # DeepSpeed would take an optimizer step if this micro-batch counted as the end of one.
        trl_private.ends_no_step(self)
        # A step's second micro-batch is the first to meet the gradients of an earlier one.
        for _ in range(min(self.plan.accumulation, 2)):
            self.training_step(self.model_wrapped, dict(batch))
        del reserved
        if not self.is_deepspeed_enabled:
            self.model_wrapped.zero_grad()

    # Trainer's hooks.

    def get_train_dataloader(self) -> DataLoader:
        return DataLoader(
            _Passes(self),
            batch_size=None,
            collate_fn=dict,
            num_workers=self.args.dataloader_num_workers,
            prefetch_factor=self.args.dataloader_prefetch_factor,
            pin_memory=self.args.dataloader_pin_memory and self.plan.device == "cuda",
        )

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        trl_private.begin_step(self)
        self.seed_step()
        return list(filter(None, itertools.islice(epoch_iterator, self.plan.accumulation))), None

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Tensor:
        inputs = {
            name: torch.tensor(value, device=self.args.device) if name.startswith("ref_") else value
            for name, value in inputs.items()
        }
        weight, counts = inputs.pop("weight"), inputs.pop("counts")
        step_counts = inputs.pop("step_counts", counts)
        muted = contextlib.nullcontext() if weight else self.model.register_forward_hook(_admit_no_gradient)
        with muted:
            loss, metrics = self.micro_batch_loss(model, inputs, step_counts)
        if weight:
            self._passes.append(({**metrics, "loss": loss.item()}, counts))
        return loss * weight

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        # Trainer's figure counts padding, and walks every parameter in every micro-batch to get it.
        return 0

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs.update(self.step_metrics())
            if math.isfinite(logs["loss"]):  # Otherwise the guards are about to end the run.
                logs.update(self.validation_figures(self.state.global_step))
        self.state.epoch = self.state.global_step / self.schedule.steps_per_epoch
        super().log(logs, start_time)

    def step_metrics(self) -> dict[str, float]:
        """The loss and TRL's metrics, each as its mean over the whole step."""
        metrics, tokens = self.take_metrics()
        self.tokens_seen += tokens
        return metrics | {"num_tokens": self.tokens_seen}

    def take_metrics(self) -> tuple[dict[str, float], int]:
        """Of all ranks' micro-batches since the last call, with the number of their tokens."""
        passes = [each for own in ranks.gather(self._passes) for each in own]
        self._passes = []
        units = self.metric_units | {"loss": self.loss_unit}
        return combined(passes, units), sum(counts["tokens"] for _, counts in passes)


def _admit_no_gradient(model: nn.Module, inputs: Any, output: Any) -> None:
    """For a micro-batch of zero weight. Its made-up reference can overflow a loss, and 0 times that is not 0."""
    for value in output.values():
        if isinstance(value, Tensor) and value.requires_grad:
            # DDP, where it looks for unused weights, sends None to an output that the loss does not use.
            value.register_hook(lambda gradient: gradient if gradient is None else torch.zeros_like(gradient))


class _Passes(torch.utils.data.Dataset):
    """This rank's micro-batches, from the step that the run starts or resumes at to its last. Unused ones are empty."""

    def __init__(self, trainer: StepTrainer) -> None:
        self.trainer = trainer
        self.step, self.batches = -1, list[dict[str, Any]]()

    def __len__(self) -> int:
        return (self.trainer.schedule.steps - self.trainer.first_step) * self.trainer.plan.accumulation

    def __getitem__(self, index: int) -> dict[str, Any]:
        step, within = divmod(index, self.trainer.plan.accumulation)
        if step != self.step:
            self.step, self.batches = step, self.trainer.step_batches(self.trainer.first_step + step)
        return self.batches[within] if within < len(self.batches) else {}

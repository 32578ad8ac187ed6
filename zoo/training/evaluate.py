"""Loss and accuracy over examples that go through the model a few at a time."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from zoo.runs.data import Data
from zoo.tasks.base import IGNORE_INDEX, Examples, Task
from zoo.training.distributed import all_reduce_sum, shard_for_rank
from zoo.utils.errors import InputError
from zoo.utils.seeding import global_seed


@dataclass
class MetricSums:
    """Sums over scored targets. `correct` is None for targets that are not classes."""

    scored: int = 0
    loss: float = 0.0
    correct: int | None = None

    def add(self, other: "MetricSums") -> None:
        self.scored += other.scored
        self.loss += other.loss
        if other.correct is not None:
            self.correct = (self.correct or 0) + other.correct

    @classmethod
    def read(cls, sums: Tensor) -> "MetricSums":
        """From what `Scorer.score` returns, or a sum of those."""
        scored, loss, correct, classified = sums.tolist()
        return cls(int(scored), loss, int(correct) if classified else None)

    def over_processes(self, accelerator: Accelerator) -> "MetricSums":
        own = [self.scored, self.loss, self.correct or 0, self.correct is not None]
        scored, loss, correct, has_classes = all_reduce_sum(own, accelerator)
        return MetricSums(int(scored), loss, int(correct) if has_classes else None)

    def means(self) -> dict[str, float]:
        accuracy = {} if self.correct is None else {"accuracy": self.correct / self.scored}
        return {"loss": self.loss / self.scored, **accuracy}


def count_scored(targets: Tensor) -> int:
    return len(targets) if targets.is_floating_point() else int((targets != IGNORE_INDEX).sum())


def microbatches_for_rank(
    examples: Examples, task: Task, micro_batch_size: int, accelerator: Accelerator
) -> list[Examples]:
    """This process's share of the examples, a few at a time."""
    if not count_scored(examples[1]):
        raise InputError(f"{type(task).__name__} gave a batch in which no target is scored.")
    microbatches = zip(
        *(tensor.split(micro_batch_size) for tensor in shard_for_rank(examples, accelerator)), strict=True
    )
    return [(inputs, targets) for inputs, targets in microbatches if count_scored(targets)]


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """From pinned memory, the host does not wait for the copy, and goes on to prepare the next batch."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def sum_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


class Scorer:
    """Scores microbatches with no host sync. Targets are checked on the host, before they go to the device."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self._classes: int | None = None  # known after the first output
        self._extremes = (0, 0)

    def check(self, targets: Tensor) -> None:
        """Call this with each batch's targets, of which at least one is scored."""
        if not targets.is_floating_point():
            lowest, highest = targets[targets != IGNORE_INDEX].aminmax()
            self._extremes = int(lowest), int(highest)
            self._check_extremes()

    def score(self, model: nn.Module, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The mean loss, and four sums: the scored targets, their loss, the right ones, and those that are classes."""
        outputs, dtype = model(inputs), sum_dtype(targets.device)
        if targets.is_floating_point():
            scored = targets.new_full((), len(targets), dtype=dtype)
            correct = classified = torch.zeros_like(scored)
        else:
            scored = classified = (targets != IGNORE_INDEX).sum(dtype=dtype)
            correct = (self._predict(outputs, targets) == targets).sum(dtype=dtype)
        loss = self.task.loss(outputs, targets)
        return loss, torch.stack([scored, loss.detach().reshape(()) * scored, correct, classified])

    def _predict(self, logits: Tensor, targets: Tensor) -> Tensor:
        """A single logit per target stands for two classes."""
        if logits.shape[:-1] != targets.shape:
            raise InputError(
                f"The head of {type(self.task).__name__} gives {tuple(logits.shape)}, which does not fit targets of "
                f"shape {tuple(targets.shape)}: it needs their shape and an axis of classes."
            )
        self._classes = max(logits.shape[-1], 2)
        self._check_extremes()
        return logits[..., 0] > 0 if logits.shape[-1] == 1 else logits.argmax(-1)

    def _check_extremes(self) -> None:
        for target in self._extremes:
            if self._classes is not None and not 0 <= target < self._classes:
                name, last = type(self.task).__name__, self._classes - 1
                raise InputError(f"{name} has the target {target}, but its head has the classes 0 to {last}.")


def evaluate(
    model: nn.Module,
    data: Data,
    split: str,
    most: int | None,
    micro_batch_size: int,
    accelerator: Accelerator,
    between_microbatches: Callable[[], None] = lambda: None,
) -> dict[str, float]:
    def scores_on(examples: Examples) -> dict[str, float]:
        return score_examples(model, data.task, examples, micro_batch_size, accelerator, between_microbatches)

    with global_seed(data.seed, split):
        scores = scores_on(examples := data.examples(split, most))
        return scores | data.task.more_scores(examples, scores["loss"], lambda part: scores_on(part)["loss"])


@torch.no_grad()
def score_examples(
    model: nn.Module,
    task: Task,
    examples: Examples,
    micro_batch_size: int,
    accelerator: Accelerator,
    between_microbatches: Callable[[], None] = lambda: None,
) -> dict[str, float]:
    model.eval()
    device, scorer = accelerator.device, Scorer(task)
    microbatches = microbatches_for_rank(examples, task, micro_batch_size, accelerator)
    sums = torch.zeros(4, dtype=sum_dtype(device), device=device)
    for inputs, targets in microbatches:
        scorer.check(targets)
        sums += scorer.score(model, to_device(inputs, device), to_device(targets, device))[1]
        between_microbatches()
    return MetricSums.read(sums).over_processes(accelerator).means()

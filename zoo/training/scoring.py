"""Loss and accuracy over examples that go through the model a few at a time."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from zoo.errors import InputError
from zoo.seeds import global_seed
from zoo.tasks.base import UNSCORED, Examples, Task
from zoo.training.batches import Data
from zoo.training.distributed import add_up, own_share


@dataclass
class Tally:
    """Sums over scored targets. `correct` is None for targets that are not classes."""

    scored: int = 0
    loss: float = 0.0
    correct: int | None = None

    def add(self, other: "Tally") -> None:
        self.scored += other.scored
        self.loss += other.loss
        if other.correct is not None:
            self.correct = (self.correct or 0) + other.correct

    def over_processes(self, accelerator: Accelerator) -> "Tally":
        own = [self.scored, self.loss, self.correct or 0, self.correct is not None]
        scored, loss, correct, has_classes = add_up(own, accelerator)
        return Tally(int(scored), loss, int(correct) if has_classes else None)

    def means(self) -> dict[str, float]:
        accuracy = {} if self.correct is None else {"accuracy": self.correct / self.scored}
        return {"loss": self.loss / self.scored, **accuracy}


def count_scored(targets: Tensor) -> int:
    return len(targets) if targets.is_floating_point() else int((targets != UNSCORED).sum())


def own_passes(examples: Examples, task: Task, at_once: int, accelerator: Accelerator) -> list[Examples]:
    """This process's share of the examples, a few at a time."""
    if not count_scored(examples[1]):
        raise InputError(f"{type(task).__name__} gave a batch in which no target is scored.")
    passes = zip(*(tensor.split(at_once) for tensor in own_share(examples, accelerator)), strict=True)
    return [(inputs, targets) for inputs, targets in passes if count_scored(targets)]


def score(model: nn.Module, task: Task, examples: Examples, device: torch.device) -> tuple[Tensor, Tally]:
    """The mean loss of one pass, and its tally."""
    scored, outputs, targets = count_scored(examples[1]), model(examples[0].to(device)), examples[1].to(device)
    correct = None if targets.is_floating_point() else _count_correct(outputs, targets, task)
    loss = task.loss(outputs, targets)
    return loss, Tally(scored, loss.item() * scored, correct)


def evaluate(
    model: nn.Module,
    data: Data,
    split: str,
    most: int | None,
    at_once: int,
    accelerator: Accelerator,
    between_passes: Callable[[], None] = lambda: None,
) -> dict[str, float]:
    def scores_on(examples: Examples) -> dict[str, float]:
        return score_examples(model, data.task, examples, at_once, accelerator, between_passes)

    with global_seed(data.seed, split):
        scores = scores_on(examples := data.examples(split, most))
        return scores | data.task.more_scores(examples, scores["loss"], lambda part: scores_on(part)["loss"])


@torch.no_grad()
def score_examples(
    model: nn.Module,
    task: Task,
    examples: Examples,
    at_once: int,
    accelerator: Accelerator,
    between_passes: Callable[[], None] = lambda: None,
) -> dict[str, float]:
    model.eval()
    tally = Tally()
    for part in own_passes(examples, task, at_once, accelerator):
        tally.add(score(model, task, part, accelerator.device)[1])
        between_passes()
    return tally.over_processes(accelerator).means()


def _count_correct(outputs: Tensor, targets: Tensor, task: Task) -> int:
    """A single score per target stands for two classes."""
    name, classes = type(task).__name__, max(outputs.shape[-1], 2)
    if outputs.shape[:-1] != targets.shape:
        raise InputError(
            f"The head of {name} gives {tuple(outputs.shape)}, which does not fit targets of shape "
            f"{tuple(targets.shape)}: it needs their shape and an axis of classes."
        )
    if len(strays := targets[(targets != UNSCORED) & ((targets < 0) | (targets >= classes))]):
        raise InputError(f"{name} has the target {int(strays[0])}, but its head has the classes 0 to {classes - 1}.")
    predicted = outputs[..., 0] > 0 if outputs.shape[-1] == 1 else outputs.argmax(-1)
    return int((predicted == targets).sum())

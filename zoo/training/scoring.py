"""Loss and accuracy over examples that go through the model a few at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from zoo.errors import InputError
from zoo.seeds import global_seed
from zoo.tasks.base import UNSCORED, Examples, Task
from zoo.training.batches import Data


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

    def means(self) -> dict[str, float]:
        accuracy = {} if self.correct is None else {"accuracy": self.correct / self.scored}
        return {"loss": self.loss / self.scored, **accuracy}


def count_scored(targets: Tensor) -> int:
    return len(targets) if targets.is_floating_point() else int((targets != UNSCORED).sum())


def score_passes(
    model: nn.Module, task: Task, examples: Examples, at_once: int, device: torch.device
) -> Iterator[tuple[Tensor, Tally]]:
    """For each pass, its share of the mean loss over all the examples, and its tally."""
    total = count_scored(examples[1])
    if not total:
        raise InputError(f"{type(task).__name__} gave a batch in which no target is scored.")
    for inputs, targets in zip(*(tensor.split(at_once) for tensor in examples), strict=True):
        if scored := count_scored(targets):
            outputs, targets = model(inputs.to(device)), targets.to(device)
            correct = None if targets.is_floating_point() else _count_correct(outputs, targets, task)
            loss = task.loss(outputs, targets)
            yield loss * (scored / total), Tally(scored, loss.item() * scored, correct)


@torch.no_grad()
def evaluate(
    model: nn.Module,
    data: Data,
    split: str,
    most: int | None,
    at_once: int,
    device: torch.device,
    between_passes: Callable[[], None] = lambda: None,
) -> dict[str, float]:
    model.eval()
    tally = Tally()
    with global_seed(data.seed, split):
        for _, part in score_passes(model, data.task, data.examples(split, most), at_once, device):
            tally.add(part)
            between_passes()
    return tally.means()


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

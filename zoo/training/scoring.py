"""Loss and accuracy over examples that go through the model a few at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from zoo.errors import InputError
from zoo.tasks.base import UNSCORED, Examples, Task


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
            are_classes = not targets.is_floating_point()
            if are_classes and outputs.shape[:-1] != targets.shape:
                raise InputError(
                    f"The head of {type(task).__name__} gives {tuple(outputs.shape)}, which does not fit "
                    f"targets of shape {tuple(targets.shape)}: it needs their shape and an axis of classes."
                )
            loss = task.loss(outputs, targets)
            correct = int((outputs.argmax(-1) == targets).sum()) if are_classes else None
            yield loss * (scored / total), Tally(scored, loss.item() * scored, correct)


@torch.no_grad()
def evaluate(
    model: nn.Module,
    task: Task,
    examples: Examples,
    at_once: int,
    device: torch.device,
    between_passes: Callable[[], None] = lambda: None,
) -> dict[str, float]:
    model.eval()
    tally = Tally()
    for _, part in score_passes(model, task, examples, at_once, device):
        tally.add(part)
        between_passes()
    return tally.means()

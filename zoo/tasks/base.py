"""The contract that every task keeps, and tasks by name."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo.utils.errors import InputError
from zoo.utils.registry import Constructor, Registry

IGNORE_INDEX = -100  # the target of a position that the loss and the accuracy leave out

Examples = tuple[Tensor, Tensor]  # inputs and targets, one row each
Sampler = Callable[[int, torch.Generator], Examples]  # draws that many fresh examples
Splits = Mapping[str, Examples | Sampler]


class Task(ABC):
    """A subclass sets `seq_len` in its constructor, whose keyword arguments become `task.option=value`."""

    seq_len: int  # the number of tokens that the encoder gives
    causal: bool | None = None  # the direction of every mixer; None leaves each its default
    labels: list[str] | None = None  # class names, which a run stores; `load` may set them

    @abstractmethod
    def load(self, seed: int) -> Splits:
        """`(inputs, targets)` for "train", "validation" and "test". "train" may be a `Sampler`."""

    @abstractmethod
    def encoder(self, dim: int) -> nn.Module:
        """From a batch of inputs to (B, L, dim)."""

    @abstractmethod
    def head(self, dim: int) -> nn.Module:
        """From (B, L, dim) to outputs, with the classes on the last axis."""

    def augment(self, inputs: Tensor, generator: torch.Generator) -> Tensor:
        """Change a training batch, drawing only from `generator`."""
        return inputs

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The mean over scored targets: cross-entropy for integers, squared error for floats."""
        if targets.is_floating_point():
            return F.mse_loss(outputs.reshape(targets.shape), targets)
        if outputs.shape[-1] == 1:  # one logit for two classes
            scored = targets != IGNORE_INDEX
            logits, labels = torch.where(scored, outputs[..., 0], 0), (targets * scored).to(outputs.dtype)
            return (F.binary_cross_entropy_with_logits(logits, labels, reduction="none") * scored).sum() / scored.sum()
        return F.cross_entropy(outputs.flatten(0, -2), targets.flatten().long(), ignore_index=IGNORE_INDEX)

    def guessing(self, inputs: Tensor, targets: Tensor) -> float | None:
        """The accuracy of a simple rule that ignores the question: by default, the largest class."""
        if targets.is_floating_point():
            return None
        counts = targets[targets != IGNORE_INDEX].unique(return_counts=True)[1]
        return int(counts.max()) / int(counts.sum())

    def more_scores(self, examples: Examples, loss: float, loss_on: Callable[[Examples], float]) -> dict[str, float]:
        """What to report of a split beside its `loss`. `loss_on` scores other examples, such as a part of it."""
        return {}

    def read(self, file: Path) -> Tensor:
        """One input from a file, for `zoo predict`."""
        raise InputError("This run's task does not read files. Predictions need a run on images or audio.")

    def fingerprint(self) -> str | None:
        """A hash of the files behind the task. It stands in for `task.path` in a run's identity."""
        return None


TASKS: Registry[Task] = Registry("task")


def register_task(name: str) -> Callable[[Constructor], Constructor]:
    """Decorate a `Task` subclass to make it known by `name`."""
    return TASKS.register(name)

"""Measure how much an accuracy depends on the choice of examples, where an example has several answers."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from zoo.scoring.objectives import IGNORE_INDEX, all_logits


def tally_by_example(outputs: Tensor, targets: Tensor) -> list[list[int]]:
    """Return each example's number of right answers and of scored ones."""
    is_correct, is_scored = all_logits(outputs).argmax(-1) == targets, targets.long() != IGNORE_INDEX
    return torch.stack([is_correct, is_scored], dim=1).flatten(2).sum(2).tolist()


def standard_error(tallies: Sequence[Sequence[int]]) -> float:
    """Return the standard error of the accuracy. The answers of one example may go together, so it is the unit."""
    correct, scored = map(sum, zip(*tallies, strict=True))
    return math.hypot(*(right - total * correct / scored for right, total in tallies)) / scored

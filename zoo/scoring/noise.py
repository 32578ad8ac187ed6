"""Measure how much an accuracy depends on the choice of examples, where an example has several answers."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from zoo.scoring.objectives import all_logits, is_scored


def tally_by_example(outputs: Tensor, targets: Tensor) -> Tensor:
    """Return each example's number of right answers and of scored ones, as (B, 2), with no host sync."""
    is_correct = all_logits(outputs).argmax(-1) == targets
    return torch.stack([is_correct, is_scored(targets)], dim=1).flatten(2).sum(2)


def standard_error(tallies: Sequence[Sequence[int]]) -> float:
    """Return the standard error of the accuracy. The answers of one example may go together, so it is the unit."""
    correct, scored = map(sum, zip(*tallies, strict=True))
    return math.hypot(*(right - total * correct / scored for right, total in tallies)) / scored

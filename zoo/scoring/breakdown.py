"""Break accuracy down by a property of each target, such as how far back its answer lies."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from zoo.scoring.objectives import IGNORE_INDEX, all_logits

PREFIX = "accuracy_by_"


class Property(NamedTuple):
    values: Tensor  # positive integers, which broadcast to the targets
    in_ranges: bool = False  # whether to pool them as 1, 2, 3-4, 5-8 and so on


class Count(NamedTuple):
    """A Count tallies the targets of a batch whose property `name` lies from `least` to `most`."""

    name: str
    least: int
    most: int
    correct: int
    scored: int


def count_by(properties: Mapping[str, Property], outputs: Tensor, targets: Tensor) -> list[Count]:
    """Count a batch's right answers for each value of each property."""
    is_scored = targets != IGNORE_INDEX
    is_correct = (all_logits(outputs).argmax(-1).cpu() == targets)[is_scored]
    counts = []
    for name, (values, in_ranges) in properties.items():
        values = values.expand_as(targets)[is_scored]
        if in_ranges:
            values = 2 ** torch.frexp((values - 1).double()).exponent.long()
        for most in values.unique().tolist():
            own = is_correct[values == most]
            counts.append(Count(name, most // 2 + 1 if in_ranges else most, most, int(own.sum()), len(own)))
    return counts


def accuracies(counts: Iterable[Count]) -> dict[str, dict[str, float]]:
    """Return `accuracy_by_NAME` for each property that has several values, from the least value up."""
    correct: Counter[tuple[str, int, int]] = Counter()
    scored: Counter[tuple[str, int, int]] = Counter()
    for count in counts:
        correct[count[:3]] += count.correct
        scored[count[:3]] += count.scored
    tables: dict[str, dict[str, float]] = {}
    for group in sorted(scored):
        name, least, most = group
        label = str(most) if least == most else f"{least}-{most}"
        tables.setdefault(PREFIX + name, {})[label] = correct[group] / scored[group]
    return {name: table for name, table in tables.items() if len(table) > 1}


def is_breakdown(details: Mapping[str, object]) -> bool:
    """Test whether `details` came from `accuracies`, rather than holding the scores of each class or target."""
    return bool(details) and all(name.startswith(PREFIX) for name in details)


def as_lines(tables: Mapping[str, Mapping[str, float]]) -> list[str]:
    """Return a line for each property, such as `by pairs  4: 99.0%, 8: 71.2%`."""
    return [
        f"by {name.removeprefix(PREFIX)}  " + ", ".join(f"{label}: {share:.1%}" for label, share in table.items())
        for name, table in tables.items()
    ]

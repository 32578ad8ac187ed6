"""Generate examples of multi-query associative recall (Arora et al., arXiv 2312.04927).

    inputs    k₃ v₇ k₁ v₂ 0 0 k₁ 0 k₃ 0
    targets   ·  ·  ·  ·  · · v₂ · v₇ ·

The filler is 0, as in the paper's Figure 2: a random filler could repeat a live key.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from zoo.scoring.breakdown import Property
from zoo.scoring.objectives import IGNORE_INDEX
from zoo.tasks.base import Examples, register_task
from zoo.tasks.synthetic.base import SyntheticTask
from zoo.utils.errors import InputError, check_positive

GAP_POWER = -0.99  # questions tend to come soon after the pairs


@register_task("mqar")
class MQAR(SyntheticTask):
    """Multi-query associative recall: many questions about distinct pairs. Needs no download.

    Args:
        vocab: The first half are keys, and the second values. The paper has 8192.
        length: The tokens of an example, at least four for each pair.
        pairs: The key-value pairs, each of which is asked for once. From a list, each example draws its number.
        **sizes: The sizes of the splits, as for `SyntheticTask`.
    """

    def __init__(self, *, vocab: int = 128, length: int = 64, pairs: int | tuple[int, ...] = 8, **sizes: Any) -> None:
        self.pairs, self.pair_counts = pairs, _as_counts(pairs)
        most = max(self.pair_counts)
        if length % 2 or length < least_length(pairs):
            raise InputError(f"length must be even and at least 4 × pairs = {least_length(pairs)}, not {length}.")
        if vocab // 2 - 1 < most:
            raise InputError(f"vocab must be at least {2 * most + 2} for {most} distinct keys, not {vocab}.")
        super().__init__(vocab=vocab, seq_len=length, **sizes)

    def sample(self, count: int, generator: torch.Generator) -> Examples:
        if len(self.pair_counts) == 1:
            return self._sample_with(self.pair_counts[0], count, generator)
        drawn = torch.tensor(self.pair_counts)[torch.randint(len(self.pair_counts), (count,), generator=generator)]
        inputs, targets = (torch.empty(count, self.seq_len, dtype=torch.int64) for _ in range(2))
        for pairs in drawn.unique().tolist():
            rows = drawn == pairs
            inputs[rows], targets[rows] = self._sample_with(pairs, int(rows.sum()), generator)
        return inputs, targets

    def _sample_with(self, pairs: int, count: int, generator: torch.Generator) -> Examples:
        def distinct(weights: Tensor) -> Tensor:
            return torch.multinomial(weights.expand(count, -1), pairs, generator=generator)

        half, context = self.vocab // 2, 2 * pairs
        keys = 1 + distinct(torch.ones(half - 1))
        values = half + distinct(torch.ones(self.vocab - half))
        asked_at = context + 2 * distinct(torch.arange(1.0, (self.seq_len - context) // 2 + 1) ** GAP_POWER)
        inputs = torch.zeros(count, self.seq_len, dtype=torch.int64)
        inputs[:, 0:context:2], inputs[:, 1:context:2] = keys, values
        return inputs.scatter_(1, asked_at, keys), torch.full_like(inputs, IGNORE_INDEX).scatter_(1, asked_at, values)

    def guessing(self, inputs: Tensor, targets: Tensor) -> float:
        """Return the accuracy of guessing one of the values in the context, which is right once in each example."""
        return len(targets) / int((targets != IGNORE_INDEX).sum())

    def target_properties(self, inputs: Tensor, targets: Tensor) -> dict[str, Property]:
        """Return the pairs of each example, and how many positions each question comes after its key."""
        positions = torch.arange(inputs.shape[1]).expand_as(inputs)
        first = inputs.new_zeros(len(inputs), self.vocab).scatter_reduce_(
            1, inputs, positions, "amin", include_self=False
        )
        return {
            "pairs": Property((targets != IGNORE_INDEX).sum(1, keepdim=True)),
            "distance": Property(positions - first.gather(1, inputs), in_ranges=True),
        }


def least_length(pairs: int | tuple[int, ...]) -> int:
    """Return the shortest length that holds the largest number of pairs and their questions."""
    return 4 * max(_as_counts(pairs))


def _as_counts(pairs: int | tuple[int, ...]) -> tuple[int, ...]:
    counts = tuple(pairs) if isinstance(pairs, Iterable) else (pairs,)
    if not counts:
        raise InputError("pairs needs at least one number, as in task.pairs=[4,8,16].")
    check_positive(pairs=min(counts))
    return counts

"""Multi-query associative recall (Arora et al., arXiv 2312.04927).

    inputs    k₃ v₇ k₁ v₂ 0 0 k₁ 0 k₃ 0
    targets   ·  ·  ·  ·  · · v₂ · v₇ ·

The filler is 0, as in the paper's Figure 2: a random filler could repeat a live key.
"""

from typing import Any

import torch
from torch import Tensor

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
        pairs: The key-value pairs, each of which is asked for once.
        **sizes: The sizes of the splits, as for `SyntheticTask`.
    """

    def __init__(self, *, vocab: int = 128, length: int = 64, pairs: int = 8, **sizes: Any) -> None:
        check_positive(pairs=pairs)
        if length % 2 or length < 4 * pairs:
            raise InputError(f"length must be even and at least 4 × pairs = {4 * pairs}, not {length}.")
        if vocab // 2 - 1 < pairs:
            raise InputError(f"vocab must be at least {2 * pairs + 2} for {pairs} distinct keys, not {vocab}.")
        super().__init__(vocab=vocab, seq_len=length, **sizes)
        self.pairs = pairs

    def sample(self, count: int, generator: torch.Generator) -> Examples:
        def distinct(weights: Tensor) -> Tensor:
            return torch.multinomial(weights.expand(count, -1), self.pairs, generator=generator)

        half, context = self.vocab // 2, 2 * self.pairs
        keys = 1 + distinct(torch.ones(half - 1))
        values = half + distinct(torch.ones(self.vocab - half))
        asked_at = context + 2 * distinct(torch.arange(1.0, (self.seq_len - context) // 2 + 1) ** GAP_POWER)
        inputs = torch.zeros(count, self.seq_len, dtype=torch.int64)
        inputs[:, 0:context:2], inputs[:, 1:context:2] = keys, values
        return inputs.scatter_(1, asked_at, keys), torch.full_like(inputs, IGNORE_INDEX).scatter_(1, asked_at, values)

    def guessing(self, inputs: Tensor, targets: Tensor) -> float:
        """Name one of the values in the context."""
        return 1 / self.pairs

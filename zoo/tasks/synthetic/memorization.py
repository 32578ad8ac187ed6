"""Generate examples of memorisation (MAD; Poli et al., arXiv 2403.17844).

    inputs    k₃ _  k₁ _  k₃ _
    targets   ·  v₇ ·  v₂ ·  v₇

All examples share one dictionary, and no input shows a value. So the answers must be stored in the weights.
"""

from typing import Any

import torch

from zoo.scoring.objectives import IGNORE_INDEX
from zoo.tasks.base import Examples, register_task
from zoo.tasks.synthetic.base import SyntheticTask
from zoo.utils.errors import InputError
from zoo.utils.seeding import generator_for


@register_task("memorization")
class Memorization(SyntheticTask):
    """Learn a fixed dictionary from a small training set. Needs no download.

    Args:
        vocab: Half keys and half values, and a blank.
        length: The tokens of an example: keys, each followed by a blank.
        train_examples: The size of the training set. None draws fresh examples at every step.
        **sizes: The sizes of the other splits, as for `SyntheticTask`.
    """

    def __init__(self, *, vocab: int = 256, length: int = 32, train_examples: int | None = 256, **sizes: Any) -> None:
        if vocab < 5:
            raise InputError(f"vocab must be at least 5 (two keys, two values and a blank), not {vocab}.")
        if length < 2 or length % 2:
            raise InputError(f"length must be even and at least 2, as a blank follows each key, not {length}.")
        super().__init__(vocab=vocab, seq_len=length, train_examples=train_examples, **sizes)
        self.keys = (vocab - 1) // 2

    def sample(self, count: int, generator: torch.Generator) -> Examples:
        dictionary = self.keys + torch.randperm(self.keys, generator=generator_for(0, "dictionary"))
        keys = torch.randint(self.keys, (count, self.seq_len // 2), generator=generator)
        inputs = torch.full((count, self.seq_len), self.vocab - 1)
        targets = torch.full_like(inputs, IGNORE_INDEX)
        inputs[:, 0::2], targets[:, 1::2] = keys, dictionary[keys]
        return inputs, targets

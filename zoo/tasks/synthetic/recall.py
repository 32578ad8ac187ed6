"""Associative recall, as in the Hyena and Orchid papers.

    k₃ v₇ k₁ v₂ k₃ v₇ … | k₁   ->   v₂

Keys come first in the vocabulary, then values, then the separator. The last token is reserved, as in
the papers. Only the last position is scored, so a mixer that is not causal cannot read its target.
"""

from typing import Any

import torch
from torch import Tensor, nn

from zoo.models.heads import LastHead
from zoo.tasks.base import Examples, register_task
from zoo.tasks.synthetic.base import SyntheticTask
from zoo.utils.errors import InputError


@register_task("recall")
class Recall(SyntheticTask):
    """Associative recall: name the value that went with a key. Needs no download.

    Args:
        vocab: Two special tokens, and then half keys and half values.
        length: The tokens of the key-value pairs. A separator and the question follow.
        **sizes: The sizes of the splits, as for `SyntheticTask`.
    """

    def __init__(self, *, vocab: int = 20, length: int = 128, **sizes: Any) -> None:
        if vocab < 6 or vocab % 2:
            raise InputError(f"vocab must be even and at least 6 (keys, values, two special tokens), not {vocab}.")
        if length < 2 or length % 2:
            raise InputError(f"length must be even and at least 2, as it holds key-value pairs, not {length}.")
        super().__init__(vocab=vocab, seq_len=length + 2, **sizes)
        self.keys, self.pairs = vocab // 2 - 1, length // 2

    def sample(self, count: int, generator: torch.Generator) -> Examples:
        dictionary = self.keys + torch.randint(self.keys, (count, self.keys), generator=generator)
        keys = torch.randint(self.keys, (count, self.pairs), generator=generator)
        appeared = torch.zeros(count, self.keys).scatter_(1, keys, 1.0)
        question = torch.multinomial(appeared, 1, generator=generator)
        pairs = torch.stack([keys, dictionary.gather(1, keys)], dim=-1).flatten(1)
        separator = torch.full_like(question, 2 * self.keys)
        return torch.cat([pairs, separator, question], dim=1), dictionary.gather(1, question)[:, 0]

    def head(self, dim: int) -> nn.Module:
        return LastHead(dim, self.vocab)

    def guessing(self, inputs: Tensor, targets: Tensor) -> float:
        """Name the most frequent value."""
        return int((inputs[:, 1:-2:2].mode(1).values == targets).sum()) / len(targets)

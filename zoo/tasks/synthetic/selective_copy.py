"""Selective copying (MAD; Poli et al., arXiv 2403.17844).

    inputs    _ a _ _ c _ b | _ _ _
    targets   · · · · · · · · a c b

The content tokens come first in the vocabulary, then the blank and the marker.
"""

from typing import Any

import torch
from torch import Tensor

from zoo.scoring.objectives import IGNORE_INDEX
from zoo.tasks.base import Examples, register_task
from zoo.tasks.synthetic.base import SyntheticTask, most_frequent_share
from zoo.utils.errors import InputError, check_positive


@register_task("selective_copy")
class SelectiveCopy(SyntheticTask):
    """Repeat, in order, the tokens that lie among blanks. Needs no download.

    Args:
        vocab: The content tokens, a blank and a marker.
        length: The tokens of an example, with the answer.
        tokens: The content tokens to repeat.
        **sizes: The sizes of the splits, as for `SyntheticTask`.
    """

    def __init__(self, *, vocab: int = 16, length: int = 256, tokens: int = 16, **sizes: Any) -> None:
        check_positive(tokens=tokens)
        if vocab < 4:
            raise InputError(f"vocab must be at least 4 (two tokens, a blank and a marker), not {vocab}.")
        if length < 2 * tokens + 1:
            raise InputError(f"length must be at least 2 × tokens + 1 = {2 * tokens + 1}, not {length}.")
        super().__init__(vocab=vocab, seq_len=length, **sizes)
        self.tokens = tokens

    def sample(self, count: int, generator: torch.Generator) -> Examples:
        blank, marker, context = self.vocab - 2, self.vocab - 1, self.seq_len - self.tokens - 1
        content = torch.randint(blank, (count, self.tokens), generator=generator)
        places = torch.multinomial(torch.ones(count, context), self.tokens, generator=generator).sort().values
        inputs = torch.full((count, self.seq_len), blank).scatter_(1, places, content)
        inputs[:, context] = marker
        return inputs, torch.cat([torch.full((count, context + 1), IGNORE_INDEX), content], dim=1)

    def guessing(self, inputs: Tensor, targets: Tensor) -> float:
        return most_frequent_share(targets[:, -self.tokens :])

"""Generate examples of selective copying (MAD; Poli et al., arXiv 2403.17844).

    inputs    _ a _ _ c _ b | _ _ _
    targets   · · · · · · · · a c b

The content tokens come first in the vocabulary, then the blank and the marker.
"""

from typing import Any, Literal

import torch
from torch import Tensor

from zoo.scoring.objectives import IGNORE_INDEX
from zoo.tasks.base import Examples, register_task
from zoo.tasks.synthetic.base import SyntheticTask, most_frequent_share
from zoo.utils.errors import InputError, check_choice, check_positive

Gaps = Literal["even", "random"]


@register_task("selective_copy")
class SelectiveCopy(SyntheticTask):
    """Repeat, in order, the tokens that lie among blanks. Needs no download.

    Args:
        vocab: The content tokens, a blank and a marker.
        length: The tokens of an example, with the answer.
        tokens: The content tokens to repeat.
        gaps: With `even`, each blank goes before a random content token, as in MAD, so the gaps are nearly even.
            With `random`, all places for the content are equally likely.
        **sizes: The sizes of the splits, as for `SyntheticTask`.
    """

    def __init__(
        self, *, vocab: int = 16, length: int = 256, tokens: int = 16, gaps: Gaps = "even", **sizes: Any
    ) -> None:
        check_choice("gaps", gaps, Gaps)
        check_positive(tokens=tokens)
        if vocab < 4:
            raise InputError(f"vocab must be at least 4 (two tokens, a blank and a marker), not {vocab}.")
        if length < 2 * tokens + 1:
            raise InputError(f"length must be at least 2 × tokens + 1 = {2 * tokens + 1}, not {length}.")
        super().__init__(vocab=vocab, seq_len=length, **sizes)
        self.tokens, self.gaps = tokens, gaps

    def sample(self, count: int, generator: torch.Generator) -> Examples:
        blank, marker, context = self.vocab - 2, self.vocab - 1, self.seq_len - self.tokens - 1
        content = torch.randint(blank, (count, self.tokens), generator=generator)
        places = self._places(count, context, generator)
        inputs = torch.full((count, self.seq_len), blank).scatter_(1, places, content)
        inputs[:, context] = marker
        return inputs, torch.cat([torch.full((count, context + 1), IGNORE_INDEX), content], dim=1)

    def _places(self, count: int, context: int, generator: torch.Generator) -> Tensor:
        """Draw the positions of the content, (count, tokens), in order."""
        if self.gaps == "random":
            return torch.multinomial(torch.ones(count, context), self.tokens, generator=generator).sort().values
        next_token = torch.randint(self.tokens, (count, context - self.tokens), generator=generator)  # of each blank
        strides = torch.ones(count, self.tokens, dtype=torch.int64).scatter_add_(
            1, next_token, torch.ones_like(next_token)
        )
        return strides.cumsum(1) - 1

    def guessing(self, inputs: Tensor, targets: Tensor) -> float:
        return most_frequent_share(targets[:, -self.tokens :])

"""Generate examples of fuzzy recall (MAD; Poli et al., arXiv 2403.17844), whose keys and values have several tokens.

    inputs    _ a b X c Y Z | a b _ _ _ c _ _
    targets   · · · · · · · · · · X · · · Y Z

Key tokens come first in the vocabulary, then value tokens, the separator and the blank. MAD feeds each answer
back in. Here it is given at blanks, so that a mixer that is not causal cannot read its target.
"""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.scoring.objectives import IGNORE_INDEX
from zoo.tasks.base import Examples, register_task
from zoo.tasks.synthetic.base import SyntheticTask, most_frequent_token
from zoo.utils.errors import InputError, check_choice, check_positive

TestKeys = Literal["longest", "any"]


@register_task("fuzzy_recall")
class FuzzyRecall(SyntheticTask):
    """Associative recall in which keys and values have several tokens. Needs no download.

    Args:
        vocab: Two special tokens, and then half key tokens and half value tokens.
        length: The tokens of the key-value pairs. A separator and the questions follow.
        motif: The most tokens of a key or a value.
        queries: The questions of an example, drawn with replacement. Each takes `2 × motif` tokens.
        test_keys: With `longest`, every key in validation and test has `motif` tokens, as in MAD. With `any`, they
            are drawn as for training.
        **sizes: The sizes of the splits, as for `SyntheticTask`.
    """

    def __init__(
        self,
        *,
        vocab: int = 16,
        length: int = 128,
        motif: int = 3,
        queries: int = 8,
        test_keys: TestKeys = "longest",
        **sizes: Any,
    ) -> None:
        check_choice("test_keys", test_keys, TestKeys)
        check_positive(motif=motif, queries=queries)
        if vocab < 6 or vocab % 2:
            raise InputError(f"vocab must be even and at least 6, not {vocab}.")
        if length < 2 * motif:
            raise InputError(f"length must be at least 2 × motif = {2 * motif}, not {length}.")
        super().__init__(vocab=vocab, seq_len=length + 1 + 2 * motif * queries, **sizes)
        self.length, self.motif, self.queries, self.test_keys = length, motif, queries, test_keys
        self.letters, self.separator, self.blank = vocab // 2 - 1, vocab - 2, vocab - 1

    def sample(self, count: int, generator: torch.Generator) -> Examples:
        return self._sample_with(1, count, generator)

    def _sample_held_out(self, count: int, generator: torch.Generator) -> Examples:
        return self._sample_with(self.motif if self.test_keys == "longest" else 1, count, generator)

    def _sample_with(self, shortest_key: int, count: int, generator: torch.Generator) -> Examples:
        keys = self._motifs(count, 0, shortest_key, generator).flip(-1)  # (count, pairs, motif), with any blanks first
        values = self._motifs(count, self.letters, 1, generator)
        kinds = keys.flatten(0, 1).unique(dim=0, return_inverse=True)[1].view(count, -1)
        values = _take(values, torch.searchsorted(kinds.sort().values, kinds))  # equal keys take the same value

        pairs = torch.cat([keys, values], dim=-1)
        fits = (pairs != self.blank).sum(-1).cumsum(1) <= self.length
        tokens = pairs.where(fits[..., None], self.blank).flatten(1)
        blanks_first = (tokens != self.blank).sort(stable=True).indices
        context = tokens.gather(1, blanks_first[:, -self.length :])

        asked = torch.multinomial(fits.float(), self.queries, replacement=True, generator=generator)
        questions = F.pad(_take(keys, asked), (0, self.motif), value=self.blank).flatten(1)
        answers = F.pad(_take(values, asked), (self.motif, 0), value=self.blank).flatten(1)
        targets = F.pad(answers.where(answers != self.blank, IGNORE_INDEX), (self.length + 1, 0), value=IGNORE_INDEX)
        return torch.cat([context, torch.full((count, 1), self.separator), questions], dim=1), targets

    def _motifs(self, count: int, first: int, shortest: int, generator: torch.Generator) -> Tensor:
        """Draw keys or values of tokens from `first` on, padded with blanks, as (count, pairs, motif).

        Not all of the pairs will fit into an example.
        """
        shape = count, self.length // 2
        tokens = first + torch.randint(self.letters, (*shape, self.motif), generator=generator)
        sizes = shortest + torch.randint(self.motif - shortest + 1, (*shape, 1), generator=generator)
        return tokens.where(torch.arange(self.motif) < sizes, self.blank)

    def guessing(self, inputs: Tensor, targets: Tensor) -> float:
        """Return the accuracy of guessing each row's most frequent value token."""
        guesses = most_frequent_token(inputs, range(self.letters, 2 * self.letters))
        return int((guesses == targets).sum()) / int((targets != IGNORE_INDEX).sum())


def _take(motifs: Tensor, pairs: Tensor) -> Tensor:
    return motifs.take_along_dim(pairs[..., None], dim=1)

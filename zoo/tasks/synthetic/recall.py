"""Generate examples of associative recall, as in the Hyena and Orchid papers.

    k₃ v₇ k₁ v₂ k₃ v₇ … | k₁   ->   v₂

Keys come first in the vocabulary, then values, then the separator. The last token is reserved, as in
the papers. With several questions, each is scored at its own position. No answer follows its question,
so a mixer that is not causal cannot read its target.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo.models.heads import LastHead
from zoo.scoring.objectives import IGNORE_INDEX
from zoo.tasks.base import Examples, register_task
from zoo.tasks.synthetic.base import SyntheticTask, most_frequent_token
from zoo.utils.errors import InputError, check_positive


@register_task("recall")
class Recall(SyntheticTask):
    """Associative recall: name the value that went with a key. Needs no download.

    Args:
        vocab: Two special tokens, and then half keys and half values.
        length: The tokens of the key-value pairs. A separator and the questions follow.
        queries: The questions of an example, drawn with replacement. The papers have 1, and more teach faster.
        **sizes: The sizes of the splits, as for `SyntheticTask`.
    """

    def __init__(self, *, vocab: int = 20, length: int = 128, queries: int = 1, **sizes: Any) -> None:
        if vocab < 6 or vocab % 2:
            raise InputError(f"vocab must be even and at least 6 (keys, values, two special tokens), not {vocab}.")
        if length < 2 or length % 2:
            raise InputError(f"length must be even and at least 2, as it holds key-value pairs, not {length}.")
        check_positive(queries=queries)
        super().__init__(vocab=vocab, seq_len=length + 1 + queries, **sizes)
        self.keys, self.pairs, self.queries = vocab // 2 - 1, length // 2, queries

    def sample(self, count: int, generator: torch.Generator) -> Examples:
        dictionary = self.keys + torch.randint(self.keys, (count, self.keys), generator=generator)
        keys = torch.randint(self.keys, (count, self.pairs), generator=generator)
        pairs = torch.stack([keys, dictionary.gather(1, keys)], dim=-1)  # (count, pairs, 2)
        pairs, is_shown = self._corrupt(pairs, generator)
        appeared = torch.zeros(count, self.keys).scatter_add_(1, keys, is_shown.float()).clamp(max=1)
        questions = torch.multinomial(appeared, self.queries, replacement=self.queries > 1, generator=generator)
        inputs = torch.cat([pairs.flatten(1), torch.full((count, 1), 2 * self.keys), questions], dim=1)
        answers = dictionary.gather(1, questions)
        if self.queries == 1:
            return inputs, answers[:, 0]
        return inputs, F.pad(answers, (self.seq_len - self.queries, 0), value=IGNORE_INDEX)

    def _corrupt(self, pairs: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Return the pairs as the input shows them, and which of them are intact. A subclass may add noise here."""
        return pairs, torch.ones(pairs.shape[:2], dtype=torch.bool)

    def head(self, dim: int) -> nn.Module:
        return LastHead(dim, self.vocab) if self.queries == 1 else super().head(dim)

    def guessing(self, inputs: Tensor, targets: Tensor) -> float:
        """Return the accuracy of guessing each row's most frequent value."""
        answers = targets.view(len(targets), -1)[:, -self.queries :]
        guesses = most_frequent_token(inputs, range(self.keys, 2 * self.keys))
        return int((guesses == answers).sum()) / answers.numel()


@register_task("noisy_recall")
class NoisyRecall(Recall):
    """Associative recall among noise tokens (MAD; Poli et al., arXiv 2403.17844). Needs no download.

    Args:
        vocab: The tokens of `recall`, and then the noise tokens. The default gives MAD's 8 keys and 8 values.
        length: The tokens of the pairs and the noise. A separator and the questions follow.
        queries: The questions of an example, drawn with replacement.
        noise: The chance that two noise tokens stand in the place of a pair.
        noise_vocab: The number of distinct noise tokens.
        **sizes: The sizes of the splits, as for `SyntheticTask`.
    """

    def __init__(
        self,
        *,
        vocab: int = 34,
        length: int = 128,
        queries: int = 16,
        noise: float = 0.2,
        noise_vocab: int = 16,
        **sizes: Any,
    ) -> None:
        check_positive(noise_vocab=noise_vocab)
        if vocab - noise_vocab < 6 or (vocab - noise_vocab) % 2:
            raise InputError(f"vocab must exceed noise_vocab by an even number from 6, not by {vocab - noise_vocab}.")
        if not 0 <= noise < 1:
            raise InputError(f"noise must be at least 0 and below 1, not {noise}.")
        super().__init__(vocab=vocab - noise_vocab, length=length, queries=queries, **sizes)
        self.vocab, self.noise, self.noise_vocab = vocab, noise, noise_vocab

    def _corrupt(self, pairs: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        draws = torch.rand(pairs.shape[:2], generator=generator)
        is_shown = draws >= draws.amax(1, keepdim=True).clamp(max=self.noise)  # at least one pair stays
        noise = torch.randint(self.vocab - self.noise_vocab, self.vocab, pairs.shape, generator=generator)
        return torch.where(is_shown[..., None], pairs, noise), is_shown

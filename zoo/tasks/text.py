"""Train next-token and masked-token language models, on bytes or with a tokenizer."""

import math
from abc import abstractmethod
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from zoo.data.batch import Batch
from zoo.data.splits import Split
from zoo.data.tokens import Tokens
from zoo.scoring.objectives import IGNORE_INDEX, Classification
from zoo.tasks.base import Splits, register_task
from zoo.tasks.corpus import TextTask
from zoo.utils.errors import InputError
from zoo.utils.seeding import generator_for

OBJECTIVE = Classification()
DRAW_TOKENS = 2**20
MAX_DRAWS = 1000  # of a batch that keeps falling into gaps of DNA


class TokenTask(TextTask):
    """A TokenTask predicts tokens. Training draws windows from anywhere, and a held-out text is cut into windows."""

    extra_tokens = 0  # that a window needs beyond the model's input

    @abstractmethod
    def examples(self, windows: Tensor, hidden: Tensor) -> Batch: ...

    def draw_hidden(self, count: int, generator: torch.Generator) -> Tensor:
        """Mark the tokens that the model does not get to see, (count, seq_len) bool."""
        return torch.zeros(count, self.seq_len, dtype=torch.bool)

    def head(self, dim: int) -> nn.Module:
        return nn.Linear(dim, self.vocab)

    def stated_objective(self) -> Classification:
        return OBJECTIVE

    def load(self, seed: int) -> Splits:
        size, self.labels = self.seq_len + self.extra_tokens, self.tokenizer.names
        tokens = self.read_tokens(size)
        self.training_tokens = train = tokens.pop("train")

        def draw(count: int, generator: torch.Generator) -> Batch:
            for _ in range(MAX_DRAWS):
                starts = torch.randint(len(train) - size + 1, (count,), generator=generator)
                batch = self._without_gaps(train.windows(starts, size), self.draw_hidden(count, generator))
                if OBJECTIVE.count(batch.targets):
                    break
            return batch

        return {"train": draw} | {
            split: self._in_a_row(text, generator_for(seed, split)) for split, text in tokens.items()
        }

    def _in_a_row(self, tokens: Tokens, generator: torch.Generator) -> Split:
        size = self.seq_len + self.extra_tokens
        count = (len(tokens) - size) // self.seq_len + 1

        @cache
        def hidden_bits() -> np.ndarray:
            """Draw the hidden tokens of all windows at once, so that they do not depend on which windows are scored."""
            parts = torch.arange(count).split(max(DRAW_TOKENS // size, 1))
            return np.concatenate([np.packbits(self.draw_hidden(len(part), generator).numpy(), 1) for part in parts])

        def get(rows: Tensor) -> Batch:
            hidden = torch.from_numpy(np.unpackbits(hidden_bits()[rows.numpy()], 1, self.seq_len)).bool()
            return self._without_gaps(tokens.windows(rows * self.seq_len, size), hidden)

        return Split(count, get)

    def _without_gaps(self, windows: Tensor, hidden: Tensor) -> Batch:
        """Make examples in which DNA's unknown base N is read but not scored, since its long runs are easy to guess."""
        batch = self.examples(windows, hidden)
        return batch._replace(targets=batch.targets.masked_fill(torch.isin(batch.targets, self.gaps), IGNORE_INDEX))

    @cached_property
    def gaps(self) -> Tensor:
        """Return the tokens that consist only of DNA's unknown base N. For other text there are none."""
        if self.inputs.letters != "dna":
            return torch.empty(0, dtype=torch.int64)
        names = self.tokenizer.names or [chr(byte) for byte in range(256)]
        return torch.tensor([token for token, name in enumerate(names) if set(name) == {"N"}], dtype=torch.int64)


@register_task("lm")
class LanguageModel(TokenTask):
    """Predict the next token of a text. It needs a causal mixer.

    Args:
        rare: For `recall_perplexity`, a bigram is rare if the training text has it at most this often.
        head: The linear layer that gives the logits. A `tied` one has no bias, and the token embeddings as its weight.
        **text: The data, `tokenizer` and `length`.
    """

    causal = True
    extra_tokens = 1

    def __init__(self, *, rare: int = 10, head: Literal["biased", "unbiased", "tied"] = "biased", **text: Any) -> None:
        super().__init__(**text)
        if rare < 0:
            raise InputError(f"rare is a count of occurrences, and cannot be {rare}.")
        self.rare, self.head_kind = rare, head
        self._rare: dict[bytes, Tensor] = {}

    def examples(self, windows: Tensor, hidden: Tensor) -> Batch:
        return Batch(windows[:, :-1], windows[:, 1:])

    def encoder(self, dim: int) -> nn.Module:
        return nn.Embedding(self.vocab, dim)

    def head(self, dim: int) -> nn.Module:
        return nn.Linear(dim, self.vocab, bias=self.head_kind == "biased")

    def more_scores(self, split: Split, loss: float, loss_on: Callable[[Split], float]) -> dict[str, float]:
        repeated = torch.cat([self._bigrams(batch)[self._repeats(batch)].unique() for batch in split.batches()])
        rare = self._rare_among(repeated.unique())

        def only_recalled(rows: Tensor) -> Batch:
            batch = split.get(rows)
            recalled = self._repeats(batch) & torch.isin(self._bigrams(batch), rare)
            return Batch(batch.inputs, batch.targets.where(recalled, IGNORE_INDEX)).select(recalled.any(1))

        part = Split(len(split), only_recalled)
        count = sum(int(OBJECTIVE.count(batch.targets)) for batch in part.batches())
        scores = {"perplexity": _perplexity(loss), "recall_tokens": count}
        return scores | ({"recall_perplexity": _perplexity(loss_on(part))} if count else {})

    def _bigrams(self, batch: Batch) -> Tensor:
        return (batch.inputs * self.vocab + batch.targets).where(batch.targets != IGNORE_INDEX, -1)

    def _repeats(self, batch: Batch) -> Tensor:
        """Mark the positions at which a bigram repeats an earlier one in its window."""
        ordered, places = self._bigrams(batch).sort(stable=True)
        repeats = torch.zeros_like(ordered, dtype=torch.bool)
        return repeats.scatter_(1, places[:, 1:], ordered[:, 1:] == ordered[:, :-1])

    def _rare_among(self, bigrams: Tensor) -> Tensor:
        """Return those of the bigrams that the training text has at most `rare` times.

        The result is cached, since each split asks for the same bigrams at every validation.
        """
        if (key := bigrams.numpy().tobytes()) not in self._rare:
            self._rare[key] = bigrams[self.training_tokens.count_bigrams(bigrams, self.rare + 1) <= self.rare]
        return self._rare[key]


@register_task("mlm")
class MaskedLanguageModel(TokenTask):
    """Restore the masked tokens of a text, reading both ways.

    Args:
        masked: The share of each window that is hidden and scored.
        **text: The data, `tokenizer` and `length`.
    """

    causal = False

    def __init__(self, *, masked: float = 0.3, **text: Any) -> None:
        super().__init__(**text)
        if not 0 < masked < 1:
            raise InputError(f"masked is a share of the tokens, above 0 and below 1, not {masked}.")
        self.masked = max(round(masked * self.seq_len), 1)

    def draw_hidden(self, count: int, generator: torch.Generator) -> Tensor:
        return torch.rand(count, self.seq_len, generator=generator).argsort(1) < self.masked

    def examples(self, windows: Tensor, hidden: Tensor) -> Batch:
        return Batch(windows.where(~hidden, self.vocab), windows.where(hidden, IGNORE_INDEX))

    def encoder(self, dim: int) -> nn.Module:
        return nn.Embedding(self.vocab + 1, dim)  # the last token is the mask


def _perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # an overflow would hide the divergence that caused it

"""Next-token and masked-token modelling, by bytes or with a tokenizer."""

import math
from abc import abstractmethod
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from zoo.data.batch import Batch
from zoo.data.corpus import Corpus
from zoo.data.files import download, parse_dataset
from zoo.data.splits import SPLITS, Split
from zoo.data.tokenizers import Bytes, Subwords, read_tokenizer
from zoo.data.tokens import Tokens
from zoo.tasks.base import Splits, Task, register_task
from zoo.tasks.objectives import IGNORE_INDEX, Classification
from zoo.utils.errors import InputError, check_positive
from zoo.utils.seeding import generator_for

WIKITEXT = "Salesforce/wikitext/wikitext-2-raw-v1"
DRAW_TOKENS = 2**20


class TextTask(Task):
    """Training draws windows from anywhere in its text. A held-out text is cut into windows in a row.

    Args:
        path: A text file, or a folder of text files or of Parquet files with a `text` column.
        dataset: Without `path`: such Parquet files on the Hub, as OWNER/NAME or OWNER/NAME/FOLDER.
        tokenizer: A `tokenizer.json`, its folder, or a model on the Hub. None takes bytes.
        length: The tokens of a window.
    """

    _objective: Classification = Classification()
    extra_tokens = 0  # that a window needs beyond the model's input

    def __init__(
        self, *, path: Path | None = None, dataset: str = WIKITEXT, tokenizer: str | None = None, length: int = 128
    ) -> None:
        check_positive(length=length)
        self.path, self.dataset, self.tokenizer_name, self.seq_len = path, dataset, tokenizer, length

    @abstractmethod
    def examples(self, windows: Tensor, hidden: Tensor) -> Batch: ...

    def draw_hidden(self, count: int, generator: torch.Generator) -> Tensor:
        """The tokens that the model does not get to see, (count, seq_len) bool."""
        return torch.zeros(count, self.seq_len, dtype=torch.bool)

    @cached_property
    def tokenizer(self) -> Bytes | Subwords:
        tokenizer = Bytes() if self.tokenizer_name is None else Subwords(read_tokenizer(self.tokenizer_name))
        if self.labels not in (None, tokenizer.names):
            raise InputError(f"task.tokenizer: {self.tokenizer_name} is not the one that this run was trained with.")
        return tokenizer

    @property
    def vocab(self) -> int:
        """A run stores its tokens' names, so it opens without its tokenizer."""
        return len(self.labels or self.tokenizer.names or range(256))

    def head(self, dim: int) -> nn.Module:
        return nn.Linear(dim, self.vocab)

    def fingerprint(self) -> str | None:
        return None if self.path is None else self._corpus.fingerprint(self.tokenizer.names)

    def _digest(self, load: Any) -> str | None:
        """What the fingerprint leaves out: the tokenizer's rules, and a data set on the Hub that could change."""
        is_on_hub = self.path is None and self.dataset != WIKITEXT
        parts = [self.tokenizer.key, self._corpus.fingerprint(None) if is_on_hub else None]
        return " ".join(part[:16] for part in parts if part) or None

    def load(self, seed: int) -> Splits:
        size, self.labels = self.seq_len + self.extra_tokens, self.tokenizer.names
        tokens = {split: Tokens(self._corpus, split, self.tokenizer) for split in SPLITS}
        for split, text in tokens.items():
            if len(text) < size:
                raise InputError(
                    f"The {split} text has {len(text):,} tokens, and an example needs {size:,}. "
                    "Use more text, or lower task.length."
                )
        self.training_tokens = train = tokens.pop("train")

        def draw(count: int, generator: torch.Generator) -> Batch:
            starts = torch.randint(len(train) - size + 1, (count,), generator=generator)
            return self.examples(train.windows(starts, size), self.draw_hidden(count, generator))

        return {"train": draw} | {
            split: self._in_a_row(text, generator_for(seed, split)) for split, text in tokens.items()
        }

    def _in_a_row(self, tokens: Tokens, generator: torch.Generator) -> Split:
        size = self.seq_len + self.extra_tokens
        count = (len(tokens) - size) // self.seq_len + 1

        @cache
        def hidden_bits() -> np.ndarray:
            """Drawn for all windows at once, so that a window's do not depend on which others are scored."""
            parts = torch.arange(count).split(max(DRAW_TOKENS // size, 1))
            return np.concatenate([np.packbits(self.draw_hidden(len(part), generator).numpy(), 1) for part in parts])

        def get(rows: Tensor) -> Batch:
            hidden = torch.from_numpy(np.unpackbits(hidden_bits()[rows.numpy()], 1, self.seq_len)).bool()
            return self.examples(tokens.windows(rows * self.seq_len, size), hidden)

        return Split(count, get)

    @cached_property
    def _corpus(self) -> Corpus:
        return Corpus(self.path or self._download())

    def _download(self) -> Path:
        repository, folders = parse_dataset(self.dataset)
        pattern = "/".join([*folders, "*.parquet"])
        return download(repository, [pattern], None, instead="FILE, with a text").joinpath(*folders)


@register_task("lm")
class LanguageModel(TextTask):
    """Predict the next token of a text. It needs a causal mixer.

    Args:
        rare: For `recall_perplexity`, a bigram is rare if the training text has it at most this often.
        **text: `path`, `dataset`, `tokenizer` and `length`.
    """

    causal = True
    extra_tokens = 1

    def __init__(self, *, rare: int = 10, **text: Any) -> None:
        super().__init__(**text)
        if rare < 0:
            raise InputError(f"rare is a count of occurrences, and cannot be {rare}.")
        self.rare = rare
        self._rare: dict[bytes, Tensor] = {}

    def examples(self, windows: Tensor, hidden: Tensor) -> Batch:
        return Batch(windows[:, :-1], windows[:, 1:])

    def encoder(self, dim: int) -> nn.Module:
        return nn.Embedding(self.vocab, dim)

    def more_scores(self, split: Split, loss: float, loss_on: Callable[[Split], float]) -> dict[str, float]:
        repeated = torch.cat([self._bigrams(batch)[self._repeats(batch)].unique() for batch in split.batches()])
        rare = self._rare_among(repeated.unique())

        def only_recalled(rows: Tensor) -> Batch:
            batch = split.get(rows)
            recalled = self._repeats(batch) & torch.isin(self._bigrams(batch), rare)
            return Batch(batch.inputs, batch.targets.where(recalled, IGNORE_INDEX)).select(recalled.any(1))

        part = Split(len(split), only_recalled)
        count = sum(int(self._objective.count(batch.targets)) for batch in part.batches())
        scores = {"perplexity": _perplexity(loss), "recall_tokens": count}
        return scores | ({"recall_perplexity": _perplexity(loss_on(part))} if count else {})

    def _bigrams(self, batch: Batch) -> Tensor:
        return batch.inputs * self.vocab + batch.targets

    def _repeats(self, batch: Batch) -> Tensor:
        """Where a bigram repeats one earlier in its window."""
        ordered, places = self._bigrams(batch).sort(stable=True)
        repeats = torch.zeros_like(ordered, dtype=torch.bool)
        return repeats.scatter_(1, places[:, 1:], ordered[:, 1:] == ordered[:, :-1])

    def _rare_among(self, bigrams: Tensor) -> Tensor:
        """Those that the training text has at most `rare` times. Each split asks the same at every validation."""
        if (key := bigrams.numpy().tobytes()) not in self._rare:
            self._rare[key] = bigrams[self.training_tokens.count_bigrams(bigrams, self.rare + 1) <= self.rare]
        return self._rare[key]


@register_task("mlm")
class MaskedLanguageModel(TextTask):
    """Restore the masked tokens of a text, reading both ways.

    Args:
        masked: The share of each window that is hidden and scored.
        **text: `path`, `dataset`, `tokenizer` and `length`.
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

"""Next-token and masked-token modelling, by bytes or with a tokenizer."""

import hashlib
import math
from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from zoo.data.batch import Batch
from zoo.data.corpus import read_corpus
from zoo.data.sources import download
from zoo.data.splits import Split
from zoo.data.tokenizers import Bytes, Subwords
from zoo.tasks.base import Examples, Splits, Task, register_task
from zoo.tasks.objectives import IGNORE_INDEX, Classification
from zoo.utils.errors import InputError, check_positive
from zoo.utils.seeding import generator_for


class TextTask(Task):
    """Training draws windows from anywhere in its text. A held-out text is cut into windows in a row."""

    objective = Classification()
    extra_tokens = 0  # that a window needs beyond the model's input

    def __init__(
        self,
        *,
        path: Path | None = None,
        dataset: str = "Salesforce/wikitext/wikitext-2-raw-v1",
        tokenizer: str | None = None,
        length: int = 128,
    ) -> None:
        check_positive(length=length)
        self.path, self.dataset, self.tokenizer_name, self.seq_len = path, dataset, tokenizer, length

    @abstractmethod
    def examples(self, windows: Tensor, generator: torch.Generator) -> Examples: ...

    @cached_property
    def tokenizer(self) -> Bytes | Subwords:
        found = Bytes() if self.tokenizer_name is None else Subwords(self.tokenizer_name)
        if self.labels not in (None, found.names):
            raise InputError(f"task.tokenizer: {self.tokenizer_name} is not the one that this run was trained with.")
        return found

    @property
    def vocab(self) -> int:
        """A run stores its tokens' names, so it opens without its tokenizer."""
        return len(self.labels or self.tokenizer.names or range(256))

    def head(self, dim: int) -> nn.Module:
        return nn.Linear(dim, self.vocab)

    def fingerprint(self) -> str | None:
        if self.path is None:
            return None
        content = repr((read_corpus(self.path), self.tokenizer.names))
        return hashlib.sha256(content.encode(errors="replace")).hexdigest()[:16]

    def load(self, seed: int) -> Splits:
        size, self.labels = self.seq_len + self.extra_tokens, self.tokenizer.names
        texts = read_corpus(self.path or self._download())
        tokens = {split: self.tokenizer.encode(text) for split, text in texts.items()}
        for split, found in tokens.items():
            if len(found) < size:
                raise InputError(
                    f"The {split} text has {len(found):,} tokens, and an example needs {size:,}. "
                    "Use more text, or lower task.length."
                )
        self.training_tokens = tokens.pop("train")
        windows = self.training_tokens.unfold(0, size, 1)

        def draw(count: int, generator: torch.Generator) -> Examples:
            return self.examples(windows[torch.randint(len(windows), (count,), generator=generator)], generator)

        return {"train": draw} | {
            split: self.examples(found.unfold(0, size, self.seq_len), generator_for(seed, split))
            for split, found in tokens.items()
        }

    def _download(self) -> Path:
        parts = self.dataset.strip("/").split("/")
        if len(parts) < 2:
            raise InputError(f"task.dataset must be OWNER/NAME or OWNER/NAME/FOLDER, not {self.dataset!r}.")
        pattern = "/".join([*parts[2:], "*.parquet"])
        return download("/".join(parts[:2]), pattern, None, instead="FILE, with a text").joinpath(*parts[2:])


@register_task("lm")
class LanguageModel(TextTask):
    """Predict the next token of a text. It needs a causal mixer."""

    causal = True
    extra_tokens = 1

    def __init__(self, *, rare: int = 10, **text: Any) -> None:
        super().__init__(**text)
        if rare < 0:
            raise InputError(f"rare is a count of occurrences, and cannot be {rare}.")
        self.rare = rare

    def examples(self, windows: Tensor, generator: torch.Generator) -> Examples:
        return windows[:, :-1], windows[:, 1:]

    def encoder(self, dim: int) -> nn.Module:
        return nn.Embedding(self.vocab, dim)

    def more_scores(self, split: Split, loss: float, loss_on: Callable[[Split], float]) -> dict[str, float]:
        inputs, targets, _ = split.whole()
        recalled = self.completes_rare_bigram(inputs, targets)
        scores = {"perplexity": _perplexity(loss), "recall_tokens": int(recalled.sum())}
        if recalled.any():
            part = Batch(inputs, targets.where(recalled, IGNORE_INDEX)).select(recalled.any(1))
            scores["recall_perplexity"] = _perplexity(loss_on(Split.in_memory(part)))
        return scores

    def completes_rare_bigram(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Where a bigram repeats one earlier in its window, and training has it at most `rare` times."""
        bigrams = inputs * self.vocab + targets
        ordered, places = bigrams.sort(stable=True)
        repeats = torch.zeros_like(bigrams, dtype=torch.bool)
        repeats.scatter_(1, places[:, 1:], ordered[:, 1:] == ordered[:, :-1])
        return repeats & ~torch.isin(bigrams, self._common_bigrams)

    @cached_property
    def _common_bigrams(self) -> Tensor:
        tokens = self.training_tokens
        bigrams, counts = (tokens[:-1] * self.vocab + tokens[1:]).unique(return_counts=True)
        return bigrams[counts > self.rare]


@register_task("mlm")
class MaskedLanguageModel(TextTask):
    """Restore the masked tokens of a text, reading both ways."""

    causal = False

    def __init__(self, *, masked: float = 0.3, **text: Any) -> None:
        super().__init__(**text)
        if not 0 < masked < 1:
            raise InputError(f"masked is a share of the tokens, above 0 and below 1, not {masked}.")
        self.masked = max(round(masked * self.seq_len), 1)

    def examples(self, windows: Tensor, generator: torch.Generator) -> Examples:
        hidden = torch.rand(windows.shape, generator=generator).argsort(1) < self.masked
        return windows.where(~hidden, self.vocab), windows.where(hidden, IGNORE_INDEX)

    def encoder(self, dim: int) -> nn.Module:
        return nn.Embedding(self.vocab + 1, dim)  # the last token is the mask


def _perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # an overflow would hide the divergence that caused it

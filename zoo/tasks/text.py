"""Next-token and masked-token modelling, by bytes or with a tokenizer."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from zoo.data.batch import Batch
from zoo.data.codecs.text import Text
from zoo.data.codecs.tokenizers import Bytes, Subwords, read_tokenizer
from zoo.data.schema.decide import decide_schema, holds_plain_text
from zoo.data.schema.input_kinds import InputOptions
from zoo.data.schema.schema import Roles, Schema
from zoo.data.sources import hub
from zoo.data.sources.corpus import Corpus
from zoo.data.splits import SPLITS, Split
from zoo.data.splitting.history import History
from zoo.data.text import PlainText, RecordText, records_fingerprint
from zoo.data.tokens import Tokens
from zoo.scoring.objectives import IGNORE_INDEX, Classification
from zoo.tasks.base import Findings, Splits, register_task
from zoo.tasks.files import FileTask
from zoo.utils.errors import InputError, check_positive
from zoo.utils.seeding import generator_for

WIKITEXT = "Salesforce/wikitext/wikitext-2-raw-v1"
OBJECTIVE = Classification()
DRAW_TOKENS = 2**20
MAX_DRAWS = 1000  # of a batch that keeps falling into gaps of DNA


class TextTask(FileTask):
    """Training draws windows from anywhere in its text. A held-out text is cut into windows in a row.

    Args:
        path: Text files, or a table or FASTA file as for `classify`, or a folder of either.
        dataset: Without `path`: a data set on the Hub, as OWNER/NAME or OWNER/NAME/FOLDER.
        as_text: Read the files as they are, and not as records. None does so for text files, and for Parquet files
            with a `text` column and none for labels, splits or groups.
        tokenizer: A `tokenizer.json`, its folder, or a model on the Hub. None takes bytes.
        length: The tokens of a window.
        **files: How to read records.
    """

    media = ("text",)
    extra_tokens = 0  # that a window needs beyond the model's input

    def __init__(
        self,
        *,
        path: Path | None = None,
        dataset: str = WIKITEXT,
        as_text: bool | None = None,
        tokenizer: str | None = None,
        length: int = 128,
        **files: Any,
    ) -> None:
        super().__init__(path=path, dataset=dataset, **files)
        check_positive(length=length)
        self.as_text, self.tokenizer_name, self.seq_len = as_text, tokenizer, length
        if as_text and self._asks_for_records:
            raise InputError("Plain text (as_text=true) takes no columns, format, test_path or validation_path.")

    @abstractmethod
    def examples(self, windows: Tensor, hidden: Tensor) -> Batch: ...

    def draw_hidden(self, count: int, generator: torch.Generator) -> Tensor:
        """Mark the tokens that the model does not get to see, (count, seq_len) bool."""
        return torch.zeros(count, self.seq_len, dtype=torch.bool)

    @property
    def inputs(self) -> Text:
        """How text becomes tokens."""
        inputs = self.data_schema().inputs
        assert isinstance(inputs, Text)
        return inputs

    @property
    def tokenizer(self) -> Bytes | Subwords:
        return self.inputs.coder

    @property
    def vocab(self) -> int:
        return self.inputs.vocab

    def head(self, dim: int) -> nn.Module:
        return nn.Linear(dim, self.vocab)

    def fingerprint(self) -> str | None:
        return None if self.path is None else self._fingerprint(self.inputs)

    def loaded_digest(self, load: Any) -> str | None:
        """Hash what the fingerprint leaves out: the tokenizer's rules, and a data set on the Hub that could change."""
        is_on_hub = self.path is None and self.dataset != WIKITEXT
        parts = [self.tokenizer.key, self._fingerprint(Text(letters=self.inputs.letters)) if is_on_hub else None]
        return " ".join(part[:16] for part in parts if part) or None

    def inspect_data(self) -> Findings:
        return Findings(self.seq_len, {"as_text": self._is_plain})

    def data_schema(self) -> Schema:
        return self.prior.schema or self._new_schema

    def data_history(self) -> History:
        return self.text.history

    def data_notes(self) -> list[str]:
        return [] if self._is_plain else super().data_notes()

    def stated_objective(self) -> Classification:
        return OBJECTIVE

    def load(self, seed: int) -> Splits:
        size, self.labels = self.seq_len + self.extra_tokens, self.tokenizer.names
        tokens = {split: Tokens(self.text, split, self.tokenizer) for split in SPLITS}
        for split, text in tokens.items():
            if len(text) < size:
                new = " that no earlier run was trained on" if len(self.prior.history().train) else ""
                cause = f"The {split} text has {len(text):,} tokens{new}, and an example needs {size:,}."
                raise InputError(f"{cause} Use more data, or lower task.length.")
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
            """Drawn for all windows at once, so that a window's do not depend on which others are scored."""
            parts = torch.arange(count).split(max(DRAW_TOKENS // size, 1))
            return np.concatenate([np.packbits(self.draw_hidden(len(part), generator).numpy(), 1) for part in parts])

        def get(rows: Tensor) -> Batch:
            hidden = torch.from_numpy(np.unpackbits(hidden_bits()[rows.numpy()], 1, self.seq_len)).bool()
            return self._without_gaps(tokens.windows(rows * self.seq_len, size), hidden)

        return Split(count, get)

    def _without_gaps(self, windows: Tensor, hidden: Tensor) -> Batch:
        """Make examples in which DNA's unknown base N is read but not scored, since its long runs are easy to guess."""
        batch = self.examples(windows, hidden)
        if self.inputs.letters != "dna":
            return batch
        return batch._replace(targets=batch.targets.masked_fill(torch.isin(batch.targets, self._gaps), IGNORE_INDEX))

    @cached_property
    def _gaps(self) -> Tensor:
        """List the tokens that consist of N alone."""
        names = self.tokenizer.names or [chr(byte) for byte in range(256)]
        return torch.tensor([token for token, name in enumerate(names) if set(name) == {"N"}], dtype=torch.int64)

    @cached_property
    def text(self) -> PlainText | RecordText:
        if self._is_plain:
            return PlainText(self._corpus, self.prior.history())
        text = RecordText(self.sources, self.data_schema(), self.prior.history())
        if self.prior.schema is None:
            text.pieces.check_groups()
        return text

    @cached_property
    def root(self) -> Path:
        if self.path is None and (self.as_text or self.dataset == WIKITEXT):
            return hub.download(self.dataset or "", [".parquet"])
        return super().root

    @property
    def _asks_for_records(self) -> bool:
        return bool(self.asked.columns or any(self.held_out.values()) or self.reading.format)

    @cached_property
    def _is_plain(self) -> bool:
        if self.as_text is not None or self._asks_for_records:
            return bool(self.as_text)
        is_wikitext = self.path is None and self.dataset == WIKITEXT
        return is_wikitext or not self.root.exists() or holds_plain_text(self.root, self.reading)

    @cached_property
    def _new_schema(self) -> Schema:
        tokenizer = self.prior.tokenizer or (self.tokenizer_name and read_tokenizer(self.tokenizer_name))
        if self._is_plain:
            return Schema(Roles(input=("text",)), Text(tokenizer=tokenizer))
        schema = decide_schema(self.sources[0], self.asked, InputOptions(), None, self.prior.base)
        if not isinstance(schema.inputs, Text):
            raise InputError(f"This task needs text or letters, and {self.root} holds {schema.inputs.describe()}.")
        return replace(schema, inputs=replace(schema.inputs, tokenizer=tokenizer))

    @cached_property
    def _corpus(self) -> Corpus:
        return Corpus(self.root, self.reading.encoding)

    def _fingerprint(self, inputs: Text) -> str:
        if self._is_plain:
            return self._corpus.fingerprint(inputs.coder.names)
        return records_fingerprint(self.sources, self.data_schema().roles, inputs)


@register_task("lm")
class LanguageModel(TextTask):
    """Predict the next token of a text. It needs a causal mixer.

    Args:
        rare: For `recall_perplexity`, a bigram is rare if the training text has it at most this often.
        **text: The data, `tokenizer` and `length`.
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
        count = sum(int(OBJECTIVE.count(batch.targets)) for batch in part.batches())
        scores = {"perplexity": _perplexity(loss), "recall_tokens": count}
        return scores | ({"recall_perplexity": _perplexity(loss_on(part))} if count else {})

    def _bigrams(self, batch: Batch) -> Tensor:
        return (batch.inputs * self.vocab + batch.targets).where(batch.targets != IGNORE_INDEX, -1)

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

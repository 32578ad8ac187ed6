"""Next-token and masked-token modelling, by bytes or with a tokenizer."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from zoo.data.batch import Batch
from zoo.data.columns import Columns, letters_of, listed
from zoo.data.corpus import ENDINGS, Corpus
from zoo.data.files import download, parse_dataset
from zoo.data.inputs import Text
from zoo.data.memory import Data
from zoo.data.record_corpus import RecordCorpus, holds_plain_text
from zoo.data.rows import plain_name
from zoo.data.sources import Source, download_records, sources_at
from zoo.data.splits import SPLITS, Split
from zoo.data.tokenizers import Bytes, Subwords, read_tokenizer
from zoo.data.tokens import Tokens
from zoo.data.unlabelled import encoded_records
from zoo.tasks.base import Splits, Task, register_task
from zoo.tasks.objectives import IGNORE_INDEX, Classification
from zoo.utils.errors import InputError, check_positive
from zoo.utils.io import ending
from zoo.utils.seeding import generator_for

WIKITEXT = "Salesforce/wikitext/wikitext-2-raw-v1"
DRAW_TOKENS = 2**20
MAX_DRAWS = 1000  # of a batch that keeps falling into gaps of DNA


class TextTask(Task):
    """Training draws windows from anywhere in its text. A held-out text is cut into windows in a row.

    Args:
        path: Text files, or a table or FASTA file as for `classify`, or a folder of either.
        dataset: Without `path`: a data set on the Hub, as OWNER/NAME or OWNER/NAME/FOLDER.
        test_path: For tables and FASTA, your own test split. None takes what the files state, or else a tenth.
        validation_path: Likewise, for validation.
        input: A table's column to read, or several. None infers it.
        as_text: Read the files as they are, and not as records. None does so for text files, and for Parquet files
            with a `text` column and none that states splits.
        tokenizer: A `tokenizer.json`, its folder, or a model on the Hub. None takes bytes.
        length: The tokens of a window.
    """

    _objective: Classification = Classification()
    extra_tokens = 0  # that a window needs beyond the model's input
    _stored: tuple[Columns | None, Text] | None = None  # how an opened run read its data

    def __init__(
        self,
        *,
        path: Path | None = None,
        dataset: str = WIKITEXT,
        test_path: Path | None = None,
        validation_path: Path | None = None,
        input: str | list[str] | None = None,
        as_text: bool | None = None,
        tokenizer: str | None = None,
        length: int = 128,
    ) -> None:
        check_positive(length=length)
        self.path, self.dataset, self.held_out = path, dataset, {"validation": validation_path, "test": test_path}
        self.input, self.as_text, self.tokenizer_name, self.seq_len = listed(input), as_text, tokenizer, length
        if as_text and self._asks_for_records:
            raise InputError("input, test_path and validation_path are for records, and as_text reads none.")

    @abstractmethod
    def examples(self, windows: Tensor, hidden: Tensor) -> Batch: ...

    def draw_hidden(self, count: int, generator: torch.Generator) -> Tensor:
        """The tokens that the model does not get to see, (count, seq_len) bool."""
        return torch.zeros(count, self.seq_len, dtype=torch.bool)

    @property
    def inputs(self) -> Text:
        """How text becomes tokens."""
        return self._reading[1]

    @property
    def tokenizer(self) -> Bytes | Subwords:
        return self.inputs.coder

    @property
    def vocab(self) -> int:
        """A run of release 0.1 stored only its tokens' names, and opens without its tokenizer."""
        return len(self.labels) if self.labels else self.inputs.vocab

    def head(self, dim: int) -> nn.Module:
        return nn.Linear(dim, self.vocab)

    def fingerprint(self) -> str | None:
        return None if self.path is None else self._corpus.fingerprint(self.tokenizer.names)

    def _adapt(self) -> dict[str, dict[str, Any]]:
        return {"task": {"as_text": self._is_plain}}

    def _state(self) -> dict[str, Any]:
        columns, inputs = self._reading
        return {"kind": "Text", "columns": columns and asdict(columns), "inputs": asdict(inputs)}

    def _restore(self, state: Mapping[str, Any] | None) -> None:
        if state is not None:
            self._stored = state["columns"] and Columns(**state["columns"]), Text(**state["inputs"])

    def _notes(self) -> Iterator[str]:
        if columns := self._reading[0]:
            yield f"Input: {', '.join(columns.inputs)}, as {self.inputs.describe()}, with a line for each record."

    def _read_records(self, data: Data) -> Iterator[tuple[str, np.ndarray | None]]:
        return encoded_records(data, self._reading[0] or Columns(["text"], []), self.inputs)

    def _length(self, record: np.ndarray) -> int:
        return len(record)

    def _collate(self, records: Sequence[np.ndarray]) -> tuple[Tensor, Tensor | None]:
        return self.inputs.collate(records)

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
                    "Use more data, or lower task.length."
                )
        self.training_tokens = train = tokens.pop("train")

        def draw(count: int, generator: torch.Generator) -> Batch:
            for _ in range(MAX_DRAWS):
                starts = torch.randint(len(train) - size + 1, (count,), generator=generator)
                batch = self._without_gaps(train.windows(starts, size), self.draw_hidden(count, generator))
                if self._objective.count(batch.targets):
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

    @property
    def _asks_for_records(self) -> bool:
        return bool(self.input or any(self.held_out.values()))

    @cached_property
    def _is_plain(self) -> bool:
        if self.as_text is not None:
            return self.as_text
        if self._asks_for_records:
            return False
        is_wikitext = self.path is None and self.dataset == WIKITEXT
        return is_wikitext or not self._root.exists() or holds_plain_text(self._root)

    @cached_property
    def _reading(self) -> tuple[Columns | None, Text]:
        """The columns, which plain text lacks, and the kind of input."""
        if self._stored is not None:
            return self._stored
        content = self._inherited_tokenizer or (self.tokenizer_name and read_tokenizer(self.tokenizer_name))
        if self._is_plain:
            inputs = Text(tokenizer=content)
            if self.labels not in (None, inputs.coder.names):
                raise InputError(
                    f"task.tokenizer: {self.tokenizer_name} is not the one that this run was trained with."
                )
            return None, inputs
        table = self._sources[0].training_table()
        columns = table.choose_unlabelled(self.input)
        chosen = [table[name] for name in columns.inputs if plain_name(name) in table.columns]
        if numeric := [column.name for column in chosen if column.kind in ("array", "number", "media")]:
            raise InputError(f"This task needs text or letters, and {numeric[0]} of {table.name} holds neither.")
        return columns, Text(letters=letters_of(chosen), tokenizer=content)

    @cached_property
    def _corpus(self) -> Corpus | RecordCorpus:
        columns, inputs = self._reading
        return Corpus(self._root) if columns is None else RecordCorpus(self._sources, columns, inputs)

    @cached_property
    def _sources(self) -> list[Source]:
        if self._asks_for_records and self._root.is_file() and ending(self._root.name) in ENDINGS:
            fix = "Put the text in a folder, with held-out files called test.txt and validation.txt."
            raise InputError(f"task.input, task.test_path and task.validation_path are for tables and FASTA. {fix}")
        return sources_at(self._root, self.held_out, [])

    @cached_property
    def _root(self) -> Path:
        if self.path is not None:
            return self.path
        if self.as_text or self.dataset == WIKITEXT:
            repository, folders = parse_dataset(self.dataset)
            pattern = "/".join([*folders, "*.parquet"])
            return download(repository, [pattern], None, instead="FILE, with a text").joinpath(*folders)
        return download_records(self.dataset)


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
        count = sum(int(self._objective.count(batch.targets)) for batch in part.batches())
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

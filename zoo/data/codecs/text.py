"""Text, and the letters of DNA, RNA and proteins, as bytes or subwords."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from zoo.data.batch import Batch
from zoo.data.codecs.base import MAX_LENGTH, Encoded, EncoderOptions, InputCodec
from zoo.data.codecs.cells import SPREADSHEET_ERRORS
from zoo.data.codecs.tokenizers import Bytes, Subwords
from zoo.data.sources.corpus import clean
from zoo.data.sources.formats import offer_encoding
from zoo.data.sources.rows import Media, Row
from zoo.models.encoders import TextEncoder
from zoo.utils.errors import EncodingError, InputError
from zoo.utils.io import read_text

ALPHABETS = {"dna": "ACGTUNRYKMSWBDHVX.*?-", "protein": "ABCDEFGHIJKLMNOPQRSTUVWXYZ.*?-"}  # with IUPAC's codes
FOREIGN = {letters: re.compile(f"[^\\n{alphabet}]") for letters, alphabet in ALPHABETS.items()}
NO_TEXT = frozenset(("#N/A", "<NA>"))
NO_LETTERS = NO_TEXT | {"NA", "N/A", "n/a", "NaN", "nan", "None", "NULL", "null", "-", "?"}


@dataclass(frozen=True, kw_only=True)
class Text(InputCodec):
    """Bytes or subwords. `letters` is "dna" or "protein" for a sequence, in which case and spaces mean nothing."""

    letters: str | None = None
    tokenizer: str | None = None  # the content of a `tokenizer.json`

    in_memory = "a string"

    @cached_property
    def coder(self) -> Bytes | Subwords:
        return Bytes() if self.tokenizer is None else Subwords(self.tokenizer)

    @cached_property
    def vocab(self) -> int:
        return len(self.coder.names or range(256))

    @cached_property
    def dtype(self) -> np.dtype:
        return np.min_scalar_type(self.vocab - 1)

    @property
    def column_kinds(self) -> tuple[str, ...]:
        return (self.letters,) if self.letters else ()

    def read(self, row: Row, columns: Sequence[str]) -> Encoded:
        text = self.text_in(row, columns)
        content = text.encode(errors="replace")
        if self.coder.content is None:
            return Encoded(np.frombuffer(content, np.uint8), as_read(content, columns))
        text = text[: 32 * (self.max_length or MAX_LENGTH)]  # tokens have few characters, so this is past the limit
        return Encoded(self.coder.encode(text).astype(self.dtype), as_read(content, columns))

    def text_in(self, row: Row, columns: Sequence[str]) -> str:
        """Return the text of a row as the model gets it, with a line for each column."""
        text = self.normalised(*(self._as_text(row[column], row) for column in columns))
        if self.letters and (foreign := FOREIGN[self.letters].search(text)):
            has = f"{foreign[0]!r}, in {text[max(foreign.start() - 10, 0) : foreign.end() + 10]!r}"
            raise InputError(f"{row.where} has {has}. This run reads {self.describe()}.")
        return text

    def normalised(self, *texts: str) -> str:
        if not self.letters:
            return clean("\n".join(map(str.strip, texts))).replace("\xa0", " ").strip()
        text = "\n".join(map(_without_spaces, texts)).strip().upper()
        return text.replace("U", "T") if self.letters == "dna" else text

    def unpack(self, content: np.ndarray) -> np.ndarray:
        return content.view(self.dtype)

    def scaled(self, array: np.ndarray) -> np.ndarray:
        return array.astype(np.int64)

    def encoder(self, dim: int, options: EncoderOptions) -> nn.Module:
        return TextEncoder(dim, self.vocab, () if self.tokenizer else options.ngrams, options.token_dropout)

    def describe(self) -> str:
        kind = {None: "text", "dna": "DNA or RNA letters", "protein": "protein letters"}[self.letters]
        return f"subwords of {kind}" if self.tokenizer else kind if self.letters else "bytes of text"

    def draw(self, batch: int, length: int, generator: torch.Generator) -> Tensor:
        if self.letters and not self.tokenizer:  # the embeddings of most other bytes were never trained
            return torch.tensor(list(b"ACGT"))[torch.randint(4, (batch, length), generator=generator)]
        return torch.randint(self.vocab, (batch, length), generator=generator)

    def _as_text(self, cell: Any, row: Row) -> str:
        if isinstance(cell, str):
            if (mark := cell.strip() if len(cell) < 20 else "") in SPREADSHEET_ERRORS:
                raise InputError(f"{row.where} has {mark}, a spreadsheet's error. Mend it, or leave it empty.")
            return "" if mark in (NO_LETTERS if self.letters else NO_TEXT) else cell
        if isinstance(cell, Media):
            return _document(cell)
        if isinstance(cell, list) and all(isinstance(word, str) for word in cell):
            return " ".join(cell)
        if cell is None or (isinstance(cell, float) and cell != cell):
            return ""
        if isinstance(cell, int | float) and not self.letters:
            return str(cell)
        raise self.wrong_type(row, cell)


@dataclass(frozen=True, kw_only=True)
class ModelText(Text):
    """Text as a pretrained model reads it: with its special tokens, and with two columns as a pair."""

    def read(self, row: Row, columns: Sequence[str]) -> Encoded:
        whole, limit = self.text_in(row, columns), self.max_length or MAX_LENGTH + 1
        is_pair = len(columns) == 2 and any(self.template(texts=2))
        texts = [self.text_in(row, [column]) for column in columns] if is_pair else [whole]
        template, parts = self.template(len(texts)), [self.coder.encode(text[: 32 * limit]) for text in texts]
        room = max(limit - sum(map(len, template)), len(parts))
        cut = [part[:room] for part in parts]
        if is_pair:  # as in transformers, the longer text loses first
            shorter = int(len(parts[1]) < len(parts[0]))
            cut[shorter] = parts[shorter][: room // 2]
            cut[1 - shorter] = parts[1 - shorter][: room - len(cut[shorter])]
        tokens = np.concatenate([template[0], *(own for pair in zip(cut, template[1:], strict=True) for own in pair)])
        return Encoded(
            tokens[: None if whole else 0].astype(self.dtype), as_read(whole.encode(errors="replace"), columns)
        )

    def check_known(self, batch: Batch) -> None:
        """Refuse records of which the tokenizer knows less than half, since the model would see nothing of them."""
        assert isinstance(self.coder, Subwords)
        tokens = batch.inputs.flatten() if batch.mask is None else batch.inputs[batch.mask]
        marks = torch.tensor([token for own in self.template(texts=2) for token in own], dtype=torch.int64)
        if (unknown := self.coder.unknown) is not None and (
            tokens[~torch.isin(tokens, marks)] == unknown
        ).float().mean() > 0.5:
            fix = "Write them as the model expects, such as with spaces between letters, or take another model."
            raise InputError(f"The pretrained model's tokenizer does not know most of these records' words. {fix}")

    def template(self, texts: int) -> list[list[int]]:
        """Return the special tokens before, between and after one text or two."""
        return self._templates[texts - 1]

    @cached_property
    def _templates(self) -> list[list[list[int]]]:
        assert isinstance(self.coder, Subwords)
        return [self.coder.template(1), self.coder.template(2)]


def as_read(content: bytes, columns: Sequence[str]) -> bytes:
    """Return the bytes by which a text is known, whatever the order of its columns."""
    return content if len(columns) == 1 else b"\n".join(sorted(content.split(b"\n")))


def _document(media: Media) -> str:
    if not isinstance(media.content, Path):
        return media.content.decode(errors="replace")
    try:
        return read_text(media.content, media.encoding)
    except EncodingError as error:
        raise offer_encoding(error) from None


def _without_spaces(text: str) -> str:
    """Join spaced letters. Overlapping k-mers, as in "ACG CGT GTA", give the sequence that they were cut from."""
    words = text.split()
    if len(words) > 4 and len(words[0]) > 1 and all(one[1:] == other[:-1] for one, other in pairwise(words)):
        return words[0] + "".join(word[-1] for word in words[1:])
    return "".join(words)

"""Encode text, and the letters of DNA, RNA and proteins, as bytes or subwords."""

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
from zoo.data.codecs.cells import SPREADSHEET_ERRORS, listed
from zoo.data.codecs.tokenizers import Bytes, Subwords
from zoo.data.sources.corpus import clean
from zoo.data.sources.formats import offer_encoding
from zoo.data.sources.formats.genomes.reference import reverse_complement
from zoo.data.sources.rows import Media, Row
from zoo.models.encoders import TextEncoder
from zoo.utils.errors import EncodingError, InputError
from zoo.utils.io import read_text

ALPHABETS = {"dna": "ACGTUNRYKMSWBDHVX.*?-", "protein": "ABCDEFGHIJKLMNOPQRSTUVWXYZ.*?-"}  # with IUPAC's codes
FOREIGN = {letters: re.compile(f"[^\\n{alphabet}]") for letters, alphabet in ALPHABETS.items()}
BLANK = "_"  # in the place of a word that has no token
NO_TEXT = frozenset(("#N/A", "<NA>"))
NO_LETTERS = NO_TEXT | {"NA", "N/A", "n/a", "NaN", "nan", "None", "NULL", "null", "-", "?"}


@dataclass(frozen=True, kw_only=True)
class Text(InputCodec):
    """A Text codec encodes text as bytes or subwords.

    `letters` is "dna" or "protein" for a biological sequence, in which letter case and spaces are ignored.
    """

    letters: str | None = None
    tokenizer: str | None = None  # the content of a `tokenizer.json`
    both_strands: bool = False  # of DNA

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

    def units(self, row: Row, column: str, by_word: bool) -> Sequence[str]:
        """Return the words of a cell, or its letters. A list states its words, and a text is split at its spaces."""
        if by_word and (words := listed(row[column])) is not None:
            return [self.normalised(word) for word in words]
        text = self.text_in(row, [column])
        return text.split() if by_word else text

    def positions(self, row: Row, columns: Sequence[str], by_word: bool) -> tuple[Encoded, np.ndarray]:
        if len(columns) > 1:
            raise InputError(
                f"Tags are for one column of text, and the input has {len(columns)}. Name it as task.input."
            )
        units = self.units(row, columns[0], by_word)
        content = (" ".join(units) if by_word else str(units)).encode(errors="replace")
        tokens, firsts, is_lost = self._aligned(units, by_word)
        if is_lost.any():  # some tokenizers drop a character without a trace
            filled = [BLANK if lost else unit for unit, lost in zip(units, is_lost.tolist(), strict=True)]
            tokens, firsts, is_lost = self._aligned(filled if by_word else "".join(filled), by_word)
        if is_lost.any() or not np.diff(firsts).all():
            cause = f"{row.where}: the tokenizer joins several {'words' if by_word else 'letters'} into one token."
            raise InputError(f"{cause} Each needs a token of its own to carry its tag. Use another tokenizer.")
        before, after = self.template(texts=1) if len(units) else ([], [])
        return Encoded(np.concatenate([before, tokens, after]).astype(self.dtype), content), firsts + len(before)

    def template(self, texts: int) -> list[list[int]]:
        """Return the special tokens before, between and after one text or two."""
        return [[]] * (texts + 1)

    def other_strand(self, as_read: bytes) -> bytes | None:
        return reverse_complement(as_read.decode()).encode() if self.both_strands else None

    def complement(self) -> list[int]:
        """Return the token of each base's complement, and -1 for a token that is no base."""
        names = self.coder.names or [chr(byte) for byte in range(256)]
        if joined := next((name for name in names if re.fullmatch(r"\W*[ACGT]{2,}", name)), None):
            raise InputError(f"task.reverse_complement needs a token for each base, and the tokenizer has {joined!r}.")
        tokens = {name: token for token, name in enumerate(names) if len(name) == 1 and name in ALPHABETS["dna"]}
        tokens.pop("U", None)  # it is read as T
        table = [tokens.get(reverse_complement(name), tokens[name]) if name in tokens else -1 for name in names]
        if (unknown := getattr(self.coder, "unknown", None)) is not None:  # it stands for the rarer codes
            table[unknown] = unknown
        return table

    def _aligned(self, units: Sequence[str], by_word: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the tokens, the index of each word's or letter's first token, and which of them have no token."""
        sizes = np.array([len(word) for word in units], np.int64) if by_word else np.ones(len(units), np.int64)
        ends = (sizes + by_word).cumsum() - by_word
        tokens, offsets = self.coder.with_offsets(" ".join(units) if by_word else str(units))
        firsts = np.searchsorted(offsets[:, 1], ends - sizes, side="right")
        return tokens, firsts, (np.append(offsets[:, 0], ends[-1:])[firsts] >= ends) | (sizes == 0)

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
    """A ModelText codec encodes text for a pretrained model: with its special tokens, and two columns as a pair."""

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
        """Refuse a batch in which most tokens are the unknown token, since the model would see little of the text."""
        assert isinstance(self.coder, Subwords)
        tokens = batch.inputs.flatten() if batch.mask is None else batch.inputs[batch.mask]
        marks = torch.tensor([token for own in self.template(texts=2) for token in own], dtype=torch.int64)
        if (unknown := self.coder.unknown) is not None and (
            tokens[~torch.isin(tokens, marks)] == unknown
        ).float().mean() > 0.5:
            fix = "Write them as the model expects, such as with spaces between letters, or take another model."
            raise InputError(f"The pretrained model's tokenizer does not know most of these records' words. {fix}")

    def template(self, texts: int) -> list[list[int]]:
        return self._templates[texts - 1]

    @cached_property
    def _templates(self) -> list[list[list[int]]]:
        assert isinstance(self.coder, Subwords)
        return [self.coder.template(1), self.coder.template(2)]


def as_read(content: bytes, columns: Sequence[str]) -> bytes:
    """Return the bytes that identify a text, whatever the order of its columns."""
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

"""Define what the codec of an input and the codec of a target must do."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from zoo.data.sources.rows import Row
from zoo.models.heads import MeanHead
from zoo.scoring.objectives import Objective
from zoo.utils.errors import InputError

MAX_LENGTH = 2**18  # tokens of a record, which is also the most that the GPU kernels take


class Encoded(NamedTuple):
    array: np.ndarray  # empty where the row has no input
    as_read: bytes  # the input before it was cut, scaled or tokenized, which identifies a record


class EncoderOptions(NamedTuple):
    ngrams: Sequence[int] = ()
    token_dropout: float = 0.0


@dataclass(frozen=True, kw_only=True)
class InputCodec(ABC):
    """An InputCodec turns a record's cells into an array, arrays into a batch, and a batch into vectors."""

    max_length: int | None = None  # where the user has asked to cut records
    stride: int = 1  # rows of an array in a token

    media: ClassVar[str | None] = None  # "image" or "audio", for a codec that reads only files
    in_memory: ClassVar[str]  # the Python types that a record may have, in words, for error messages

    def encode(self, row: Row, columns: Sequence[str]) -> Encoded:
        array, as_read = self.read(row, columns)
        if self.max_length and self.length(array) > self.max_length:
            array = array[: self.max_length * self.stride]
        elif self.length(array) > MAX_LENGTH:
            raise too_long(row)
        return Encoded(array, as_read)

    def positions(self, row: Row, columns: Sequence[str], by_word: bool) -> tuple[Encoded, np.ndarray]:
        """Return a row's whole input, and the first token of each of its words, or else of its letters or steps."""
        raise InputError(f"Tags are for letters, words or the steps of a series, and the input is {self.describe()}.")

    def other_strand(self, as_read: bytes) -> bytes | None:
        """Return an input's reverse complement if the model reads both strands of DNA, and else None."""
        return None

    def length(self, array: np.ndarray) -> int:
        """Return the number of tokens."""
        return len(array) // self.stride

    def fit(self, arrays: Iterable[np.ndarray]) -> Self:
        """Return the codec with the statistics of the training data, if it needs any."""
        return self

    def collate(self, arrays: Sequence[np.ndarray]) -> tuple[Tensor, Tensor | None]:
        """Return a batch that is padded at the end, and its mask. The mask is None if all lengths are equal."""
        lengths, scaled = torch.tensor([self.length(array) for array in arrays]), list(map(self.scaled, arrays))
        longest = int(lengths.max())
        batch = np.zeros((len(arrays), max(map(len, scaled)), *scaled[0].shape[1:]), scaled[0].dtype)
        for row, array in zip(batch, scaled, strict=True):
            row[: len(array)] = array
        return torch.from_numpy(batch), None if lengths.min() == longest else torch.arange(longest) < lengths[:, None]

    def scaled(self, array: np.ndarray) -> np.ndarray:
        """Return a stored array as the encoder takes it."""
        return array

    @abstractmethod
    def read(self, row: Row, columns: Sequence[str]) -> Encoded:
        """Return a row's input without cutting it. Raise an error that names any cell which cannot be read."""

    @abstractmethod
    def unpack(self, content: np.ndarray) -> np.ndarray:
        """Return an array from its bytes."""

    @abstractmethod
    def encoder(self, dim: int, options: EncoderOptions) -> nn.Module: ...

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def draw(self, batch: int, length: int, generator: torch.Generator) -> Tensor:
        """Return a batch of random inputs, on which an export is checked."""

    @property
    @abstractmethod
    def column_kinds(self) -> tuple[str, ...]:
        """Return the kinds of column that can hold nothing but this input, whatever the column is called."""

    def wrong_type(self, row: Row, cell: Any) -> InputError:
        has = f"an array {cell.shape}" if isinstance(cell, np.ndarray) else f"a value of type {type(cell).__name__}"
        fix = "In Python, put a single record in a list of its own, and give files as arguments of their own."
        return InputError(f"{row.where} holds {has}. This run reads {self.describe()}, from {self.in_memory}. {fix}")


@dataclass(frozen=True, kw_only=True)
class TargetCodec(Objective):
    """A TargetCodec encodes one kind of target, and gives its head, its loss and its scores.

    A record's target is stored as the bytes that `encode` gives. A new run starts from a codec without fields, and
    calls `with_names` before the records are split and `fit` after.
    """

    names: tuple[str, ...] = ()  # of the head's outputs

    @property
    def remark(self) -> str:
        """Return the words that follow the target column's name when the schema is printed."""
        return ""

    @abstractmethod
    def encode(self, row: Row, columns: Sequence[str]) -> bytes | None:
        """Return what is stored of a row's target, or None where it has none."""

    def encode_record(
        self, row: Row, inputs: InputCodec, input: Sequence[str], target: Sequence[str], scored: Sequence[str]
    ) -> tuple[Encoded, bytes | None]:
        """Return a row's input and its target, from the columns of each. Without a target, the input is not read."""
        cell = self.encode(row, target)
        return Encoded(np.empty(0), b"") if cell is None else inputs.encode(row, input), cell

    @property
    def stored_form(self) -> object:
        """Return what the stored bytes of a target depend on, apart from its cells, for the cache's key."""
        return self.encode.__qualname__

    @abstractmethod
    def with_names(self, cells: list[bytes], counts: np.ndarray, columns: Sequence[str]) -> "TargetCodec":
        """Return the codec for these distinct cells. `counts` says how many records have each."""

    @abstractmethod
    def knows(self, cell: bytes) -> bool:
        """Test whether the head can predict a cell's target.

        A `ValueError` refuses the record. Its message is printed after the record's file and line.
        """

    @abstractmethod
    def collate(self, cells: Sequence[bytes]) -> Tensor:
        """Return the targets of a batch."""

    def strata(self, cells: list[bytes]) -> np.ndarray:
        """Return each cell's stratum, such as its class. Each stratum gets its share of the held-out records."""
        return np.zeros(len(cells), np.int64)

    def fit(self, cells: list[bytes], counts: np.ndarray) -> Self:
        """Return the codec with the statistics of the training data. `counts` is (splits, cells)."""
        return self

    def head(self, dim: int) -> nn.Module:
        return MeanHead(dim, len(self.names))


def too_long(row: Row) -> InputError:
    fix = "Split it, or keep only the start of each record with task.max_length."
    return InputError(f"{row.where} is longer than the limit of {MAX_LENGTH:,} tokens. {fix}")

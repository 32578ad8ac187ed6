"""The kinds of input: how a record's cells become an array, and arrays a batch.

A kind's fields are plain values, which a run stores. `fit` fills in those that come from the training data.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from zoo.data.corpus import clean
from zoo.data.decode import decode_audio, decode_image
from zoo.data.rows import Media, Row
from zoo.data.tokenizers import Bytes, Subwords
from zoo.utils.errors import InputError
from zoo.utils.io import read_text

MAX_LENGTH = 2**18  # tokens of a record, which is also the most that the GPU kernels take
RATE = 16_000


@dataclass(kw_only=True)
class Inputs(ABC):
    max_length: int | None = None  # where the user has asked to cut records
    stride: int = 1  # rows of an array in a token

    def encode(self, row: Row, columns: Sequence[str]) -> np.ndarray:
        """The array that is stored. It is empty where the row has no input."""
        array = self._encode(row, columns)
        if self.max_length and self.length(array) > self.max_length:
            array = array[: self.max_length * self.stride]
        if self.length(array) > MAX_LENGTH:
            fix = "Split it, or keep only the start of each record with task.max_length."
            raise InputError(f"{row.where} is longer than the limit of {MAX_LENGTH:,} tokens. {fix}")
        return array

    def length(self, array: np.ndarray) -> int:
        """In tokens."""
        return len(array) // self.stride

    def fit(self, arrays: Iterable[np.ndarray]) -> None:  # noqa: B027 (most kinds need no statistics)
        """Take statistics from the training data."""

    def collate(self, arrays: Sequence[np.ndarray]) -> tuple[Tensor, Tensor | None]:
        """A batch that is padded at the end, and its mask. There is none where all lengths are equal."""
        lengths, scaled = torch.tensor([self.length(array) for array in arrays]), list(map(self._scaled, arrays))
        longest = int(lengths.max())
        batch = np.zeros((len(arrays), max(map(len, scaled)), *scaled[0].shape[1:]), scaled[0].dtype)
        for row, array in zip(batch, scaled, strict=True):
            row[: len(array)] = array
        return torch.from_numpy(batch), None if lengths.min() == longest else torch.arange(longest) < lengths[:, None]

    @abstractmethod
    def unpack(self, content: np.ndarray) -> np.ndarray:
        """An array from its bytes."""

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def _encode(self, row: Row, columns: Sequence[str]) -> np.ndarray: ...

    def _scaled(self, array: np.ndarray) -> np.ndarray:
        return array


@dataclass(kw_only=True)
class Text(Inputs):
    """Bytes or subwords. `letters` is "dna" or "protein" for a sequence, in which case and spaces mean nothing."""

    letters: str | None = None
    tokenizer: str | None = None  # the content of a `tokenizer.json`

    @cached_property
    def coder(self) -> Bytes | Subwords:
        return Bytes() if self.tokenizer is None else Subwords(self.tokenizer)

    @property
    def vocab(self) -> int:
        return len(self.coder.names or range(256))

    def unpack(self, content: np.ndarray) -> np.ndarray:
        return content.view(np.min_scalar_type(self.vocab - 1))

    def describe(self) -> str:
        if self.tokenizer:
            return "subwords"
        return {None: "bytes of text", "dna": "DNA or RNA letters", "protein": "letters"}[self.letters]

    def normalised(self, *cells: object) -> str:
        """The text of some cells as the model gets it, with a line for each."""
        if not self.letters:
            return clean("\n".join(_text(cell).strip() for cell in cells)).replace("\xa0", " ").strip()
        text = "\n".join("".join(_text(cell).split()) for cell in cells).strip().upper()
        return text.replace("U", "T") if self.letters == "dna" else text

    def _encode(self, row: Row, columns: Sequence[str]) -> np.ndarray:
        text = self.normalised(*(row[column] for column in columns))
        if self.tokenizer:  # tokens have few characters, so this is still past the limit
            text = text[: 32 * (self.max_length or MAX_LENGTH)]
        return self.coder.encode(text).astype(np.min_scalar_type(self.vocab - 1))

    def _scaled(self, array: np.ndarray) -> np.ndarray:
        return array.astype(np.int64)


@dataclass(kw_only=True)
class Series(Inputs):
    """(L, channels), NaN where missing. Several columns are channels, or with one channel its steps."""

    channels: int
    channels_first: bool = False
    mean: list[float] = field(default_factory=list)
    std: list[float] = field(default_factory=list)

    def unpack(self, content: np.ndarray) -> np.ndarray:
        return content.view(np.float64).reshape(-1, self.channels)

    def describe(self) -> str:
        return "a series" if self.channels == 1 else f"a series of {self.channels} channels"

    def fit(self, arrays: Iterable[np.ndarray]) -> None:
        self.mean, self.std = mean_and_std(arrays, self.channels)

    def _encode(self, row: Row, columns: Sequence[str]) -> np.ndarray:
        if self.channels == 1 and len(columns) > 1:
            series = np.array([[row.number(column)] for column in columns])
        else:
            parts = [self._by_time(row.array(column), row) for column in columns]
            steps = max(map(len, parts))
            padded = [np.pad(part, [(0, steps - len(part)), (0, 0)], constant_values=np.nan) for part in parts]
            series = np.hstack(padded)
        if np.isinf(series).any():
            raise InputError(f"{row.where} has an infinite value. Replace it, or leave it empty.")
        if series.size and series.shape[1] != self.channels:
            raise InputError(f"{row.where} has {series.shape[1]} channels, where {self.channels} are expected.")
        filled = np.flatnonzero(~np.isnan(series).all(1))
        return series[: filled[-1] + 1 if len(filled) else 0]  # NaN at the end is padding

    def _by_time(self, array: np.ndarray, row: Row) -> np.ndarray:
        if array.ndim > 2:
            raise InputError(f"{row.where} has the shape {array.shape}. A series is (steps,) or (steps, channels).")
        if array.ndim < 2:
            return array.reshape(-1, 1)
        return array.T if self.channels_first else array

    def _scaled(self, array: np.ndarray) -> np.ndarray:
        return ((array - self.mean) / self.std).astype(np.float32)


@dataclass(kw_only=True)
class Image(Inputs):
    """(3, size, size) uint8. For images of more than 8 bits, `levels` are the values of black and white."""

    size: int
    patch: int
    crop: bool = False
    levels: list[float] = field(default_factory=lambda: [0, 2**16 - 1])

    def length(self, array: np.ndarray) -> int:
        return (self.size // self.patch) ** 2 if array.size else 0

    def collate(self, arrays: Sequence[np.ndarray]) -> tuple[Tensor, None]:
        return torch.from_numpy(np.stack([self._scaled(array) for array in arrays])), None

    def unpack(self, content: np.ndarray) -> np.ndarray:
        is_deep = len(content) > 3 * self.size**2
        return content.view(np.float32 if is_deep else np.uint8).reshape(3, self.size, self.size)

    def describe(self) -> str:
        return f"an image, scaled to {self.size} × {self.size}"

    def fit(self, arrays: Iterable[np.ndarray]) -> None:
        ranges = np.array([(array.min(), array.max()) for array in arrays if array.dtype != np.uint8])
        if len(ranges) and ranges.max() > min(ranges.min(), 0):
            self.levels = [float(min(ranges.min(), 0)), float(ranges.max())]

    def _encode(self, row: Row, columns: Sequence[str]) -> np.ndarray:
        media = row[columns[0]]
        return np.empty(0) if media is None else decode_image(media.read(), row.where, self.size, crop=self.crop)

    def _scaled(self, array: np.ndarray) -> np.ndarray:
        if array.dtype == np.uint8:
            return array
        black, white = self.levels
        return ((array - black) / (white - black) * 255).round().clip(0, 255).astype(np.uint8)


@dataclass(kw_only=True)
class Audio(Inputs):
    """int16 at 16 kHz. A clip is padded to `min_samples`."""

    stride: int = 160
    crop: bool = False
    min_samples: int = 0

    def unpack(self, content: np.ndarray) -> np.ndarray:
        return content.view(np.int16)

    def describe(self) -> str:
        return f"audio, at {RATE / self.stride:,.0f} tokens a second"

    def _encode(self, row: Row, columns: Sequence[str]) -> np.ndarray:
        if (media := row[columns[0]]) is None:
            return np.empty(0)
        max_seconds = math.inf if self.crop else min(self.max_length or MAX_LENGTH, MAX_LENGTH) * self.stride / RATE
        wave = decode_audio(media.read(), row.where, RATE, max_seconds, crop=self.crop)
        samples = max(len(wave), self.min_samples, 1)
        if not self.crop:  # in whole tokens, so that a batch's padding changes none
            samples += -samples % self.stride
        return np.pad(wave, (0, samples - len(wave)))


KINDS: dict[str, type[Inputs]] = {kind.__name__: kind for kind in (Text, Series, Image, Audio)}


def mean_and_std(arrays: Iterable[np.ndarray], width: int) -> tuple[list[float], list[float]]:
    """Return each column's mean and deviation, over the rows of all arrays and without NaN.

    A column that is constant but for round-off gets a deviation of at least 1, so that its noise is not magnified.
    """
    fits_float32 = np.ones(width, bool)
    origin, (count, total, squares) = np.full(width, np.nan), np.zeros((3, width))
    for array in arrays:
        origin = np.where(np.isnan(origin), np.fmax.reduce(array, 0), origin)  # or squares far from 0 would lose digits
        offsets = array - origin
        count += (~np.isnan(array)).sum(0)
        total += np.nansum(offsets, 0)
        squares += np.nansum(offsets**2, 0)
        with np.errstate(over="ignore"):
            fits_float32 &= ((array.astype(np.float32) == array) | np.isnan(array)).all(0)
    mean = total / np.maximum(count, 1)
    std = np.sqrt(np.maximum(squares / np.maximum(count, 1) - mean**2, 0))
    mean += np.nan_to_num(origin)
    round_off = 4 * np.where(fits_float32, np.finfo(np.float32).eps, np.finfo(np.float64).eps) * np.abs(mean)
    return mean.tolist(), np.where(std > round_off, std, np.maximum(std, 1)).tolist()


def _text(cell: object) -> str:
    if isinstance(cell, Media):
        return read_text(cell.content) if isinstance(cell.content, Path) else cell.content.decode(errors="replace")
    if isinstance(cell, list):
        return " ".join(map(str, cell))
    return "" if cell is None or cell != cell else str(cell)

"""Encode series of numbers, with one channel or several, as inputs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from zoo.data.codecs.base import Encoded, EncoderOptions, InputCodec
from zoo.data.codecs.cells import array_in, number_in
from zoo.data.sources.rows import Row, TimeFirst
from zoo.models.encoders import SeriesEncoder
from zoo.utils.errors import InputError

VALUES_AT_ONCE = 2**18
FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclass(frozen=True, kw_only=True)
class Series(InputCodec):
    """A Series codec stores each series as (L, channels), with NaN for a missing value.

    Several input columns are the channels or, if `channels` is 1, the time steps.
    """

    channels: int
    channels_first: bool = False  # of an array whose format does not say
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()

    in_memory = "a list or an array of real numbers"

    @property
    def column_kinds(self) -> tuple[str, ...]:
        return ("array",)

    def read(self, row: Row, columns: Sequence[str]) -> Encoded:
        if self.channels == 1 and len(columns) > 1:
            series = np.array([number_in(row, column) for column in columns])[:, None]
        else:
            parts = [self._by_time(row, column) for column in columns]
            series = np.full((max(map(len, parts)), sum(part.shape[1] for part in parts)), np.nan)
            start = 0
            for part in parts:
                series[: len(part), start : (start := start + part.shape[1])] = part
        if np.isinf(series).any():
            raise InputError(f"{row.where} has an infinite value. Replace it, or leave it empty.")
        if series.size and series.shape[1] != self.channels:
            turn = f" Add task.channels_first={str(not self.channels_first).lower()}." * (len(series) == self.channels)
            raise InputError(f"{row.where} has {series.shape[1]} channels, where {self.channels} are expected.{turn}")
        filled = np.flatnonzero(~np.isnan(series).all(1))
        series = series[: filled[-1] + 1 if len(filled) else 0]  # NaN at the end is padding
        return Encoded(series, as_read(series))

    def positions(self, row: Row, columns: Sequence[str], by_word: bool) -> tuple[Encoded, np.ndarray]:
        encoded = self.read(row, columns)
        return encoded, np.arange(len(encoded.array))

    def unpack(self, content: np.ndarray) -> np.ndarray:
        return content.view(np.float64).reshape(-1, self.channels)

    def fit(self, arrays: Iterable[np.ndarray]) -> Self:
        mean, std = mean_and_std(_joined(arrays), self.channels)
        return replace(self, mean=mean, std=std)

    def scaled(self, array: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):  # an overflow is reported later, as a prediction that is not finite
            return ((array - self.mean) / self.std).astype(np.float32)

    def encoder(self, dim: int, options: EncoderOptions) -> nn.Module:
        return SeriesEncoder(dim, self.channels)

    def describe(self) -> str:
        return "a series" if self.channels == 1 else f"a series of {self.channels} channels"

    def draw(self, batch: int, length: int, generator: torch.Generator) -> Tensor:
        series = torch.randn(batch, length, self.channels, generator=generator)
        return series.masked_fill(series > 2, torch.nan)

    def _by_time(self, row: Row, column: str) -> np.ndarray:
        cell = row[column]
        if not isinstance(cell, str | list | np.ndarray | None) or (
            isinstance(cell, np.ndarray) and np.iscomplexobj(cell)
        ):
            raise self.wrong_type(row, cell)
        array = array_in(row, column)
        if array.ndim > 2:
            raise InputError(f"{row.where} has the shape {array.shape}. A series is (steps,) or (steps, channels).")
        if array.ndim < 2:
            return array.reshape(-1, 1)
        return array.T if self.channels_first and not isinstance(array, TimeFirst) else array


def as_read(series: np.ndarray) -> bytes:
    """Return the bytes that identify a series. Formats round differently, so use float32 where that suffices."""
    if not series.size:
        return b""
    highest, lowest = np.fmax.reduce(series, None), np.fmin.reduce(series, None)
    is_fine = max(highest, -lowest) < FLOAT32_MAX and highest - lowest > 1e-4 * max(highest, -lowest)
    return ((series.astype(np.float32) if is_fine else series) + 0).tobytes()  # adding 0 makes -0 the same


def mean_and_std(arrays: Iterable[np.ndarray], width: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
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
    return tuple(mean.tolist()), tuple(np.where(std > round_off, std, np.maximum(std, 1)).tolist())


def _joined(arrays: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Join short series, since each call into NumPy costs more than its arithmetic."""
    waiting, size = [], 0
    for array in arrays:
        waiting.append(array)
        if (size := size + array.size) >= VALUES_AT_ONCE:
            yield np.concatenate(waiting)
            waiting, size = [], 0
    if waiting:
        yield np.concatenate(waiting)

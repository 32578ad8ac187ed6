"""How kernels read and write signals and spectra. A row's offset is int64, since it passes 2³¹ at real sizes."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from zoo.ops.fftconv.rows.plan import Dft


class Signal(NamedTuple):
    """Contiguous rows of `numbers` each, multiplied by `gate` as they are read or written.

    The first `future` numbers of a row lie before time 0, and make the tile's imaginary part. That one
    rule, for signals without a gate, serves bidirectional taps and the complex rows of an outer pass.
    """

    data: Tensor
    gate: Tensor | None
    numbers: int
    future: int | None


class Spectrum(NamedTuple):
    """Contiguous rows of `bins` each: real for the dct, and pairs for the dft. A row spans `parts` tiles."""

    data: Tensor
    bins: int
    parts: int


@triton.jit
def reorder(n: tl.tensor, dft: Dft, EVENS_FIRST: tl.constexpr) -> tl.tensor:
    """Which sample each entry of a tile holds."""
    if EVENS_FIRST:
        n = tl.minimum(2 * n, -2 * n + (2 * dft.rows * dft.cols - 1))
    return n


@triton.jit
def load_signal(signal: Signal, row: tl.tensor, n: tl.tensor, inside: tl.tensor, dft: Dft) -> tl.tuple:
    start = row.to(tl.int64) * signal.numbers
    if signal.future is None:
        present = inside & (n < signal.numbers)
        re = _load(signal.data + start + n, present)
        return (re,) if signal.gate is None else (re * _load(signal.gate + start + n, present),)
    else:
        after, before = n + signal.future, n + (signal.future - dft.rows * dft.cols)
        re = _load(signal.data + start + after, inside & (after < signal.numbers))
        return re, _load(signal.data + start + before, inside & (before >= 0))


@triton.jit
def store_signal(signal: Signal, z: tl.tuple, row: tl.tensor, n: tl.tensor, inside: tl.tensor, dft: Dft) -> None:
    start = row.to(tl.int64) * signal.numbers
    if signal.future is None:
        present = inside & (n < signal.numbers)
        re = z[0] if signal.gate is None else z[0] * _load(signal.gate + start + n, present)
        tl.store(signal.data + start + n, re, present)
    else:
        after, before = n + signal.future, n + (signal.future - dft.rows * dft.cols)
        tl.store(signal.data + start + after, z[0], inside & (after < signal.numbers))
        tl.store(signal.data + start + before, z[1], inside & (before >= 0))


@triton.jit
def bins_of(spectrum: Spectrum, row: tl.tensor, dft: Dft, ROWS: tl.constexpr, COLS: tl.constexpr) -> tl.tensor:
    """The bin at each entry of a tile."""
    within = tl.arange(0, ROWS)[:, None] + dft.rows * tl.arange(0, COLS)[None, :]
    return row % spectrum.parts + spectrum.parts * within


@triton.jit
def load_spectrum(spectrum: Spectrum, row: tl.tensor, k: tl.tensor, inside: tl.tensor, KIND: tl.constexpr) -> tl.tuple:
    """Bins that are not stored, the upper half of a dft, are zero."""
    start, present = (row // spectrum.parts).to(tl.int64) * spectrum.bins, inside & (k < spectrum.bins)
    if KIND == "dct":
        return (_load(spectrum.data + start + k, present),)
    else:
        at = spectrum.data + 2 * start + 2 * k
        return _load(at, present), _load(at + 1, present)


@triton.jit
def store_spectrum(
    spectrum: Spectrum, z: tl.tuple, row: tl.tensor, k: tl.tensor, inside: tl.tensor, KIND: tl.constexpr
) -> None:
    start, present = (row // spectrum.parts).to(tl.int64) * spectrum.bins, inside & (k < spectrum.bins)
    if KIND == "dct":
        tl.store(spectrum.data + start + k, z[0], present)
    else:
        at = spectrum.data + 2 * start + 2 * k
        tl.store(at, z[0], present)
        tl.store(at + 1, z[1], present)


@triton.jit
def _load(at: tl.tensor, present: tl.tensor) -> tl.tensor:
    return tl.load(at, present, 0.0).to(tl.float32)

"""Build the tables of the CPU's FFT and of the transforms that use it. The most recently used ones are cached."""

import math
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache, cached
from cachetools.keys import hashkey

LEAF_POINTS = 256
RADIX_COSTS = {
    2: 0.9,
    3: 0.9,
    4: 0.9,
    5: 1.0,
    6: 1.0,
    7: 1.2,
    8: 1.2,
    9: 1.4,
    10: 1.4,
    13: 2.2,
}  # of a stage, for a point
POINT_COST = 1.5  # of the passes over a spectrum outside the FFT
ODD_PARTS = (1, 3, 5, 7, 9, 15, 21, 25, 27, 35, 45, 63, 75, 81, 125, 135)  # of the sizes that are tried
CACHE_BYTES = 2**28


class Plan(NamedTuple):
    """A Plan holds integers for a kernel, some of which are the addresses of `tables`."""

    size: int  # of its FFT
    address: int  # of the integers
    tables: tuple[np.ndarray, ...]


_PLANS: LRUCache = LRUCache(CACHE_BYTES, lambda plan: sum(table.nbytes for table in plan.tables))
_LOCK = threading.Lock()


def _kept(build: Callable[..., Plan]) -> Callable[..., Plan]:
    return cached(_PLANS, partial(hashkey, build), _LOCK)(build)


def _plan(size: int, *fields: int | np.ndarray | Plan) -> Plan:
    """Pack the fields as integers. A table or another plan stands there as its address."""
    words, tables = [], []
    for field in fields:
        if isinstance(field, np.ndarray):
            tables.append(np.ascontiguousarray(field, np.complex64 if np.iscomplexobj(field) else np.int64))
            words.append(tables[-1].ctypes.data)
        elif isinstance(field, Plan):
            tables += field.tables
            words.append(field.address)
        else:
            words.append(field)
    integers = np.array(words, np.int64)
    return Plan(size, integers.ctypes.data, (integers, *tables))


@lru_cache(maxsize=4096)
def radices(size: int) -> tuple[int, ...] | None:
    """Return the cheapest split of a size into the FFT's radices, if it has no other factor."""
    if size == 1:
        return ()
    rests = {radix: radices(size // radix) for radix in RADIX_COSTS if size % radix == 0}
    return min(
        (tuple(sorted([radix, *rest], reverse=True)) for radix, rest in rests.items() if rest is not None),
        key=_cost,
        default=None,
    )


def _cost(split: Sequence[int]) -> float:
    return math.prod(split) * (POINT_COST + sum(RADIX_COSTS[radix] for radix in split))


def fast_size(least: int) -> int:
    """Return the size from `least` up whose FFT is the cheapest."""
    sizes = [odd << (-(-least // odd) - 1).bit_length() for odd in ODD_PARTS]
    return min(sizes, key=lambda size: _cost(radices(size) or ()))


def _roots(numerators: np.ndarray, period: int) -> np.ndarray:
    """Return `exp(−2πi · numerators / period)`. Whole turns are taken out exactly, as integers."""
    return np.exp(-2j * math.pi / period * (numerators % period))


@_kept
def fft_plan(size: int) -> Plan:
    stages: list[int | np.ndarray] = []
    block = leaf = size
    for radix in radices(size) or ():
        stages += [radix, block, _roots(np.outer(np.arange(block // radix), np.arange(radix)), block)]
        block //= radix
        leaf = block if leaf > LEAF_POINTS else leaf
    return _plan(size, size, leaf, len(stages) // 3, *stages)


def _scrambled_bins(size: int) -> np.ndarray:
    """Return the bin that the FFT leaves at each place."""
    split = radices(size) or ()
    return np.arange(size).reshape(split[::-1]).transpose().ravel()


@_kept
def convolution_plan(length: int) -> Plan:
    """Plan a linear convolution: the FFT, and the twist `exp(iπn / 2N)` of each of its N points."""
    size = fast_size(length)
    return _plan(size, fft_plan(size), _roots(-np.arange(size), 4 * size))


@_kept
def transform_plan(kind: str, length: int) -> Plan:
    """Plan a real transform of two signals, as the real and imaginary parts of one DFT `X` of that length.

    Each row of the result is `α X[k] + β X[−k]`. A `dct` has a row for each bin, after Makhoul's reordering (1980). A
    `dft` has two, its real and imaginary parts, which a `real dft` scales so that the whole is orthonormal. A length
    with large factors takes Bluestein's chirp (1970), which makes the DFT a convolution of any size.
    """
    n = np.arange(length)
    if kind == "dct":
        places, bins = np.where(n % 2, length - 1 - n // 2, n // 2), n
        alpha = _roots(n, 4 * length) * np.sqrt(np.where(n, 2, 1) / length) / 2
    else:
        places, bins = n, np.arange(length // 2 + 1).repeat(2)
        copies = np.where((2 * bins % length > 0) & (kind == "real dft"), 2, 1)
        alpha = np.tile([1, -1j], length // 2 + 1) * np.sqrt(copies / length) / 2
    sources, factors = np.stack([bins, -bins % length], axis=1), np.stack([alpha, alpha.conj()], axis=1)
    if radices(length) is not None:
        sources = _scrambled_bins(length).argsort()[sources]
        return _plan(length, fft_plan(length), length, len(bins), places, np.ones(length, complex), 0, sources, factors)
    size, chirp = fast_size(2 * length - 1), _roots(n * n, 2 * length)
    taps = np.concatenate([chirp, np.zeros(size - 2 * length + 1), chirp[:0:-1]]).conj()
    gains = np.fft.fft(taps, norm="forward")[_scrambled_bins(size)]
    return _plan(
        size, fft_plan(size), length, len(bins), places, chirp[places], gains, sources, factors * chirp[sources]
    )

"""Locate records on a genome, and hold them out by place: whole chromosomes, or long stretches of one.

Every chromosome has its own range on one line of numbers. A span is a start and an end there, and (0, 0) is none.
"""

from collections.abc import Sequence

import numpy as np

from zoo.data.splits import TRAIN
from zoo.data.splitting.holdout import SHARE, hashed

Span = tuple[int, int]

RANGE = 2**32  # of each chromosome
MIN_STRETCH, MAX_STRETCH, MIN_STRETCHES = 2**6, 2**16, 32
TWO_LARGEST = 0.85  # if two chromosomes hold more of a genome than this, chromosomes cannot fill three splits


def origin_of(name: str, first_letters: str) -> int:
    """Return the start of a chromosome's range. Its letters identify a chromosome, since names change and recur."""
    return hashed((first_letters.strip("N") or name).encode(errors="replace")) // RANGE * RANGE


def stretch_size(bases: int) -> int:
    """Return the length of the stretches of a genome of this size, which is a power of two."""
    return int(np.clip(2 ** (bases // MIN_STRETCHES).bit_length() // 2, MIN_STRETCH, MAX_STRETCH))


def merged(spans: np.ndarray) -> np.ndarray:
    """Return the sorted spans that cover the same places, and do not touch each other."""
    spans = spans[spans[:, 1] > spans[:, 0]]
    spans = spans[spans[:, 0].argsort()]
    ends = np.maximum.accumulate(spans[:, 1])
    is_first = spans[:, 0] > np.append(-1, ends[:-1])
    return np.stack([spans[is_first, 0], ends[np.roll(is_first, -1)]], axis=1)


def overlap(spans: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Mark the spans that share a base with any of the others."""
    others = merged(others)
    return np.searchsorted(others[:, 0], spans[:, 1]) > np.searchsorted(others[:, 1], spans[:, 0], side="right")


def by_place(spans: np.ndarray, digests: np.ndarray, rows: np.ndarray, missing: Sequence[int]) -> np.ndarray:
    """Return the split of each of `rows`, with about a tenth of all bases in each missing split."""
    sizes = spans[:, 1] - spans[:, 0]
    _, chromosomes = np.unique(spans[:, 0] // RANGE, return_inverse=True)
    totals, size = np.bincount(chromosomes, sizes), RANGE
    if np.sort(totals)[-2:].sum() > TWO_LARGEST * totals.sum():
        extents = np.zeros(len(totals), np.int64)
        np.maximum.at(extents, chromosomes, spans[:, 1] % RANGE)
        size = stretch_size(int(extents.sum()))
    places, unit = np.unique(np.where(sizes > 0, spans[:, 0] // size, digests)[rows], return_inverse=True)
    unit_sizes, splits = np.bincount(unit, sizes[rows]), np.full(len(places), TRAIN, np.int8)
    order = np.argsort([hashed(place.tobytes()) for place in places])
    for split in missing:
        room = wanted = SHARE * sizes.sum()
        for one in order[splits[order] == TRAIN].tolist():
            if unit_sizes[one] < 2 * room:  # adding this unit brings the split closer to its size
                splits[one], room = split, room - unit_sizes[one]
        if room > wanted / 2 and len(left := np.flatnonzero(splits == TRAIN)):
            splits[left[unit_sizes[left].argmin()]] = split
    return splits[unit]

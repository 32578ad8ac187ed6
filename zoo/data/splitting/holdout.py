"""Hold out records that are in no split yet: a tenth of them for each missing split.

It goes by hashes, so the seed and the order of files play no part. A unit is a set of records that stay together.
"""

import hashlib
from collections.abc import Sequence

import numpy as np

from zoo.data.splits import TRAIN, VALIDATION

SHARE = 0.1


def hashed(content: bytes) -> int:
    """Return 63 bits in the order of SHA-256's digests, and never 0, which stands for no key."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8]) >> 1 | 1


def speaker_share(speaker: str) -> float:
    """Return a number from 0 to 1, by the rule of Speech Commands (Warden, arXiv 1804.03209)."""
    return int(hashlib.sha1(speaker.encode(errors="replace")).hexdigest(), 16) % 2**27 / (2**27 - 1)


def units(keys: Sequence[np.ndarray]) -> np.ndarray:
    """Return the number of each record's unit. Records that share a key, directly or through others, are one unit."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    count, starts, ends = len(keys[0]), [], []
    for key in keys:
        rows = np.flatnonzero(key)
        _, firsts, places = np.unique(key[rows], return_index=True, return_inverse=True)
        starts.append(rows)
        ends.append(rows[firsts][places])
    edges = np.concatenate(starts), np.concatenate(ends)
    return connected_components(coo_array((np.ones(len(edges[0]), bool), edges), (count, count)), directed=False)[1]


def by_class(
    unit: np.ndarray, digests: np.ndarray, classes: np.ndarray, missing: Sequence[int], most_validation: int
) -> np.ndarray:
    """Hold out the same share of the units of every class. Where most units mix classes, all count as one class."""
    order = np.argsort(digests, kind="stable")
    _, firsts = np.unique(unit[order], return_index=True)
    leaders = order[np.sort(firsts)]  # a record of each unit, in the order of their hashes
    unit_class = np.zeros(unit.max() + 1, classes.dtype)
    unit_class[unit[leaders]] = classes[leaders]
    if len(np.unique(unit[classes != unit_class[unit]])) > len(leaders) / 2:
        unit_class[:] = 0
    shares = [min(SHARE, most_validation / len(unit)) if split == VALIDATION else SHARE for split in missing]
    ranked, splits = unit[leaders], np.full(unit.max() + 1, TRAIN, np.int8)
    in_order = ranked[np.argsort(unit_class[ranked], kind="stable")]
    for members in np.split(in_order, np.flatnonzero(np.diff(unit_class[in_order])) + 1):
        splits[members] = _by_rank(len(members), missing, shares)
    return splits[unit]


def by_speaker(unit: np.ndarray, shares: np.ndarray, missing: Sequence[int]) -> np.ndarray:
    """Hold out speakers by their `speaker_share`: below 0.1 for validation, and from 0.1 to 0.2 for testing."""
    unit_shares = np.full(unit.max() + 1, np.inf)
    np.minimum.at(unit_shares, unit, shares)
    tenths = (10 * unit_shares[unit]).astype(int) + 1
    splits = np.where(np.isin(tenths, missing), tenths, TRAIN)
    if set(splits.tolist()) == {TRAIN, *missing}:
        return splits
    present = np.unique(unit)  # too few speakers for chance to fill each split
    unit_splits = np.zeros(unit.max() + 1, np.int8)
    unit_splits[present[np.argsort(unit_shares[present])]] = _by_rank(len(present), missing, [SHARE] * len(missing))
    return unit_splits[unit]


def _by_rank(count: int, missing: Sequence[int], shares: Sequence[float]) -> np.ndarray:
    sizes = [max(round(count / round(1 / share)), 1) if count > len(missing) else 0 for share in shares]
    return np.repeat([*missing, TRAIN], [*sizes, count - sum(sizes)])

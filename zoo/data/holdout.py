"""Rules that take a missing validation or test split out of the training data.

Each gives a tenth to every missing split, by hashes, so the seed and the order of files play no part.
"""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from typing import TypeVar

Key = TypeVar("Key")


def by_speaker(speakers: Sequence[bytes], missing: Sequence[str]) -> list[str]:
    """The rule of Speech Commands (Warden, arXiv 1804.03209), which keeps each speaker in one split."""
    shares = {speaker: int(hashlib.sha1(speaker).hexdigest(), 16) % 2**27 / (2**27 - 1) for speaker in speakers}
    names = {tenth: split for tenth, split in enumerate(("validation", "test")) if split in missing}
    splits = {speaker: names.get(int(10 * share), "train") for speaker, share in shares.items()}
    if set(splits.values()) != {"train", *missing}:  # too few speakers for chance to fill each split
        splits = _by_rank(sorted(shares, key=shares.__getitem__), missing)
    return [splits[speaker] for speaker in speakers]


def by_class(digests: Sequence[bytes], labels: Sequence[str], missing: Sequence[str]) -> list[str]:
    """The same share of every class. Identical examples stay together."""
    classes = defaultdict(set)
    for digest, label in zip(digests, labels, strict=True):
        classes[label].add(digest)
    splits: dict[bytes, str] = {}
    for label in sorted(classes):
        splits |= _by_rank(sorted(classes[label]), missing)
    return [splits[digest] for digest in digests]


def _by_rank(ranked: Sequence[Key], missing: Sequence[str]) -> dict[Key, str]:
    share = max(round(len(ranked) / 10), 1) if len(ranked) > len(missing) else 0
    held_out = [split for split in missing for _ in range(share)]
    return dict.fromkeys(ranked, "train") | dict(zip(ranked, held_out, strict=False))

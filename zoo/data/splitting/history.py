"""Record what a run, its base and its teacher were trained on and held out, as hashes of records and groups."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from zoo.data.splits import SPLITS, TEST, TRAIN, VALIDATION
from zoo.data.splitting.spans import merged, overlap


def _none() -> np.ndarray:
    return np.empty(0, np.int64)


@dataclass(frozen=True, eq=False)
class Keys:
    """Keys holds the hashes that identify records, each (records,) int64. 0 stands for none."""

    record: np.ndarray  # of the input as it was read
    group: np.ndarray
    twin: np.ndarray  # shared by records that stay together, and mean nothing outside their own data set
    whole: np.ndarray  # of the record that this is a piece of, or of the start of a series that may grow
    as_text: Sequence[np.ndarray]  # keys from earlier runs: a record's longest line or other strand, and its file
    spans: np.ndarray  # (records, 2), where each lies on a genome

    def digest(self, stated: np.ndarray) -> np.ndarray:
        """Hash what decides the splits of a data set."""
        parts = (self.record, self.group, self.twin != 0, stated)
        return np.frombuffer(hashlib.sha256(b"".join(part.tobytes() for part in parts)).digest(), np.int64)


@dataclass(frozen=True, eq=False)
class History:
    """A History holds the keys that were in each split. `train` includes all that any earlier run was trained on."""

    train: np.ndarray = field(default_factory=_none)
    validation: np.ndarray = field(default_factory=_none)
    test: np.ndarray = field(default_factory=_none)
    digest: np.ndarray = field(default_factory=_none)  # of the last run's own records
    splits: np.ndarray = field(default_factory=_none)  # of each of those
    spans: np.ndarray = field(default_factory=lambda: _none().reshape(0, 2))  # of the genomes that were trained on

    def then(self, keys_by_split: Sequence[np.ndarray]) -> "History":
        """Return the history after a run with these keys in its three splits."""
        own = [np.unique(keys[keys != 0]) for keys in keys_by_split]
        taken = np.concatenate(own)
        validation, test = (
            np.union1d(np.setdiff1d(getattr(self, SPLITS[n]), taken), own[n]) for n in (VALIDATION, TEST)
        )
        return History(np.union1d(self.train, own[TRAIN]), validation, test, spans=self.spans)

    def after(self, keys: Keys, stated: np.ndarray, splits: np.ndarray) -> "History":
        """Return the history after a run on these records."""
        known = np.stack([keys.record, keys.group, keys.whole])
        later = self.then([known[:, splits == split].ravel() for split in (TRAIN, VALIDATION, TEST)])
        spans = merged(np.concatenate([self.spans, keys.spans[splits == TRAIN]]))
        return History(later.train, later.validation, later.test, keys.digest(stated), splits, spans)

    def held_out(self, keys: Keys) -> np.ndarray:
        """Return the split in which each record, its group or its parent record was held out, and else `TRAIN`."""
        splits = np.full(len(keys.record), TRAIN, np.int8)
        for own in (keys.whole, keys.group, keys.record):  # a later one is more exact
            splits[np.isin(own, self.validation)] = VALIDATION
            splits[np.isin(own, self.test)] = TEST
        return splits

    def has_trained_on(self, keys: Keys) -> np.ndarray:
        """Mark the records that were trained on, or whose group was, or that overlap trained bases of a genome."""
        was_held_out = np.isin(keys.record, self.validation) | np.isin(keys.record, self.test)
        in_part = np.isin(keys.whole, self.train) & ~was_held_out | overlap(keys.spans, self.spans)
        return in_part | np.any([np.isin(own, self.train) for own in (keys.record, keys.group, *keys.as_text)], axis=0)

    def for_another_run(self) -> "History":
        """Return the history without the last run's own splits, which another must not just take over."""
        return History(self.train, self.validation, self.test, spans=self.spans)

    def fingerprint(self) -> str:
        return hashlib.sha256(b"/".join(getattr(self, split).tobytes() for split in SPLITS)).hexdigest()

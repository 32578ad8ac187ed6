"""What the tasks on labelled files share."""

import hashlib
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from zoo.data.batch import Batch
from zoo.data.files import download
from zoo.data.sources import Source
from zoo.data.splits import SPLITS, Split
from zoo.data.store import Row, Store
from zoo.models.heads import MeanHead
from zoo.tasks.base import Splits, Task
from zoo.tasks.objectives import Classification
from zoo.utils.errors import InputError, unknown
from zoo.utils.io import read_bytes


class FileClassification(Task):
    """Every mixer runs in both directions, and the head reads the mean over positions.

    Args:
        path: Parquet files, or a folder per class. None takes the data set from the Hub.
        classes: The classes to keep, or `all`. None keeps all, but of Speech Commands only the ten commands.
    """

    causal = False
    _objective = Classification()
    endings: Sequence[str]
    shape: tuple[int, ...]  # of a decoded file
    dtype: type[np.generic]
    hub: tuple[str, str, str | None]  # repository, file pattern, revision

    def __init__(self, *, path: Path | None = None, classes: list[str] | Literal["all"] | None = None) -> None:
        if isinstance(classes, list) and len(set(classes)) < 2:
            raise InputError(f"classes needs at least two names, not {classes}.")
        self.path, self.classes = path, classes

    @abstractmethod
    def decode(self, content: bytes, name: str) -> np.ndarray: ...

    @abstractmethod
    def hold_out(self, store: Store, rows: list[int], missing: Sequence[str]) -> list[str]:
        """A split for each of the training `rows`, so that the `missing` splits get some."""

    def default_classes(self, present: list[str]) -> list[str]:
        return present

    def head(self, dim: int) -> nn.Module:
        assert self.labels is not None
        return MeanHead(dim, len(self.labels))

    def read(self, file: Path) -> Tensor:
        return torch.from_numpy(self.decode(read_bytes(file), str(file)))

    def fingerprint(self) -> str | None:
        return None if self.path is None else self._source.fingerprint

    def load(self, seed: int) -> Splits:
        labels = self._settle_labels(self._source.classes())
        store = Store(
            self._source.tables + self._source.media,
            (type(self).__name__, self._source.fingerprint, sorted(labels)),
            lambda: self._rows(labels),
        )
        numbers = {label: number for number, label in enumerate(labels)}
        targets = torch.tensor([numbers[label] for label in store.column("label")])

        def get(rows: Tensor) -> Batch:
            inputs = np.stack([store.array(row, self.dtype) for row in rows.tolist()])
            return Batch(torch.from_numpy(inputs).unflatten(1, self.shape), targets[rows])

        splits = np.array(self._assign_splits(store))
        for split in SPLITS:
            if split not in splits:
                raise InputError(
                    f"task.path: {self.path} leaves no {split} examples. It needs at least three distinct "
                    "files in a class (for speech, from three speakers), so that each split gets its own."
                )
        everything = Split(len(store), get)
        return {split: everything.select(torch.from_numpy(np.flatnonzero(splits == split))) for split in SPLITS}

    @cached_property
    def _source(self) -> Source:
        return Source(self.path or download(*self.hub, "DIR, with Parquet files or a folder per class"), self.endings)

    def _settle_labels(self, present: list[str]) -> list[str]:
        chosen = (
            present if self.classes == "all" else list(dict.fromkeys(self.classes or self.default_classes(present)))
        )
        for name in chosen:
            if name not in present:
                raise unknown("class", name, present)
            if self.labels is not None and name not in self.labels:  # a trained run keeps its own numbering
                raise InputError(f"The data has a class {name!r}, and the run knows only {', '.join(self.labels)}.")
        if self.labels is None:
            if len(chosen) < 2:
                raise InputError(
                    f"task.path: {self.path} gives only the classes {chosen}. "
                    "Name the folder that directly holds two or more class folders."
                )
            self.labels = chosen
        return self.labels

    def _rows(self, labels: list[str]) -> Iterator[Row]:
        for item in self._source.items():
            if item.label in labels:
                values = self.decode(item.read(), item.name).tobytes()
                about = {"label": item.label, "split": item.split, "speaker": item.speaker.encode(errors="replace")}
                yield {"values": values, "digest": hashlib.sha256(values).digest(), **about}

    def _assign_splits(self, store: Store) -> list[str]:
        splits, digests = store.column("split"), store.column("digest")
        missing = [split for split in ("validation", "test") if split not in splits]
        pool = [row for row, split in enumerate(splits) if split == "train"]
        if missing:
            for row, split in zip(pool, self.hold_out(store, pool, missing), strict=True):
                splits[row] = split
        held_out = {digest for digest, split in zip(digests, splits, strict=True) if split != "train"}
        return [
            "copy of a held-out example" if split == "train" and digest in held_out else split
            for digest, split in zip(digests, splits, strict=True)
        ]

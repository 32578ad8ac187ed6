"""What the tasks on labelled files share."""

import hashlib
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from zoo.data.items import Item
from zoo.data.sources import Source, download
from zoo.data.splits import SPLITS
from zoo.models.heads import MeanHead
from zoo.tasks.base import Splits, Task
from zoo.tasks.objectives import Classification
from zoo.utils.errors import InputError, unknown
from zoo.utils.io import read_bytes
from zoo.utils.system import check_fits


class FileClassification(Task):
    """Every mixer runs in both directions, and the head reads the mean over positions."""

    causal = False
    objective = Classification()
    endings: Sequence[str]
    hub: tuple[str, str, str | None]  # repository, file pattern, revision

    def __init__(self, *, path: Path | None = None, classes: list[str] | Literal["all"] | None = None) -> None:
        if isinstance(classes, list) and len(set(classes)) < 2:
            raise InputError(f"classes needs at least two names, not {classes}.")
        self.path, self.classes = path, classes

    @abstractmethod
    def decode(self, content: bytes, name: str) -> np.ndarray: ...

    @abstractmethod
    def hold_out(self, items: Sequence[Item], digests: Sequence[bytes], missing: Sequence[str]) -> list[str]:
        """A split for each training item, so that the `missing` splits get some."""

    def default_classes(self, found: list[str]) -> list[str]:
        return found

    def head(self, dim: int) -> nn.Module:
        assert self.labels is not None
        return MeanHead(dim, len(self.labels))

    def read(self, file: Path) -> Tensor:
        return torch.from_numpy(self.decode(read_bytes(file), str(file)))

    def fingerprint(self) -> str | None:
        return None if self.path is None else Source(self.path, self.endings).fingerprint()

    def load(self, seed: int) -> Splits:
        items, found = Source(self.path or download(*self.hub), self.endings).items()
        labels = self._settle_labels(found)
        items = [item for item in items if item.label in labels]
        inputs = self._decode_all(items)
        targets = torch.tensor([labels.index(item.label) for item in items])
        splits = np.array(self._assign_splits(items, [hashlib.sha256(row.tobytes()).digest() for row in inputs]))
        for split in SPLITS:
            if split not in splits:
                raise InputError(
                    f"task.path: {self.path} leaves no {split} examples. It needs at least three distinct "
                    "files in a class (for speech, from three speakers), so that each split gets its own."
                )
        return {split: (torch.from_numpy(inputs[splits == split]), targets[splits == split]) for split in SPLITS}

    def _settle_labels(self, found: list[str]) -> list[str]:
        chosen = found if self.classes == "all" else list(dict.fromkeys(self.classes or self.default_classes(found)))
        for name in chosen:
            if name not in found:
                raise unknown("class", name, found)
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

    def _decode_all(self, items: Sequence[Item]) -> np.ndarray:
        first = self.decode(items[0].read(), items[0].name)
        check_fits(f"{len(items):,} files", 2 * len(items) * first.nbytes, "Use fewer, or set task.classes.")
        inputs = np.empty((len(items), *first.shape), first.dtype)
        for row, item in enumerate(items):
            inputs[row] = self.decode(item.read(), item.name)
        return inputs

    def _assign_splits(self, items: Sequence[Item], digests: Sequence[bytes]) -> list[str]:
        splits = [item.split for item in items]
        missing = [split for split in ("validation", "test") if split not in splits]
        pool = [row for row, split in enumerate(splits) if split == "train"]
        if missing:
            taken = self.hold_out([items[row] for row in pool], [digests[row] for row in pool], missing)
            for row, split in zip(pool, taken, strict=True):
                splits[row] = split
        held_out = {digest for digest, split in zip(digests, splits, strict=True) if split != "train"}
        return [
            "copy of a held-out example" if split == "train" and digest in held_out else split
            for digest, split in zip(digests, splits, strict=True)
        ]

"""Cut long records with a tag for each position into windows. No window reaches from one record into another."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from zoo.data.batch import Batch
from zoo.data.codecs.base import InputCodec
from zoo.data.codecs.tags import Tags, padded_tags
from zoo.data.records import Records
from zoo.data.splits import Split

MAX_DRAWS = 1000  # of a batch in which no position is scored


class Windows:
    """Windows gives the windows of some records: drawn at random for training, or one after another for scoring."""

    def __init__(self, records: Records, rows: np.ndarray, inputs: InputCodec, tags: Tags) -> None:
        assert tags.window is not None
        self.records, self.rows, self.inputs, self.tags, self.size = records, rows, inputs, tags, tags.window
        self.lengths = records.lengths[rows]
        counts = -(-self.lengths // self.size)
        self.firsts, self.count = counts.cumsum() - counts, int(counts.sum())  # of each record's windows in a row

    def in_a_row(self) -> Split:
        """Return windows that hold each position once, for scoring."""

        def get(numbers: Tensor) -> Batch:
            places = self._record_of(numbers)
            return self._batch(places, (numbers.numpy() - self.firsts[places]) * self.size)

        return Split(self.count, get)

    def draw(self, count: int, generator: torch.Generator) -> Batch:
        """Draw windows that start anywhere, for training. Those at a record's ends come more often, to cover them."""
        for _ in range(MAX_DRAWS):
            places = self._record_of(torch.randint(self.count, (count,), generator=generator))
            centres = torch.rand(count, generator=generator, dtype=torch.float64).numpy() * self.lengths[places]
            last = np.maximum(self.lengths[places] - self.size, 0)
            batch = self._batch(places, (centres.astype(np.int64) - self.size // 2).clip(0, last))
            if self.tags.count(batch.targets):
                break
        return batch

    def _record_of(self, numbers: Tensor) -> np.ndarray:
        return np.searchsorted(self.firsts, numbers.numpy(), side="right") - 1

    def _batch(self, places: np.ndarray, starts: Iterable[int]) -> Batch:
        (cells, codes), rows = self.records.targets, self.rows[places].tolist()
        windows = [(row, slice(start, start + self.size)) for row, start in zip(rows, starts, strict=True)]
        inputs, mask = self.inputs.collate([self.records.array(row)[window] for row, window in windows])
        return Batch(inputs, padded_tags([self.tags.by_token(cells[codes[row]])[own] for row, own in windows]), mask)

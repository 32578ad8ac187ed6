"""Define a split of a data set: a number of examples, any of which can be fetched."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from zoo.data.batch import Batch
from zoo.utils.seeding import generator_for

SPLITS = ("train", "validation", "test")
TRAIN, VALIDATION, TEST, LEFT_OUT = 0, 1, 2, -1  # the number of a split is its place in `SPLITS`

Sampler = Callable[[int, torch.Generator], tuple[Tensor, Tensor] | Batch]  # draws that many fresh examples


@dataclass(frozen=True, eq=False)
class Split:
    length: int
    get: Callable[[Tensor], Batch]  # the examples at these indices
    lengths: Tensor | None = None  # in tokens, where examples differ in that

    @classmethod
    def in_memory(cls, examples: Batch) -> "Split":
        return cls(examples.size, examples.select)

    def __len__(self) -> int:
        return self.length

    def whole(self) -> Batch:
        return self.get(torch.arange(self.length))

    def batches(self, size: int = 256) -> Iterator[Batch]:
        return (self.get(indices) for indices in torch.arange(self.length).split(size) if len(indices))

    def microbatches(self, size: int, seq_len: int) -> Iterator[Batch]:
        """Yield all examples, with similar lengths together, in batches of up to about `size` × `seq_len` tokens."""
        if self.lengths is None:
            return self.batches(size)
        return map(self.get, by_length(self.lengths, size * seq_len))

    def select(self, rows: Tensor) -> "Split":
        return Split(
            len(rows), lambda indices: self.get(rows[indices]), None if self.lengths is None else self.lengths[rows]
        )

    def sample(self, most: int | None) -> "Split":
        """Pick up to `most` examples, the same every time. The choice is random, as files may be sorted by class."""
        if most is None or most >= self.length:
            return self
        return self.select(torch.randperm(self.length, generator=generator_for(0, "order", -1))[:most])


def by_length(lengths: Tensor, tokens: int) -> Iterator[Tensor]:
    """Yield the indices of batches that have at most `tokens` tokens once they are padded, or else one example."""
    order = lengths.argsort(descending=True, stable=True)
    while len(order):
        size = max(tokens // int(lengths[order[0]]), 1)
        yield order[:size]
        order = order[size:]

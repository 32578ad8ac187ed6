"""Operators that are made of others."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ess.operators.base import Operator


class Product(Operator):
    """`factors[-1] @ … @ factors[0]`: the first factor meets the values first."""

    def __init__(self, factors: Sequence[Operator]) -> None:
        self.factors = list(factors)
        causal = all(factor.causal for factor in factors)
        super().__init__(*factors[0].shape[:3], causal=causal, mask=factors[0].mask)

    def block_footprint(self, rows: int, columns: int) -> int:
        return self.length**2

    def tensors(self) -> list[Tensor]:
        return [tensor for factor in self.factors for tensor in factor.tensors()]

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return type(self)([factor.map(change) for factor in self.factors])

    def _resized(self, batch: int, groups: int, mask: Tensor | None) -> Self:
        for factor in self.factors:
            factor._resized(batch, groups, mask)
        return super()._resized(batch, groups, mask)

    def _block(self, rows: slice, columns: slice) -> Tensor:
        first, *middle, last = self.factors
        block = first.block(slice(None), columns)
        for factor in middle:
            block = factor.dense() @ block
        return last.block(rows, slice(None)) @ block


class Group(NamedTuple):
    """The samples of a padded batch that share a length, from first real token to last."""

    samples: Tensor  # (b,)
    positions: Tensor  # (b, length)

    def take(self, padded: Tensor) -> Tensor:
        """(B, L, ...) -> (b, length, ...)"""
        return padded[self.samples[:, None], self.positions]


class Ragged(Operator):
    """One operator for each length in a padded batch. Rows that are all padding are in no group."""

    def __init__(self, parts: Sequence[tuple[Group, Operator]], *, mask: Tensor) -> None:
        self.parts = list(parts)
        super().__init__(len(mask), parts[0][1].groups, mask.shape[1], causal=False, mask=mask)

    def sample(self, index: int) -> tuple[Operator, int]:
        for group, operator in self.parts:
            if index in (samples := group.samples.tolist()):
                row = samples.index(index)
                return operator.sample(row)[0], int(group.positions[row, 0])
        raise IndexError(f"Sample {index} is all padding.")

    def tensors(self) -> list[Tensor]:
        return [tensor for _, operator in self.parts for tensor in operator.tensors()]

    def _block(self, rows: slice, columns: slice) -> Tensor:
        blocks: dict[int, Tensor] = {}
        for group, operator in self.parts:
            starts = group.positions[:, 0].tolist()
            for start in set(starts):
                (i, row_padding), (j, column_padding) = (_overlap(s, start, operator.length) for s in (rows, columns))
                padded = F.pad(operator.block(i, j), (*column_padding, *row_padding))
                blocks |= {int(group.samples[n]): padded[n] for n, own in enumerate(starts) if own == start}
        zero = torch.zeros_like(next(iter(blocks.values())))
        return torch.stack([blocks.get(sample, zero) for sample in range(self.batch)])


def group_by_length(mask: Tensor) -> list[Group]:
    """There is always a group: a batch that is all padding counts as whole rows."""
    starts, ends = spans(mask)
    lengths = ends - starts if mask.any() else torch.full_like(starts, mask.shape[1])
    groups = []
    for length in lengths[lengths > 0].unique().tolist():
        samples = (lengths == length).nonzero()[:, 0]
        groups.append(Group(samples, starts[samples, None] + torch.arange(length, device=mask.device)))
    return groups


def spans(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's first real position and the one past its last. Both are 0 where all is padding."""
    starts = mask.int().argmax(1)
    return starts, torch.where(mask.any(1), mask.shape[1] - mask.flip(1).int().argmax(1), 0)


def _overlap(wanted: slice, start: int, length: int) -> tuple[slice, tuple[int, int]]:
    """The part of `wanted` inside a sample, in the sample's own positions, and the padding around it."""
    low, high = (min(max(bound - start, 0), length) for bound in (wanted.start, wanted.stop))
    before = min(max(start - wanted.start, 0), wanted.stop - wanted.start)
    return slice(low, high), (before, wanted.stop - wanted.start - before - (high - low))

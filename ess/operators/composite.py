"""Compose operators from other operators."""

from collections.abc import Callable, Sequence
from typing import Self

from torch import Tensor

from ess.operators.base import Operator


class Product(Operator):
    """A Product is `factors[-1] @ … @ factors[0]`, so the first factor is applied to the values first."""

    def __init__(self, factors: Sequence[Operator]) -> None:
        self.factors, self.kind = list(factors), factors[0].kind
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

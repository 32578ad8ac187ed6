"""Cuts. The cut `i` lies between positions `i - 1` and `i`, and its block is all that crosses it:

forward:  T[i:, :i]        backward:  T[:i, i:]
"""

import operator
from collections.abc import Iterable

import torch
from torch import Tensor

from ess.errors import AuditError
from ess.operators import Operator
from ess.operators.base import Direction
from ess.operators.ragged import spans

Cuts = int | Iterable[int] | Tensor | None


def checked_cuts(cuts: Cuts, length: int) -> list[int]:
    if cuts is None:
        return list(range(1, length))
    listed = cuts.tolist() if isinstance(cuts, Tensor) else cuts
    try:
        numbers = [operator.index(cut) for cut in (listed if isinstance(listed, Iterable) else [listed])]
    except TypeError:
        raise AuditError(f"Cuts are whole positions, not {cuts!r}.") from None
    for cut in numbers:
        if not 1 <= cut < length:
            raise AuditError(f"The cut {cut} is out of range: at length {length}, cuts run from 1 to {length - 1}.")
    return numbers


def real_span(op: Operator) -> tuple[int, int]:
    """The first real position of any sample, and the one past the last."""
    if op.mask is None:
        return 0, op.length
    starts, ends = spans(op.mask[op.mask.any(1)])
    return int(starts.min()), int(ends.max())


def even_cuts(count: int, start: int, end: int) -> list[int]:
    """At most `count` cuts between the positions `start` and `end`, at the middles of equal stretches.

    The stretches' own ends would leave out both ends of the sequence, where ESS is low, and overstate its mean.
    """
    cuts = range(start + 1, end)
    return list(cuts) if count >= len(cuts) else [cuts[len(cuts) * (2 * k + 1) // (2 * count)] for k in range(count)]


def crossing(length: int, cut: int, direction: Direction, reach: int | None = None) -> tuple[slice, slice]:
    """The rows and columns of a cut's block, no further than `reach` from it."""
    reach = length if reach is None else max(reach, 1)
    before, after = slice(max(cut - reach, 0), cut), slice(cut, min(cut + reach, length))
    return (after, before) if direction == "forward" else (before, after)


def tokens_around(op: Operator, cuts: list[int]) -> tuple[Tensor, Tensor]:
    """The real tokens before and after each cut, both (B, cuts), on the CPU."""
    real = torch.ones(op.batch, op.length, dtype=torch.bool) if op.mask is None else op.mask.cpu()
    before = real.cumsum(1)[:, [cut - 1 for cut in cuts]]
    return before, real.sum(1, keepdim=True) - before


def limits(op: Operator, cuts: list[int], direction: Direction, window: int | None = None) -> tuple[Tensor, Tensor]:
    """The TSS, and the ceiling that no ESS can pass. Both are (B, cuts), and NaN outside a sample."""
    before, after = tokens_around(op, cuts)
    tss = op.theoretical_state(before if direction == "forward" else after)
    if op.causal and direction == "backward":
        tss = torch.zeros_like(tss)
    ceiling = torch.minimum(tss, torch.minimum(before, after)).clamp(max=window or op.length)
    outside = (before == 0) | (after == 0)
    return tss.double().masked_fill(outside, torch.nan), ceiling.double().masked_fill(outside, torch.nan)

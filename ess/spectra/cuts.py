"""Choose and check cuts. The cut `i` lies between positions `i - 1` and `i`, and its block is all that crosses it:

forward:  T[i:, :i]        backward:  T[:i, i:]
"""

import operator
import random
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from ess.errors import AuditError
from ess.operators import Operator, Softmax
from ess.operators.base import Direction
from ess.operators.ragged import spans

Cuts = int | Iterable[int] | Tensor | None
CutTable = list[int] | list[list[int]]  # the same for all samples, or a row for each. 0 is no cut


def checked_cuts(cuts: Cuts, length: int) -> list[int]:
    if cuts is None:
        return list(range(1, length))
    listed = cuts.tolist() if isinstance(cuts, Tensor) else cuts
    try:
        numbers = [operator.index(cut) for cut in (listed if isinstance(listed, Iterable) else [listed])]
    except TypeError:
        raise AuditError(f"cuts must be whole positions, such as [64, 128], not {cuts!r}.") from None
    for cut in numbers:
        if not 1 <= cut < length:
            raise AuditError(f"The cut {cut} is out of range: at length {length}, cuts run from 1 to {length - 1}.")
    return numbers


def distinct_cuts(cuts: Cuts, length: int) -> list[int]:
    """Return the cuts that an audit was asked for, in order and each once."""
    if not (distinct := sorted(set(checked_cuts(cuts, length)))):
        raise AuditError("cuts needs at least one position.")
    return distinct


def real_spans(op: Operator) -> list[tuple[int, int]]:
    """Return each sample's first real position, and the one past its last."""
    if op.mask is None:
        return [(0, op.length)] * op.batch
    starts, ends = spans(op.mask)
    return list(zip(starts.tolist(), ends.tolist(), strict=True))


def sampled_cuts(count: int, spans: list[tuple[int, int]], seed: int) -> list[list[int]]:
    """Draw `count` evenly spaced cuts within each span, from a random offset, so that every cut is equally likely.

    The spans' offsets interleave, so that together they make a finer grid. A span with fewer cuts is padded with 0.
    """
    draw, inside = random.Random(seed), [n for n, (start, end) in enumerate(spans) if end - start > 1]
    shift, table = draw.random(), [[0] * count for _ in spans]
    for rank, sample in enumerate(draw.sample(inside, len(inside))):
        cuts, offset = range(spans[sample][0] + 1, spans[sample][1]), (rank + shift) / len(inside)
        own = list(cuts) if len(cuts) <= count else [cuts[int((k + offset) * len(cuts) / count)] for k in range(count)]
        table[sample][: len(own)] = own
    return table


def middle_cuts(count: int, start: int, end: int) -> list[int]:
    """Return at most `count` cuts at the middles of equal stretches, which is where `sampled_cuts` lie on average."""
    cuts = range(start + 1, end)
    return list(cuts) if count >= len(cuts) else [cuts[len(cuts) * (2 * k + 1) // (2 * count)] for k in range(count)]


def crossing(end: int, cut: int, direction: Direction, reach: int | None = None, start: int = 0) -> tuple[slice, slice]:
    """Return the rows and columns of a cut's block, between `start` and `end` and within `reach` of the cut."""
    reach = end if reach is None else max(reach, 1)
    before, after = slice(max(cut - reach, start), cut), slice(cut, min(cut + reach, end))
    return (after, before) if direction == "forward" else (before, after)


def as_table(op: Operator, cuts: CutTable) -> Tensor:
    """Return the cuts as a tensor with a row for each sample, (B, cuts)."""
    return torch.tensor(cuts, dtype=torch.int64).expand(op.batch, -1)


def tokens_around(op: Operator, cuts: CutTable) -> tuple[Tensor, Tensor]:
    """Count the real tokens before and after each cut. Both counts are (B, cuts), on the CPU."""
    real = torch.ones(op.batch, op.length, dtype=torch.bool) if op.mask is None else op.mask.cpu()
    before = F.pad(real.cumsum(1), (1, 0)).gather(1, as_table(op, cuts))
    return before, real.sum(1, keepdim=True) - before


def limits(op: Operator, cuts: CutTable, direction: Direction, window: int | None = None) -> tuple[Tensor, Tensor]:
    """Return the TSS, and the ceiling that no ESS can pass. Both are (B, cuts), and NaN outside a sample."""
    before, after = tokens_around(op, cuts)
    tss = op.theoretical_state(as_table(op, cuts), before if direction == "forward" else after, direction)
    if op.causal and direction == "backward":
        tss = torch.zeros_like(tss)
    ceiling = torch.minimum(tss, torch.minimum(before, after)).clamp(max=window or op.length)
    outside = (before == 0) | (after == 0)
    return tss.double().masked_fill(outside, torch.nan), ceiling.double().masked_fill(outside, torch.nan)


def fixed_state(op: Operator) -> int | None:
    """Return the TSS that a longer input would not raise, or None if these inputs show no such limit."""
    if op.state_size is not None:
        return op.state_size
    if isinstance(op, Softmax):  # it knows its window, however long the inputs are
        return op.reach
    longest = max(end - start for start, end in real_spans(op))
    return op.reach if op.reach is not None and op.reach < longest - 1 else None

"""A recurrence's blocks as N × N factors, in time linear in the length.

The block at a cut is `O Z`: Z takes past inputs to the state, and O takes the state to later outputs.
With `Zᵀ = Q R_Z` and `O = Q' R_O`, its singular values are those of `R_O R_Zᵀ`. Each triangular factor
follows from the one at the cut before, by one small QR. Decays are sums of logarithms, never differences.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ess.operators import Recurrence
from ess.operators.base import Direction
from ess.operators.recurrence import sum_after


def state_factors(op: Recurrence, cuts: list[int], direction: Direction) -> tuple[list[Tensor], list[Tensor]]:
    """`R_Z` and `R_O` at each cut, both (G, N, N), for an operator of one sample."""
    query, key, log_decay = (factor[0].expand(op.groups, -1, op.state_size) for factor in op.factors())
    if direction == "backward":
        query, key, log_decay = query.flip(1), key.flip(1), log_decay.flip(1)
        cuts = [op.length - cut for cut in cuts]
        key = torch.zeros_like(key) if op.causal else key
    # Read from the end, O is a Z whose rows have met their own position's decay already.
    from_end = (query * log_decay.exp()).flip(1), log_decay.flip(1), [op.length - cut for cut in cuts]
    return _triangular_factors(key, log_decay, cuts), _triangular_factors(*from_end)


def _triangular_factors(rows: Tensor, log_decay: Tensor, cuts: list[int]) -> list[Tensor]:
    """For each cut, R of the matrix whose row `j < cut` is `rows[j]` decayed over `j < t < cut`."""
    size, last = rows.shape[-1], max(cuts)
    longest = -(-last // len(cuts))  # extra stops keep the padding of uneven stretches below double
    stops = sorted({*cuts, *range(longest, last, longest)})
    ends = torch.tensor(stops, device=rows.device)[:, None]
    positions = ends - longest + torch.arange(longest, device=rows.device)  # (stretches, longest)
    in_stretch = (positions >= F.pad(ends, (0, 0, 1, -1)))[..., None]
    rows, log_decay = (torch.where(in_stretch, t[:, positions.clamp(min=0)], 0) for t in (rows, log_decay))

    written = rows * sum_after(log_decay).exp()  # (G, stretches, longest, N)
    decays = log_decay.sum(2, keepdim=True).exp()
    factor, factors = rows.new_zeros(len(rows), size, size), {}
    for stop, new_rows, decay in zip(stops, written.unbind(1), decays.unbind(1), strict=True):
        factor = factors[stop] = torch.linalg.qr(torch.cat([factor * decay, new_rows], dim=1), mode="r").R
    return [factors[cut] for cut in cuts]

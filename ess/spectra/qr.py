"""Reduce a recurrence's blocks to N × N factors, in time linear in the length.

The block at a cut is `O Z`: Z takes past inputs to the state, and O takes the state to later outputs.
With `Zᵀ = Q R_Z` and `O = Q' R_O`, its singular values are those of `R_O R_Zᵀ`. Each triangular factor
follows from the one at the cut before, by one small QR. No transition is ever inverted.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ess.operators import StateSpace
from ess.operators.base import Direction
from ess.operators.transitions import Transition

MAX_STRETCH = 64  # positions, which a matrix transition takes one after the other
STRETCHES_AT_ONCE = 128  # more would leave the cache


def state_factors(op: StateSpace, cuts: list[int], direction: Direction) -> tuple[list[Tensor], list[Tensor]]:
    """Return `R_Z` and `R_O` at each cut, both (G, N, N), for an operator of one sample."""
    system = op.system()
    if direction == "backward":
        system, cuts = system.flipped(), [op.length - cut for cut in cuts]
    write = torch.zeros_like(system.write) if direction == "backward" and op.causal else system.write
    # Read from the end, O is a Z with transposed transitions, whose rows have met their own position's already.
    read, _, transition = system.flipped()
    transition = transition.transposed()
    read = transition.apply(read[..., None])[..., 0]
    sides = (write, system.transition, cuts), (read, transition, [op.length - cut for cut in cuts])
    state, readout = (_triangular_factors(op, *side) for side in sides)
    return state, readout


def _triangular_factors(op: StateSpace, rows: Tensor, transition: Transition, cuts: list[int]) -> list[Tensor]:
    """Return each cut's QR factor R, of the matrix whose row `j < cut` is `rows[j]` after transitions `j < t < cut`."""
    last = max(cuts)
    longest = -(-last // len(cuts))  # extra stops keep the padding of uneven stretches below double
    longest = longest if op.is_diagonal else min(longest, MAX_STRETCH)
    stops = sorted({*cuts, *range(longest, last, longest)})
    ends = torch.tensor(stops, device=rows.device)[:, None]
    positions = ends - longest + torch.arange(longest, device=rows.device)  # (stretches, longest)
    in_stretch, positions = positions >= F.pad(ends, (0, 0, 1, -1)), positions.clamp(min=0)
    factor, factors = rows.new_zeros(1, op.groups, op.state_size, op.state_size), {}
    for first in range(0, len(stops), STRETCHES_AT_ONCE):
        some = slice(first, first + STRETCHES_AT_ONCE)
        written, products = _over_stretches(
            rows.expand(1, op.groups, -1, -1), transition, positions[some], in_stretch[some]
        )
        for number, stop in enumerate(stops[some]):
            stacked = torch.cat([products.at(number).apply(factor.mT).mT, written[:, :, number]], dim=2)
            factor = torch.linalg.qr(stacked, mode="r").R
            factors[stop] = factor[0]
    return [factors[cut] for cut in cuts]


def _over_stretches(
    rows: Tensor, transition: Transition, positions: Tensor, is_real: Tensor
) -> tuple[Tensor, Transition]:
    rows = torch.where(is_real[..., None], rows[:, :, positions], 0)
    return transition.map(lambda tensor: tensor[:, :, positions]).over_stretches(rows, is_real)

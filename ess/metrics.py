"""Compute the exact metrics of one operator.

Each takes an operator and gives (B, G, cuts), or takes a (..., L, L) tensor and gives (..., cuts), in
float64. `cuts` are positions from 1 to L - 1, all by default. A cut outside a sample gives NaN.
`memory` is a budget in bytes; work that cannot stay within it is refused.
"""

import sys
from collections.abc import Callable
from typing import get_args

import torch
from torch import Tensor

from ess.errors import AuditError
from ess.operators import Dense, Operator, StateSpace
from ess.operators.base import Direction
from ess.spectra.cuts import Cuts, checked_cuts, limits
from ess.spectra.exact import MEMORY, Spectra, entropy_count, exact_spectra, tolerance_count


def entropy_ess(
    op: Operator | Tensor, *, cuts: Cuts = None, direction: Direction = "forward", memory: int = MEMORY
) -> Tensor:
    """Return the entropy-ESS at each cut, which does not depend on the operator's scale.

    It is `exp(-Σ p ln p)`, where `p` holds the singular values of the block that crosses the cut, divided by their sum.
    """
    return _per_cut(op, cuts, direction, memory, lambda spectra: entropy_count(spectra.values))


def tolerance_ess(
    op: Operator | Tensor,
    *,
    tol: float = 1e-3,
    relative: bool = False,
    cuts: Cuts = None,
    direction: Direction = "forward",
    memory: int = MEMORY,
) -> Tensor:
    """Count the singular values of each cut's block that exceed `tol`, or `tol` times the largest if `relative`."""
    check_tolerance(tol)
    return _per_cut(op, cuts, direction, memory, lambda spectra: tolerance_count(spectra.values, tol, relative))


def causal_ess(
    op: StateSpace,
    *,
    tol: float | None = None,
    relative: bool = False,
    cuts: Cuts = None,
    direction: Direction = "forward",
    memory: int = MEMORY,
) -> Tensor:
    """Measure how much a recurrence's state holds at each cut, whether or not it is ever read.

    The count is by entropy, or by the tolerance `tol` if that is given.
    """
    if not isinstance(as_operator(op), StateSpace):
        raise AuditError(
            f"Causal ESS needs the state of a Recurrence or a StateSpace, which a {type(op).__name__} lacks."
        )
    if tol is not None:
        check_tolerance(tol)

    def count(spectra: Spectra) -> Tensor:
        assert spectra.state_values is not None
        values = spectra.state_values
        return entropy_count(values) if tol is None else tolerance_count(values, tol, relative)

    return _per_cut(op, cuts, direction, memory, count, with_state=True)


def tss(op: Operator | Tensor, *, cuts: Cuts = None, direction: Direction = "forward") -> Tensor:
    """Return the theoretical state-size at each cut: N for a recurrence, and otherwise the tokens within reach."""
    operator = as_operator(op)
    check_direction(direction)
    sizes = limits(operator, checked_cuts(cuts, operator.length), direction)[0]
    return _shaped_like(op, sizes[:, None].repeat(1, operator.groups, 1))


def as_operator(op: Operator | Tensor) -> Operator:
    """Return `op` as an Operator, with a plain tensor wrapped in `Dense`.

    A user's recurrence that builds its own matrix becomes that matrix, since its factors may not describe it.
    """
    if isinstance(op, StateSpace):
        methods = (getattr(type(op), name) for name in ("dense", "block", "_block"))
        if not all(method.__module__.startswith("ess.") for method in methods):
            return Dense(op.dense(), state_size=op.state_size, mask=op.mask)
    if isinstance(op, Operator):
        return op
    if not isinstance(op, Tensor) or op.ndim < 2 or op.shape[-1] != op.shape[-2]:
        got = tuple(op.shape) if isinstance(op, Tensor) else type(op).__name__
        raise AuditError(f"Expected an operator or a (..., L, L) tensor, not {got}.")
    return Dense(op.flatten(0, -4) if op.ndim > 4 else op)


def check_tolerance(tol: float) -> None:
    if not 0 <= tol < torch.inf:
        raise AuditError(f"tol must be a finite number of at least 0, not {tol}.")


def _per_cut(
    op: Operator | Tensor,
    cuts: Cuts,
    direction: Direction,
    memory: int,
    count: Callable[[Spectra], Tensor],
    with_state: bool = False,
) -> Tensor:
    operator = as_operator(op)
    check_direction(direction)
    positions, channels = checked_cuts(cuts, operator.length), list(range(operator.groups))
    result = torch.full((operator.batch, operator.groups, len(positions)), torch.nan, dtype=torch.float64)
    for found in exact_spectra(
        operator, positions, direction, channels=channels, memory=int(min(memory, sys.maxsize)), with_state=with_state
    ):
        result[found.sample, found.channels, found.cuts] = count(found).cpu()
    return _shaped_like(op, result)


def _shaped_like(op: Operator | Tensor, result: Tensor) -> Tensor:
    result = result.to("cpu" if op.device.type == "mps" else op.device)
    return result.reshape(*op.shape[:-2], result.shape[-1])


def check_direction(direction: str) -> None:
    if direction not in get_args(Direction):
        raise AuditError(f"direction must be 'forward' or 'backward', not {direction!r}.")

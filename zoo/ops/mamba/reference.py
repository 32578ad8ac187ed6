"""Compute Mamba's scan one position at a time, and the softplus, skip term and gate around it."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.ops.loop import loop
from zoo.ops.precision import working_dtype


def by_steps(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
    state = u.new_zeros(u.shape[0], *A.shape) if state is None else state
    return loop(_step, state, [u, delta, B, C], [A], dim=1)


def _step(state: Tensor, u: Tensor, delta: Tensor, B: Tensor, C: Tensor, A: Tensor) -> tuple[Tensor, Tensor]:
    step = delta[..., None]  # (batch, E, 1)
    state = (step * A).exp() * state + (step * u[..., None]) @ B[:, None]
    return state, (state @ C[..., None])[..., 0]


def fused(
    scan: Callable[..., tuple[Tensor, Tensor]],
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    state: Tensor | None,
    *,
    softplus: bool,
    reverse: bool,
) -> tuple[Tensor, Tensor]:
    """Run `scan` with its softplus, skip term and gate, and return the output and the final state.

    With `reverse` the scan runs from the end, and reads only later positions.
    """
    given, dtype = u.dtype, working_dtype(u, delta, A, B, C)
    u, delta, A, B, C = (tensor.to(dtype) for tensor in (u, delta, A, B, C))
    state = None if state is None else state.to(dtype)
    if softplus:
        delta = F.softplus(delta)
    if reverse:
        y, state = scan(u.flip(1), delta.flip(1), A, B.flip(1), C.flip(1), state)
        y = y.flip(1) - (B * C).sum(-1, keepdim=True) * delta * u
    else:
        y, state = scan(u, delta, A, B, C, state)
    if D is not None:
        y = torch.addcmul(y, D.to(dtype), u)
    return (y if z is None else y * F.silu(z)).to(given), state

"""Compute GLA's scan one position at a time, as the reference for the fast backends."""

import torch
from torch import Tensor

from zoo.ops.loop import loop
from zoo.ops.precision import working_dtype


def recurrent_gla(
    v: Tensor, q: Tensor, k: Tensor, g: Tensor, state: Tensor | None, *, min_g: float | None = None
) -> tuple[Tensor, Tensor]:
    dtype = working_dtype(q, k, v, g)
    return loop(_step, first_state(state, k, v, dtype), [tensor.to(dtype) for tensor in (q, k, v, g)], dim=2)


def first_state(state: Tensor | None, k: Tensor, v: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the given state, or else zeros, (B, H, N, P)."""
    return v.new_zeros(*v.shape[:2], k.shape[3], v.shape[3], dtype=dtype) if state is None else state


def _step(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    state = g[..., None].exp() * state + k[..., None] * v[..., None, :]  # (B, H, N, P)
    return state, (q[..., None] * state).sum(-2)

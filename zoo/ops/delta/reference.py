"""Compute the delta rule one position at a time, as the reference for the fast backends."""

from torch import Tensor

from zoo.ops.gla.reference import first_state
from zoo.ops.loop import loop
from zoo.ops.precision import working_dtype


def recurrent_delta_rule(
    v: Tensor, q: Tensor, k: Tensor, beta: Tensor, g: Tensor, state: Tensor | None, *, min_g: float | None = None
) -> tuple[Tensor, Tensor]:
    dtype = working_dtype(q, k, v, g)
    return loop(_step, first_state(state, k, v, dtype), [tensor.to(dtype) for tensor in (q, k, v, beta, g)], dim=2)


def _step(state: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    key, state = k[..., None], g[..., None].exp() * state
    error = v[..., None, :] - (key * state).sum(-2, keepdim=True)  # (B, H, 1, P)
    state = state + beta[..., None] * key * error
    return state, (q[..., None] * state).sum(-2)

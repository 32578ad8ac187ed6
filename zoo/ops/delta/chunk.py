"""Compute the delta rule in torch, with a triangular solve inside each chunk and one state between chunks.

Position i adds `k_i u_iᵀ` to the state, where `u_i` is β_i times the error of what the state holds under `k_i`. With
`S` the state before a chunk, and products of keys decayed over the positions between them:

    (I + β strictly_lower(K Kᵀ)) U = β (V − K S)
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.ops.dispatch.op import Outputs
from zoo.ops.gla.chunk import bounded_block, decays_between
from zoo.ops.launching import cdiv
from zoo.ops.precision import working_dtype

CHUNK = 32


def scan(
    v: Tensor, q: Tensor, k: Tensor, beta: Tensor, g: Tensor, state: Tensor | None, *, min_g: float | None
) -> Outputs:
    length, dtype, chunk = v.shape[-2], working_dtype(q, k, v, g), CHUNK
    if g.shape[-1] > 1:
        g, chunk = bounded_block(g, min_g, chunk, dtype)
    chunk = cdiv(length, cdiv(length, chunk))
    q, k, v, beta, g = (  # (B, H, chunks, chunk, ·)
        F.pad(tensor.to(dtype), (0, 0, 0, -length % chunk)).unflatten(2, (-1, chunk)) for tensor in (q, k, v, beta, g)
    )
    qk, kk, k_to_end = _decayed_products(q, k, g)
    since_start = g.cumsum(-2).exp()
    solved = torch.linalg.solve_triangular(
        (beta * kk).tril(-1),
        beta * torch.cat([v, (k * since_start).expand(*v.shape[:-1], -1)], dim=-1),
        upper=False,
        unitriangular=True,
    )
    from_values, from_state = solved.split([v.shape[-1], k.shape[-1]], dim=-1)  # U = from_values − from_state S

    identity = torch.eye(k.shape[-1], dtype=dtype, device=v.device)
    transitions = since_start[..., -1, :, None] * identity - k_to_end.mT @ from_state  # (B, H, chunks, N, N)
    written = k_to_end.mT @ from_values
    states = [torch.zeros_like(written[:, :, 0]) if state is None else state.to(dtype)]
    for transition, own in zip(transitions.unbind(2), written.unbind(2), strict=True):
        states.append(transition @ states[-1] + own)
    before = torch.stack(states[:-1], dim=2)
    y = (q * since_start) @ before + qk.tril() @ (from_values - from_state @ before)
    return y.flatten(2, 3)[:, :, :length], states[-1]


def _decayed_products(q: Tensor, k: Tensor, g: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return `q_i · k_j` and `k_i · k_j`, decayed from j to i ≥ j, and each key decayed to its chunk's end."""
    if g.shape[-1] == 1:
        between = decays_between(g)
        return q @ k.mT * between, k @ k.mT * between, k * between[..., -1, :, None]
    sums = g.cumsum(-2)
    from_middle = sums - sums[..., (g.shape[-2] - 1) // 2, None, :]
    rising, earlier = from_middle.exp(), k * (-from_middle).exp()
    # Above the diagonal the products may overflow.
    return ((q * rising) @ earlier.mT).tril(), ((k * rising) @ earlier.mT).tril(), k * (sums[..., -1:, :] - sums).exp()

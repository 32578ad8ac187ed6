"""Compute attention for an export to ONNX, a block of queries at a time, so that memory is linear in the length."""

import torch
from torch import Tensor

from zoo.ops.attention.sdpa import is_in_reach
from zoo.ops.loop import loop

BLOCK = 64  # queries
NO_WINDOW = 2**31


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *, causal: bool, window: int | None) -> Tensor:
    """Return the values, mixed by softmax attention. The output at a masked query is arbitrary."""

    def step(
        state: Tensor, rows: Tensor, q: Tensor, k: Tensor, v: Tensor, t: Tensor, real: Tensor
    ) -> tuple[Tensor, Tensor]:
        is_seen = is_in_reach(rows[:, None] - t, causal, window or NO_WINDOW) & real  # (B, 1, BLOCK, L)
        scores = torch.where(is_seen, q.index_select(2, rows) @ k, torch.finfo(q.dtype).min)
        return state, scores.softmax(-1) @ v

    length = q.shape[2]
    t = torch.arange(length, device=q.device)
    # A spare block keeps the trace from taking the number of blocks for 1.
    starts = torch.arange(0, length + BLOCK, BLOCK, device=q.device)
    rows = (starts[:, None] + torch.arange(BLOCK, device=q.device)).clamp(max=length - 1)
    real = (t >= 0)[None] if mask is None else mask
    shared = [q * q.shape[3] ** -0.5, k.mT, v, t, real[:, None, None]]
    y, _ = loop(step, q.new_zeros(1), [rows], shared, dim=0)  # (blocks, B, H, BLOCK, P)
    return y.movedim(0, 2).flatten(2, 3).index_select(2, t)

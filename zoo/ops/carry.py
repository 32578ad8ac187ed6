"""Solve the first-order recurrence `s_t = decay_t ⊙ s_{t-1} + x_t` along the first axis, for the scans to build on."""

from typing import Any

import torch
from torch import Tensor

# torch splits a step wider than this between CPU threads, and then a plain loop does the least work.
WIDE_STEP = 2**15


def carry_(x: Tensor, decay: Tensor, *, reverse: bool = False) -> Tensor:
    """Turn `x` (T, ...) into the states, in place. `decay[t]` joins steps t and t + 1: it has T - 1 rows."""
    steps = len(x)
    if steps <= 4 or (x.device.type == "cpu" and x[0].numel() > WIDE_STEP):
        states = x.unbind()
        links = list(zip(states[:-1], decay.unbind(), states[1:], strict=True))
        if reverse:
            links = [link[::-1] for link in reversed(links)]
        for source, factor, target in links:
            target.addcmul_(factor, source)
        return x

    # A parallel scan: fold each step into its neighbour, solve that half, and fill in the rest.
    def spread(first_source: int) -> None:
        first_link = (first_source + reverse) % 2
        earlier, later = x[first_link:-1:2], x[first_link + 1 :: 2]
        source, target = (later, earlier) if reverse else (earlier, later)
        target.addcmul_(decay[first_link::2], source)

    spread(0)
    carry_(x[1::2], decay[1:-1:2] * decay[2::2], reverse=reverse)
    spread(1)
    return x


def carry(x: Tensor, decay: Tensor) -> Tensor:
    """Return the states that `carry_` computes, in a new tensor and with gradients."""
    return _Carry.apply(x, decay, False)


class _Carry(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, decay: Tensor, reverse: bool) -> Tensor:
        states = carry_(x.clone(), decay, reverse=reverse)
        ctx.reverse = reverse
        ctx.save_for_backward(decay, states)
        return states

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        decay, states = ctx.saved_tensors
        dx = _Carry.apply(grad, decay, not ctx.reverse)
        ddecay = dx[:-1] * states[1:] if ctx.reverse else dx[1:] * states[:-1]
        return dx, ddecay.sum_to_size(decay.shape), None

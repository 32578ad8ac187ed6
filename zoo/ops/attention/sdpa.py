"""Run attention on torch's `scaled_dot_product_attention` (SDPA).

A mask on the keys travels as one more channel of the queries and keys, so SDPA keeps its flash kernel. A window runs as
blocks of queries that each meet only the keys in their reach.
"""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from zoo.ops.dispatch import hardware
from zoo.ops.dispatch.choice import is_traced, needs_reference
from zoo.ops.dispatch.passes import by_autograd
from zoo.ops.launching import next_power_of_2

HIDING = 2.0**14  # fits float16. Its square is subtracted from the score of a masked key
ALIGNMENT = 8  # of a head's channels, for flash kernels
MIN_BLOCK, MAX_BLOCK = 32, 512  # queries


def reference(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *, causal: bool, window: int | None = None
) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH):  # the only one with second and forward-mode derivatives
        return F.scaled_dot_product_attention(q, k, v, attn_mask=_whole_mask(q, k, mask, causal, window))


def padded(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, *, causal: bool) -> Tensor:
    with without_cudnn(q.device):
        y = fused(*with_mask_channel(q, k, v, mask), is_causal=causal, scale=q.shape[3] ** -0.5)
    return zero_masked(y[..., : q.shape[3]], mask)


def for_last_queries(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *, causal: bool, window: int | None
) -> Tensor:
    """Attend from the last few positions alone, as decoding does."""
    with without_cudnn(q.device):
        sees_all = q.shape[2] == 1 and mask is None and (window is None or window >= k.shape[2])
        return fused(q, k, v, attn_mask=None if sees_all else _whole_mask(q, k, mask, causal, window))


def without_cudnn(device: torch.device) -> AbstractContextManager[object]:
    """Return a context in which SDPA does not use cuDNN.

    cuDNN makes a plan for each new shape, and padded batches and decoding have hundreds of shapes.
    """
    if not hardware.is_cuda(device):
        return nullcontext()
    others = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    if not torch.compiler.is_compiling():  # what the user has turned off stays off
        cuda = torch.backends.cuda
        are_on = (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.math_sdp_enabled())
        others = [backend for backend, is_on in zip(others, are_on, strict=True) if is_on]
    return sdpa_kernel(others) if others else nullcontext()


def _whole_mask(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, window: int | None) -> Tensor:
    """Return which keys each query sees: (queries, keys), or with padding (B, 1, queries, keys)."""
    first = k.shape[2] - q.shape[2]
    attn_mask = _band(q.shape[2], k.shape[2], first, causal, window or k.shape[2], q.device)
    return attn_mask if mask is None else attn_mask & (mask[:, None, None, :] | ~mask[:, None, first:, None])


def fused(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """Run torch's fused attention, and give it second derivatives."""
    y = F.scaled_dot_product_attention(q, k, v, **options)
    if not y.requires_grad or is_traced(y) or needs_reference():
        return y
    return _TwiceDifferentiable.apply(y, options, q, k, v)


class _TwiceDifferentiable(torch.autograd.Function):
    """Pass `y` through. For second derivatives, the backward pass takes unfused attention, not the fused kernel."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, options: dict[str, Any], *inputs: Tensor) -> Tensor:
        ctx.options = options
        ctx.save_for_backward(*inputs)
        return y.detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():
            return dy, None, None, None, None
        q, k, v = inputs = [tensor.view_as(tensor) for tensor in ctx.saved_tensors]
        with sdpa_kernel(SDPBackend.MATH):
            y = F.scaled_dot_product_attention(q.to(dy.dtype), k.to(dy.dtype), v.to(dy.dtype), **ctx.options)
        return None, None, *by_autograd((y,), inputs, (dy,), create_graph=True)


def _band(queries: int, keys: int, first: int, causal: bool, window: int, device: torch.device) -> Tensor:
    """Return which keys each query sees, where the first query stands at key `first`."""
    lags = torch.arange(first, first + queries, device=device)[:, None] - torch.arange(keys, device=device)
    return is_in_reach(lags, causal, window)


def is_in_reach(lags: Tensor, causal: bool, window: int) -> Tensor:
    """Tell whether a query sees a key that lies `lags` positions before it."""
    return (lags < window) & (lags >= 0 if causal else lags > -window)


def with_mask_channel(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Add a channel that hides masked keys. A masked query sees them still, so no row of scores is all huge."""
    extra, real = ALIGNMENT - q.shape[3] % ALIGNMENT, mask[:, None, :, None].to(q.dtype).expand(-1, q.shape[1], -1, -1)
    q = torch.cat([q, F.pad(real * HIDING, (0, extra - 1))], dim=-1)
    k = torch.cat([k, F.pad((real - 1) * HIDING, (0, extra - 1))], dim=-1)
    return q, k, F.pad(v, (0, extra))


def by_blocks(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *, causal: bool, window: int) -> Tensor:
    batch, heads, length, width = q.shape
    block = min(max(next_power_of_2(window - 1), MIN_BLOCK), MAX_BLOCK)
    before = math.ceil((window - 1) / ALIGNMENT) * ALIGNMENT
    span, rest = before + block + (0 if causal else before), -length % block
    padding = (before, span - block - before + rest)

    # Queries, keys and mask are all padded to the keys' extent, where the mask hides what lies beyond the ends.
    real = F.pad(q.new_ones(1, length, dtype=torch.bool).expand(batch, -1) if mask is None else mask, padding)
    q, k, v = (F.pad(tensor, (0, 0, *padding)) for tensor in (q, k, v))
    q, k, v = with_mask_channel(q, k, v, real)
    q = q.flatten(0, 1)[:, before : before + length + rest].unflatten(1, (-1, block))  # (B · H, blocks, block, P)
    k, v = (tensor.flatten(0, 1).unfold(1, span, block).mT for tensor in (k, v))  # (B · H, blocks, span, P)
    attn_mask = _band(block, span, before, causal, window, q.device)
    with without_cudnn(q.device):
        y = fused(q, k, v, attn_mask=attn_mask, scale=width**-0.5)
    return zero_masked(y.reshape(batch, heads, length + rest, -1)[:, :, :length, :width], mask)


def zero_masked(y: Tensor, mask: Tensor | None) -> Tensor:
    """Zero the rows of masked queries. Backends differ in those rows, and a kernel's trial compares every row."""
    return y if mask is None else y * mask[:, None, :, None]

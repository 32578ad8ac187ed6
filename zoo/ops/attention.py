"""Softmax attention with padding and a window, which never builds L × L.

A mask on the keys travels as one more channel of the queries and keys, so SDPA keeps its flash kernel. A window runs on
torch's variable-length flash kernel, or as blocks of queries that each meet only the keys in their reach.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from zoo.ops.dispatch.backends import torch_backend
from zoo.ops.dispatch.choice import is_traced, needs_reference, run
from zoo.ops.dispatch.op import Backend, Call, Case, Op, flags
from zoo.ops.dispatch.passes import by_autograd
from zoo.ops.launching import next_power_of_2

HIDING = 2.0**14  # fits float16. Its square is taken from the score of a masked key
ALIGNMENT = 8  # of a head's channels, for flash kernels
MAX_FLASH_CHANNELS = 256
MIN_BLOCK, MAX_BLOCK = 32, 512  # queries
MAX_TRIAL_SCORES = 2**26


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool,
    window: int | None = None,
    mask: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """All are (B, H, L, P), and `mask` is (B, L). A position sees those less than `window` away.

    There may be fewer queries than keys. They are then the last positions.
    """
    count, length = q.shape[2], k.shape[2]
    if count < length:
        if count <= MAX_BLOCK:
            return _sdpa(q, k, v, attn_mask=_whole_mask(q, k, mask, causal, window))
        q = F.pad(q, (0, 0, length - count, 0))
        return attend(q, k, v, causal=causal, window=window, mask=mask, backend=backend)[:, :, -count:]
    if backend == "reference" or needs_reference():
        return _reference(q, k, v, mask, causal=causal, window=window)
    if window is not None and (torch.compiler.is_exporting() or window < length):  # an export serves every length
        # Its kernel is torch's and not Triton's, so that name asks for none.
        backend = "auto" if backend == "triton" else backend
        return run(WINDOW, backend, q=q, k=k, v=v, mask=mask, causal=causal, window=window)[0]
    width = q.shape[3]
    if mask is not None:
        q, k, v = _with_mask_channel(q, k, v, mask)
    y = _sdpa(q, k, v, is_causal=causal, scale=width**-0.5)
    return y if mask is None else y[..., :width]


def _reference(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *, causal: bool, window: int | None) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH):  # the only one with second and forward-mode derivatives
        return F.scaled_dot_product_attention(q, k, v, attn_mask=_whole_mask(q, k, mask, causal, window))


def _whole_mask(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, window: int | None) -> Tensor:
    """(queries, keys), or with padding (B, 1, queries, keys)."""
    first = k.shape[2] - q.shape[2]
    attn_mask = _band(q.shape[2], k.shape[2], first, causal, window or k.shape[2], q.device)
    return attn_mask if mask is None else attn_mask & (mask[:, None, None, :] | ~mask[:, None, first:, None])


def _sdpa(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """Torch's fused attention, with second derivatives."""
    y = F.scaled_dot_product_attention(q, k, v, **options)
    if not y.requires_grad or is_traced(y) or needs_reference():
        return y
    return _TwiceDifferentiable.apply(y, options, q, k, v)


class _TwiceDifferentiable(torch.autograd.Function):
    """Passes `y` through. A gradient that needs a graph goes around the fused kernel, by the unfused form."""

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
    """Which keys each query sees, where the first query stands at key `first`."""
    lags = torch.arange(first, first + queries, device=device)[:, None] - torch.arange(keys, device=device)
    return (lags < window) & (lags >= 0 if causal else lags > -window)


def _with_mask_channel(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A masked query sees masked keys too, so that no row of scores is all huge."""
    extra, real = ALIGNMENT - q.shape[3] % ALIGNMENT, mask[:, None, :, None].to(q.dtype).expand(-1, q.shape[1], -1, -1)
    q = torch.cat([q, F.pad(real * HIDING, (0, extra - 1))], dim=-1)
    k = torch.cat([k, F.pad((real - 1) * HIDING, (0, extra - 1))], dim=-1)
    return q, k, F.pad(v, (0, extra))


def _by_blocks(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *, causal: bool, window: int) -> Tensor:
    batch, heads, length, width = q.shape
    block = min(max(next_power_of_2(window - 1), MIN_BLOCK), MAX_BLOCK)
    before = math.ceil((window - 1) / ALIGNMENT) * ALIGNMENT
    span, rest = before + block + (0 if causal else before), -length % block
    padding = (before, span - block - before + rest)

    # Queries, keys and mask are all padded to the keys' extent, where the mask hides what lies beyond the ends.
    real = F.pad(q.new_ones(1, length, dtype=torch.bool).expand(batch, -1) if mask is None else mask, padding)
    q, k, v = (F.pad(tensor, (0, 0, *padding)) for tensor in (q, k, v))
    q, k, v = _with_mask_channel(q, k, v, real)
    q = q.flatten(0, 1)[:, before : before + length + rest].unflatten(1, (-1, block))  # (B · H, blocks, block, P)
    k, v = (tensor.flatten(0, 1).unfold(1, span, block).mT for tensor in (k, v))  # (B · H, blocks, span, P)
    attn_mask = _band(block, span, before, causal, window, q.device)
    y = _sdpa(q, k, v, attn_mask=attn_mask, scale=width**-0.5)
    return _zero_masked(y.reshape(batch, heads, length + rest, -1)[:, :, :length, :width], mask)


def _by_flash(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *, causal: bool, window: int) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    batch, _, length, width = q.shape
    if mask is not None:
        q, k, v = _with_mask_channel(q, k, v, mask)
    q, k, v = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (q, k, v))  # (B · L, H, P)
    starts = torch.arange(batch + 1, dtype=torch.int32, device=q.device) * length
    reach = (window - 1, 0 if causal else window - 1)
    y = varlen_attn(q, k, v, starts, starts, length, length, scale=width**-0.5, window_size=reach)
    assert isinstance(y, Tensor)
    return _zero_masked(y.unflatten(0, (batch, length)).transpose(1, 2)[..., :width], mask)


def _zero_masked(y: Tensor, mask: Tensor | None) -> Tensor:
    """The forms differ in what a masked query sees, and a trial compares every row."""
    return y if mask is None else y * mask[:, None, :, None]


def _shortened(call: Call) -> Call:
    """In float64, SDPA builds the scores of every block, so a trial takes only as many positions as that allows."""
    q, mask, window = call["q"], call["mask"], call["window"]
    positions = max(MAX_TRIAL_SCORES // (3 * window * q.shape[1]), 2 * window)
    samples = max(positions // q.shape[2], 1)
    shortened = {name: call[name][:samples, :, :positions] for name in ("q", "k", "v")}
    return call.replace(**shortened, mask=None if mask is None else mask[:samples, :positions])


def _why_no_flash(call: Call) -> str | None:
    q = call["q"]
    channels = q.shape[3] if call["mask"] is None else (q.shape[3] // ALIGNMENT + 1) * ALIGNMENT
    if not q.is_cuda or q.element_size() > 2 or channels % ALIGNMENT or channels > MAX_FLASH_CHANNELS:
        return f"it needs a GPU, half precision, and heads of up to {MAX_FLASH_CHANNELS} channels in eights"
    return None


def _case(call: Call) -> Case:
    _, heads, length, width = call["q"].shape
    words = [f"window={call['window']}", f"{heads}-heads", *flags(causal=call["causal"], masked=call["mask"])]
    return Case(" ".join(words), heads * width, length)


WINDOW = Op(
    "window_attention",
    inputs=("q", "k", "v", "mask"),
    reference=_reference,
    backends=(
        Backend("triton", lambda call: _by_flash, _why_no_flash, devices=("cuda",), needs_trial=True),
        torch_backend(_by_blocks),
    ),
    empty_outputs=lambda call: (call["q"].new_empty(call["q"].shape),),
    is_traceable=True,
    has_free_length=False,
    case=_case,
    per_sample=("q", "k", "v", "mask"),
    make_valid=_shortened,
)

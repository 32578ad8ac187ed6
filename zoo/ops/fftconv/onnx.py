"""Compute long convolutions of any length for an export to ONNX.

ONNX has no complex numbers, so they are pairs on a last axis of 2. ONNX Runtime's DFT is fast and accurate only at a
power of two, so the graph computes that size from the length as it runs.
"""

from typing import Any

import torch
from torch import Tensor

from zoo.ops.precision import common_dtype, upcast


def convolve(signal: Tensor, kernel: Tensor, start: int, count: int) -> Tensor:
    """Return `count` positions of the linear convolution from `start` on: (..., n, 1 or 2) -> (..., count, 2).

    A last axis of 1 holds real numbers.
    """
    # What wraps around the circle must fall before `start`.
    needed = torch.sym_max(signal.shape[-2] + kernel.shape[-2] - 1 - start, start + count)
    powers = 2 ** torch.arange(1, 31)
    size = powers[(powers < torch.full((), needed)).sum().view(1)].sum()
    bins: Any = size.item()  # a symbol
    torch._check(bins >= 2)

    def dft(x: Tensor, *, inverse: bool = False) -> Tensor:
        rows = x.flatten(0, -3)  # the DFT's default axis is 1 before opset 20, and -2 from then on
        shape = (rows.shape[0], bins, 2)
        y = torch.onnx.ops.symbolic("DFT", (rows, size), {"inverse": int(inverse)}, dtype=x.dtype, shape=shape)
        return y.view(*x.shape[:-2], bins, 2)

    whole = dft(multiply(dft(signal), dft(kernel)), inverse=True)
    return whole.index_select(-2, torch.arange(count, device=signal.device) + start)


def multiply(a: Tensor, b: Tensor) -> Tensor:
    """Multiply complex numbers that are given as pairs."""
    (a_real, a_imag), (b_real, b_imag) = a.unbind(-1), b.unbind(-1)
    return torch.stack([a_real * b_real - a_imag * b_imag, a_real * b_imag + a_imag * b_real], dim=-1)


def gated_convolution(u: Tensor, weights: Tensor, pre: Tensor | None, post: Tensor | None, *, kind: str) -> Tensor:
    """Apply `fft_conv` in the mode `kind`."""
    length, z = u.shape[-1], upcast(u if pre is None else u * pre)
    start = weights.shape[-1] // 2 if kind == "bidirectional" else 0
    if kind == "circular":  # the second of two periods
        z, start = torch.cat([z, z], dim=-1), length
    y = convolve(z[..., None], weights.to(z.dtype)[..., None], start, length)[..., 0]
    return (y if post is None else y * post).to(common_dtype(u, pre, post))

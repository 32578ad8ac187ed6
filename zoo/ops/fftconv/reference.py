"""Compute the ops in plain torch, written to be read. The fast paths are tested against these versions."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.ops.dispatch.choice import is_onnx_export
from zoo.ops.fftconv import onnx, ragged
from zoo.ops.fftconv.transforms import real_ends_
from zoo.ops.precision import common_dtype, upcast, working_dtype


def gated_filter(u: Tensor, weights: Tensor, pre: Tensor | None, post: Tensor | None, *, kind: str) -> Tensor:
    """Compute `fft_conv` or `spectral_filter` with `rfft`, under autograd. `kind` is the mode or the transform."""
    if is_onnx_export() and kind in ("dct", "dft"):
        return ragged.gated_filter(u, weights, pre, post, ragged.whole_spans(u), kind=kind)
    if is_onnx_export():
        return onnx.gated_convolution(u, weights, pre, post, kind=kind)
    dtype, length = working_dtype(u, weights, pre, post), u.shape[-1]
    z = u.to(dtype) if pre is None else u.to(dtype) * pre
    weights, start = upcast(weights, dtype), 0
    if kind == "dct":  # a circular convolution of the even extension
        z, size, gains = torch.cat([z, z.flip(-1)], dim=-1), 2 * length, F.pad(weights, (0, 1))
    elif kind == "dft":
        size, gains = length, real_ends_(weights.clone(), length)
    else:
        size = length if kind == "circular" else 2 * length
        start = weights.shape[-1] // 2 if kind == "bidirectional" else 0
        gains = torch.fft.rfft(weights, size)
    y = torch.fft.irfft(torch.fft.rfft(z, size) * gains, size)[..., start : start + length]
    return (y if post is None else y * post).to(common_dtype(u, pre, post))


def transform(x: Tensor, *, kind: str) -> Tensor:
    """Return the orthonormal DCT-II or real DFT along the last axis."""
    if is_onnx_export():
        return ragged.transform(x, ragged.whole_spans(x), kind=kind)
    z, length = upcast(x), x.shape[-1]
    if kind == "dft":
        return torch.fft.rfft(z, norm="ortho")
    k = torch.arange(length, dtype=z.dtype, device=z.device)
    real, imaginary = torch.view_as_real(torch.fft.rfft(z, 2 * length))[..., :length, :].unbind(-1)
    angles = math.pi / (2 * length) * k
    return ((real * angles.cos() + imaginary * angles.sin()) * ((1 + k.sign()) / length).sqrt()).to(x.dtype)

"""The interchangeable implementations behind `fft_conv` and `spectral_filter`."""

import operator
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.errors import InputError, check_choice
from zoo.ops.fftconv import reference
from zoo.ops.fftconv.registered import filter_op
from zoo.ops.fftconv.rows.any_length import through_taps
from zoo.ops.fftconv.rows.plan import LINEAR_MODES, longest, plan_for
from zoo.ops.precision import common_dtype, no_autocast, working_dtype

Backend = Literal["auto", "torch", "triton", "torch-fftconv", "reference"]


def check_backend(backend: str, kind: str) -> None:
    check_choice("backend", backend, Backend)
    if backend == "torch-fftconv" and kind in ("dct", "dft"):
        raise InputError(
            f"The torch-fftconv backend convolves with taps and cannot filter in the {kind}. "
            "Use the backend 'auto' or 'torch'."
        )


def gated_filter(
    u: Tensor, weights: Tensor, pre: Tensor | None, post: Tensor | None, kind: str, backend: str
) -> Tensor:
    """`weights` is (B or 1, D, K), with every tap within reach. `kind` is a mode or a transform."""
    if backend == "reference":
        return reference.gated_filter(u, weights, pre, post, kind)
    if backend == "torch-fftconv":
        return _through_torch_fftconv(u, weights, pre, post, kind)
    if backend == "triton":
        return _through_triton(u, weights, pre, post, kind)
    return filter_op(u, weights, pre, post, kind, backend)


def _through_triton(u: Tensor, weights: Tensor, pre: Tensor | None, post: Tensor | None, kind: str) -> Tensor:
    length, dtype = u.shape[-1], common_dtype(u, pre, post)
    if working_dtype(u, weights, pre, post) == torch.float64:
        raise InputError("The triton backend has no float64. Use float32, or the backend 'auto'.")
    if length > longest(dtype):
        raise InputError(
            f"In {dtype}, the triton backend takes lengths up to {longest(dtype):,}, not {length:,}. "
            "Use the backend 'auto'."
        )
    if kind in LINEAR_MODES or plan_for(kind, operator.index(length), dtype):
        return filter_op(u, weights, pre, post, kind, "triton")
    return through_taps(lambda *tensors: filter_op(*tensors, "bidirectional", "triton"), u, weights, pre, post, kind)


def _through_torch_fftconv(u: Tensor, kernel: Tensor, pre: Tensor | None, post: Tensor | None, mode: str) -> Tensor:
    from torch_fftconv import fft_conv1d

    dtype, taps = working_dtype(u, kernel, pre, post), kernel.shape[-1]
    z = u.to(dtype) if pre is None else u.to(dtype) * pre
    if len(kernel) > 1:  # the library has static kernels only, so the batch folds into its groups
        z = z.flatten(0, 1)[None]
    future = taps // 2 if mode == "bidirectional" else 0
    z = F.pad(z, (taps - 1 - future, future), mode="circular" if mode == "circular" else "constant")
    flipped = kernel.to(dtype).flip(-1).reshape(-1, 1, taps)  # it cross-correlates
    with no_autocast(u.device):
        y = fft_conv1d(z, flipped, groups=len(flipped)).reshape(u.shape)
    return (y if post is None else y * post).to(common_dtype(u, pre, post))

"""The interchangeable implementations behind `fft_conv` and `spectral_filter`."""

from collections.abc import Callable
from typing import Literal

import torch.nn.functional as F
from torch import Tensor

from zoo.errors import InputError, check_choice
from zoo.ops import reference
from zoo.ops.precision import common_dtype, no_autocast, working_dtype
from zoo.ops.tiled_filter import tiled_filter

Backend = Literal["auto", "torch", "torch-fftconv", "reference"]
# (u, weights, pre_gate, post_gate, mode or transform) -> y
Filter = Callable[[Tensor, Tensor, Tensor | None, Tensor | None, str], Tensor]


def check_backend(backend: str, kind: str) -> None:
    check_choice("backend", backend, Backend)
    if backend == "torch-fftconv" and kind in ("dct", "dft"):
        raise InputError(
            f"The torch-fftconv backend convolves with taps and cannot filter in the {kind}. "
            "Use the backend 'auto' or 'torch'."
        )


def implementation(backend: str) -> Filter:
    if backend == "torch-fftconv":
        return _through_torch_fftconv
    return reference.gated_filter if backend == "reference" else tiled_filter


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

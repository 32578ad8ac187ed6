"""Run the `torch-fftconv` backend, through the library of that name."""

import torch.nn.functional as F
from torch import Tensor

from zoo.ops.precision import common_dtype, working_dtype


def gated_filter(u: Tensor, kernel: Tensor, pre: Tensor | None, post: Tensor | None, *, kind: str) -> Tensor:
    from torch_fftconv import fft_conv1d

    dtype, taps = working_dtype(u, kernel, pre, post), kernel.shape[-1]
    z = u.to(dtype) if pre is None else u.to(dtype) * pre
    if len(kernel) > 1:  # the library has static kernels only, so the batch folds into its groups
        z = z.flatten(0, 1)[None]
    future = taps // 2 if kind == "bidirectional" else 0
    z = F.pad(z, (taps - 1 - future, future), mode="circular" if kind == "circular" else "constant")
    flipped = kernel.to(dtype).flip(-1).reshape(-1, 1, taps)  # the library cross-correlates
    y = fft_conv1d(z, flipped, groups=len(flipped)).reshape(u.shape)
    return (y if post is None else y * post).to(common_dtype(u, pre, post))

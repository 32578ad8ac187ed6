"""Run the short convolution on torch's own kernels."""

import torch.nn.functional as F
from torch import Tensor

MAX_TAPS_ACROSS = 3  # oneDNN is faster along a row, but has no fast weight gradient for a wider kernel


def by_conv2d(x: Tensor, weight: Tensor, bias: Tensor, past: int) -> Tensor:
    """Convolve `x` as a channels-last image, which needs no transposing.

    On a CPU, that is several times faster than `conv1d`.
    """
    _, per_group, taps = weight.shape
    padding = past
    if 2 * past != taps - 1:  # the convolution itself pads only both ends alike
        x, padding = F.pad(x, (0, 0, past, taps - 1 - past)), 0
    weight, bias, groups = weight.to(x.dtype), bias.to(x.dtype), x.shape[2] // per_group
    if taps <= MAX_TAPS_ACROSS:
        image = x.contiguous()[:, None].permute(0, 3, 1, 2)  # (B, C, 1, ·)
        y = F.conv2d(image, weight[:, :, None], bias, padding=(0, padding), groups=groups)
    else:
        image = x.contiguous()[:, :, None].permute(0, 3, 1, 2)  # (B, C, ·, 1)
        y = F.conv2d(image, weight[..., None], bias, padding=(padding, 0), groups=groups)
    return y.permute(0, 2, 3, 1).flatten(1, 2)

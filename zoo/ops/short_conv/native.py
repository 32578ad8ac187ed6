"""The convolution by torch's own kernels."""

import torch.nn.functional as F
from torch import Tensor


def by_conv2d(x: Tensor, weight: Tensor, bias: Tensor, past: int) -> Tensor:
    """As a channels-last image, `x` needs no transposing: several times faster than `conv1d` on a CPU."""
    _, per_group, taps = weight.shape
    padding = past
    if 2 * past != taps - 1:  # the convolution itself pads only both ends alike
        x, padding = F.pad(x, (0, 0, past, taps - 1 - past)), 0
    image = x.contiguous().unsqueeze(2).permute(0, 3, 1, 2)  # (B, C, ·, 1)
    weight, bias = weight.to(x.dtype)[..., None], bias.to(x.dtype)
    y = F.conv2d(image, weight, bias, padding=(padding, 0), groups=x.shape[2] // per_group)
    return y.permute(0, 2, 3, 1).squeeze(2)

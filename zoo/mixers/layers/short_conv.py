"""Depthwise convolutions of a few taps along the sequence."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo.errors import InputError
from zoo.mixers.layers.masking import zero_padding

Alignment = Literal["causal", "centred", "circular"]


class ShortConv(nn.Conv1d):
    """(B, L, C) -> (B, L, C'), with `nn.Conv1d`'s parameters. Masked positions count as zeros."""

    def __init__(
        self,
        groups: int,
        taps: int,
        *,
        alignment: Alignment = "causal",
        inputs_per_group: int = 1,
        outputs_per_group: int = 1,
    ) -> None:
        super().__init__(groups * inputs_per_group, groups * outputs_per_group, taps, groups=groups)
        self.alignment = alignment

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        x, taps, length = zero_padding(x, mask), self.kernel_size[0], x.shape[1]
        past = taps - 1 if self.alignment == "causal" else taps // 2
        padding = 0
        if self.alignment == "circular":
            x = x[:, (torch.arange(length + taps - 1, device=x.device) - past) % length]
        elif 2 * past == taps - 1:  # the convolution can pad both ends alike, without a copy
            padding = past
        else:
            x = F.pad(x, (0, 0, past, taps - 1 - past))
        assert self.bias is not None
        # As a channels-last image, x needs no transposing: several times faster than conv1d on a CPU.
        image = x.contiguous().unsqueeze(2).permute(0, 3, 1, 2)  # (B, C, ·, 1)
        weight, bias = self.weight.to(x.dtype)[..., None], self.bias.to(x.dtype)
        y = F.conv2d(image, weight, bias, padding=(padding, 0), groups=self.groups)
        return y.permute(0, 2, 3, 1).squeeze(2)


def optional_short_conv(channels: int, taps: int) -> ShortConv | None:
    if taps < 0 or isinstance(taps, bool):
        raise InputError(f"short_conv is a number of taps, such as 3, or 0 for none; got {taps}.")
    return ShortConv(channels, taps) if taps else None

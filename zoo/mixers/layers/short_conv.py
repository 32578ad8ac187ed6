"""Provide layers for depthwise convolutions of a few taps along the sequence."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo.mixers.decoding.state import Chunk, constant
from zoo.mixers.layers.masking import zero_padding
from zoo.ops.precision import upcast
from zoo.ops.shortconv.api import plain_short_conv
from zoo.utils.errors import InputError


class ShortConv(nn.Conv1d):
    """Convolve (B, L, C) to (B, L, C'), with `nn.Conv1d`'s parameters. Masked positions count as zeros."""

    def __init__(
        self, groups: int, taps: int, *, past: int | None = None, inputs_per_group: int = 1, outputs_per_group: int = 1
    ) -> None:
        """Build a convolution in which `past` taps read earlier positions.

        By default all but one do, so it is causal.
        """
        super().__init__(groups * inputs_per_group, groups * outputs_per_group, taps, groups=groups)
        self.past = taps - 1 if past is None else past

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        mask: Tensor | None = None,
        backend: str = "auto",
        op: Callable[..., Any] = plain_short_conv,
        *,
        chunk: Chunk | None = None,
        **options: Any,
    ) -> Any:
        """Convolve `x` by `op`, a function of `zoo.ops.shortconv.api`, which gets the `options`.

        While decoding a `chunk`, `op` is ignored and the plain convolution runs.
        """
        if chunk is not None:
            return self._advance(zero_padding(x, mask), chunk, backend, **options)
        if self.in_channels > self.groups:  # the kernels take one input for each output
            backend = "reference" if backend == "reference" else "torch"
        elif self.out_channels > self.groups:
            x = x.repeat_interleave(self.out_channels // self.groups, dim=-1)
        return op(x, self.weight, self.bias, past=self.past, mask=mask, backend=backend, **options)

    def _advance(self, x: Tensor, chunk: Chunk, backend: str, *, silu: bool = False) -> Tensor:
        """Convolve the next chunk. The state is the last inputs, as they came, so nothing is projected twice."""
        key, count = len(chunk.after), x.shape[1]  # its place among the mixer's convolutions
        before = chunk.before[key] if chunk.start else x.new_zeros(len(x), self.past, x.shape[2])
        window = torch.cat([before, x], dim=1)
        if count > 1:
            assert self.bias is not None
            chunk.after[key] = window[:, count:].clone()
            return plain_short_conv(
                window, self.weight, self.bias, past=self.past, mask=None, silu=silu, backend=backend
            )[:, self.past :]
        chunk.after[key] = window.narrow(1, 1, self.past)
        taps, bias = constant(chunk, key, self._taps_and_bias)
        y = (window * taps).sum(1, keepdim=True).add_(bias)
        y = F.silu(y) if silu else y
        return y if y.dtype == x.dtype else y.to(x.dtype)

    def _taps_and_bias(self) -> tuple[Tensor, Tensor]:
        assert self.bias is not None
        return upcast(self.weight[:, 0].T).contiguous(), self.bias


class BigramConv(ShortConv):
    """This short convolution starts as a positive mix of the last two positions, with little of the earlier ones."""

    @torch.no_grad()
    def reset_parameters(self) -> None:
        super().reset_parameters()
        assert self.bias is not None
        self.weight[..., :-2].mul_(0.2)
        self.weight[..., -2:].abs_().mul_(2)
        self.bias.zero_()


def optional_short_conv(channels: int, taps: int, *, bigram: bool = False) -> ShortConv | None:
    if taps < 0 or isinstance(taps, bool):
        raise InputError(f"short_conv is a number of taps, such as 3, or 0 for none; got {taps}.")
    return (BigramConv if bigram else ShortConv)(channels, taps) if taps else None

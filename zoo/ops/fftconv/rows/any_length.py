"""Filters on a circle of L points as bidirectional convolutions, for an L with no small factors."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.ops.fftconv.transforms import real_ends_
from zoo.ops.precision import upcast

Convolve = Callable[[Tensor, Tensor, Tensor | None, Tensor | None], Tensor]


def through_taps(
    convolve: Convolve, u: Tensor, weights: Tensor, pre: Tensor | None, post: Tensor | None, kind: str
) -> Tensor:
    length = u.shape[-1]
    if kind != "dct":
        taps = torch.fft.irfft(real_ends_(upcast(weights).clone(), length), length) if kind == "dft" else weights
        taps = F.pad(taps, (0, length - taps.shape[-1]))
        return convolve(u, torch.cat([taps[..., 1:], taps], dim=-1), pre, post)
    # A dct filter is h[i − j] + h[i + j + 1]. The second term convolves the reversed input.
    h = torch.fft.irfft(upcast(weights), 2 * length)
    toeplitz = convolve(u, torch.cat([h[..., length + 1 :], h[..., :length]], dim=-1), pre, post)
    return toeplitz + convolve(u.flip(-1), h[..., 1:], None if pre is None else pre.flip(-1), post)

"""Implement Orchid for images, which its authors proposed and did not build. With `F` the orthonormal 2D DCT:

    g_out, g_in, v = in_proj(x)
    H_θ = c_f(|F c_t(v)|)
    g_out, g_in, v = short_conv(g_out, g_in, v)
    y = out_proj(g_out ⊙ F⁻¹((F h₀ + H_θ + β) ⊙ F(g_in ⊙ v)))

The short convolutions are square and centred, and each `c` adds a LayerNorm. `h₀` is the outer product of an
implicit filter for each axis, which is our choice.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ess import Realization
from ess.operators import GridFilter
from zoo.mixers.base import Mixer, per_channel, project
from zoo.mixers.layers.implicit_filter import DECAY, FilterOptions, ImplicitFilter
from zoo.ops.fftconv.api import spectrum
from zoo.ops.precision import no_autocast, upcast
from zoo.utils.errors import InputError, check_positive


class Orchid2d(Mixer):
    """Mix a grid, (B, H, W, D) -> (B, H, W, D), with Orchid's type 1 conditioning and the 2D DCT.

    Args:
        dim: The number of channels in and out.
        size: The usual side, or height and width. Any size works: this only scales the static filter.
        short_conv: The side of the short depthwise convolution.
        filter_width: The hidden width of the implicit filter's MLP.
        filter_features: The positional features that the MLP reads: an odd number, at least 3.
        filter_frequency: The initial frequency of the MLP's sine activations.
        filter_decay: The range, over channels, of the rates at which the filter's window decays.
    """

    def __init__(
        self,
        dim: int,
        size: int | tuple[int, int] = 32,
        *,
        short_conv: int = 3,
        filter_width: int = 32,
        filter_features: int = 5,
        filter_frequency: float = 1.0,
        filter_decay: tuple[float, float] = DECAY,
    ) -> None:
        height, width = (size, size) if isinstance(size, int) else size
        check_positive(size=min(height, width))
        if short_conv < 1 or short_conv % 2 == 0:
            raise InputError(f"short_conv must be odd and positive, since it is centred; got {short_conv}.")
        super().__init__(dim, height * width, causal=False)
        filters = FilterOptions(filter_width, filter_features, filter_frequency, filter_decay)
        self.in_proj = nn.Linear(dim, 3 * dim)
        self.short_conv = SquareConv(3 * dim, short_conv)
        self.down, self.across = ImplicitFilter(dim, height, filters), ImplicitFilter(dim, width, filters)
        self.skip = nn.Parameter(torch.empty(dim))  # β
        self.reset_parameters()
        self.in_space, self.in_frequency = SquareConv(dim, 3), SquareConv(dim, 3)
        self.space_norm, self.frequency_norm = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.out_proj = nn.Linear(dim, dim)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.skip)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        response, g_out, g_in, v = self._featurize(x)
        with no_autocast(x.device):
            y = g_out * dct2(response * dct2(upcast(g_in) * v), inverse=True)
        return project(self.out_proj, y)

    def realize(self, x: Tensor) -> Realization:
        """Return the operator, values and readout of `forward`. The positions are the pixels in reading order."""
        response, g_out, g_in, v = self._featurize(x)
        op = GridFilter(response.movedim(-1, 1), pre_gate=g_in.movedim(-1, 1), post_gate=g_out.movedim(-1, 1))
        return Realization(
            {"main": (op, per_channel(v.flatten(1, 2)))},
            lambda mixed: project(self.out_proj, mixed["main"].squeeze(-1).mT.unflatten(1, x.shape[1:3])),
        )

    def _featurize(self, x: Tensor) -> tuple[Tensor, ...]:
        """Return the frequency response, both gates and the values, each (B, H, W, D)."""
        if x.ndim != 4 or x.shape[3] != self.dim or 0 in x.shape:
            raise InputError(f"x must be (batch, height, width, {self.dim}) and not empty, not {tuple(x.shape)}.")
        streams = self.in_proj(x)
        with no_autocast(x.device):
            magnitudes = dct2(_normed(self.space_norm, self.in_space(upcast(streams[..., -self.dim :])))).abs()
            h_theta = _normed(self.frequency_norm, self.in_frequency(magnitudes))
            filters = self.down(x.shape[1]), self.across(x.shape[2])
            down, across = (spectrum(taps[None], "dct", "torch")[0].T for taps in filters)  # (H, D) and (W, D)
        return h_theta + down[:, None] * across + self.skip, *self.short_conv(streams).chunk(3, dim=-1)


class SquareConv(nn.Conv2d):
    """Convolve each channel of (B, H, W, C) with a square kernel, in the input's dtype."""

    def __init__(self, channels: int, taps: int) -> None:
        super().__init__(channels, channels, taps, padding=taps // 2, groups=channels)

    def forward(self, x: Tensor) -> Tensor:
        assert self.bias is not None
        image = x.contiguous().movedim(-1, 1)
        return self._conv_forward(image, self.weight.to(x.dtype), self.bias.to(x.dtype)).movedim(1, -1)


def dct2(z: Tensor, *, inverse: bool = False) -> Tensor:
    """Apply the orthonormal DCT, or its inverse, over H and W of (B, H, W, D).

    At the sizes of images, a matrix product per axis beats an FFT.
    """
    identities = (torch.eye(size, dtype=z.dtype, device=z.device) for size in z.shape[1:3])
    down, across = (spectrum(identity[None], "dct", "torch")[0] for identity in identities)  # (positions, bins)
    down, across = (down, across) if inverse else (down.T, across.T)
    return across @ (down @ z.flatten(2)).unflatten(2, z.shape[2:])


def _normed(norm: nn.LayerNorm, x: Tensor) -> Tensor:
    return F.layer_norm(x, norm.normalized_shape, norm.weight.to(x.dtype), norm.bias.to(x.dtype))

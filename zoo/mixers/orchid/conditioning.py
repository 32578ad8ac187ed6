"""Orchid's data-dependent spectrum.

    type1:  H_θ = c_f(|F c_t(v)|)
    type2:  H_θ = c_f(conj(F c_k(v)) ⊙ σ(F c_q(v)))

Each `c` is a centred short convolution and a LayerNorm over channels; the paper's equations omit the
norm, and the authors' code has it. `c_f` runs along frequency. `σ` changes magnitudes and keeps phases.
With the DFT, type1 squares the magnitude and `c_f` gives each channel a real and an imaginary part, as in
that code; in type2, `c_f` mixes a channel's two parts as a pair, which is our choice.
"""

from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ess.operators.composite import group_by_length
from zoo.mixers.layers.masking import zero_padding
from zoo.mixers.layers.short_conv import Alignment, ShortConv
from zoo.ops.fftconv.api import Transform, spectrum
from zoo.ops.fftconv.backends import Backend
from zoo.ops.precision import no_autocast, upcast

ConditioningKind = Literal["type1", "type2", "none"]
Sigma = Literal["identity", "softshrink", "tanh", "softsign", "sigmoid"]
Placement = Literal["both", "time", "frequency"]
Padding = Literal["zeros", "circular"]

CONVS_IN_TIME = {"both": 1, "time": 2, "frequency": 0}  # of two; the rest run along frequency
SIGMAS: dict[str, Callable[[Tensor], Tensor]] = {
    "softshrink": F.softshrink,
    "tanh": torch.tanh,
    "softsign": F.softsign,
    "sigmoid": torch.sigmoid,
}


class Conditioning(nn.Module):
    def __init__(
        self,
        dim: int,
        kind: ConditioningKind,
        transform: Transform,
        sigma: Sigma,
        placement: Placement,
        taps: int,
        padding: Padding,
    ) -> None:
        super().__init__()
        self.transform, self.sigma = transform, sigma
        in_time = CONVS_IN_TIME[placement]

        def time_convs() -> nn.ModuleList:
            alignment: Alignment = "circular" if padding == "circular" else "centred"
            return nn.ModuleList(NormedConv(dim, taps, alignment) for _ in range(in_time))

        self.key_convs = time_convs()
        self.query_convs = time_convs() if kind == "type2" else None
        parts = 2 if transform == "dft" else 1  # real numbers per gain
        parts_in = (parts if kind == "type2" else 1, parts)
        self.frequency_convs = nn.ModuleList(
            NormedConv(dim, taps, "centred", n, parts) for n in parts_in[: 2 - in_time]
        )

    def forward(self, v: Tensor, mask: Tensor | None, backend: Backend) -> Tensor:
        """(B, L, D) -> (B, bins, D), in at least float32: a product of spectra overflows float16."""
        with no_autocast(v.device):
            v = upcast(v)
            key = self._spectrum(self.key_convs, v, mask, backend)
            if self.query_convs is not None:
                h = key.conj() * self._squash(self._spectrum(self.query_convs, v, mask, backend))
            else:
                h = key.abs() if self.transform == "dct" else key.real.square() + key.imag.square()
            if not self.frequency_convs:
                return h
            if h.is_complex():
                h = torch.view_as_real(h).flatten(-2)  # (B, bins, 2D)
            for conv in self.frequency_convs:
                h = conv(h)
            return h if self.transform == "dct" else torch.complex(h[..., 0::2], h[..., 1::2])

    def _spectrum(self, convs: nn.ModuleList, v: Tensor, mask: Tensor | None, backend: Backend) -> Tensor:
        for conv in convs:
            v = conv(zero_padding(v, mask))
        return spectrum(zero_padding(v, mask).mT, self.transform, backend).mT

    def _squash(self, query: Tensor) -> Tensor:
        return query if self.sigma == "identity" else query.sgn() * SIGMAS[self.sigma](query.abs())


class ContextSpectra:
    """`H_θ` of another sequence, each sample's at its own length. It is 0 for a sample that is all padding."""

    def __init__(self, conditioning: Conditioning, v: Tensor, mask: Tensor | None, backend: Backend) -> None:
        self.batch, self.transform = len(v), conditioning.transform
        self.has_tokens = None if mask is None else mask.any(1)[:, None, None]
        if mask is None:
            self.parts = [(torch.arange(len(v), device=v.device), v.shape[1], conditioning(v, None, backend))]
        else:
            self.parts = [
                (group.samples, group.positions.shape[1], conditioning(group.take(v), group.take(mask), backend))
                for group in group_by_length(mask)
            ]

    def at(self, length: int) -> Tensor:
        """(B, bins, D) for a transform of this length. Bin k of any length lies at the frequency k / length."""
        bins, first = length if self.transform == "dct" else length // 2 + 1, self.parts[0][2]
        result = first.new_zeros(self.batch, bins, first.shape[-1])
        for samples, own_length, h in self.parts:
            result = result.index_copy(0, samples, _resample(h, own_length, length, bins))
        return result if self.has_tokens is None else torch.where(self.has_tokens, result, 0)


def _resample(h: Tensor, own_length: int, length: int, bins: int) -> Tensor:
    """A finer spectrum is averaged into the two nearest bins, since interpolation would skip most of it."""

    def neighbours(count: int, of_length: int, in_length: int, last: int) -> tuple[Tensor, Tensor, Tensor]:
        scaled = torch.arange(count, device=h.device) * in_length
        below, share = scaled // of_length, (scaled % of_length).to(h.real.dtype)[:, None] / of_length
        return below.clamp(max=last), (below + 1).clamp(max=last), share

    if own_length <= length:
        below, above, share = neighbours(bins, length, own_length, h.shape[1] - 1)
        return h[:, below] + share * (h[:, above] - h[:, below])
    below, above, share = neighbours(h.shape[1], own_length, length, bins - 1)

    def spread(z: Tensor) -> Tensor:
        return z.new_zeros(len(z), bins, z.shape[2]).index_add(1, below, (1 - share) * z).index_add(1, above, share * z)

    return spread(h) / spread(torch.ones_like(share)[None])


class NormedConv(nn.Module):
    def __init__(self, dim: int, taps: int, alignment: Alignment, parts_in: int = 1, parts_out: int = 1) -> None:
        super().__init__()
        self.conv = ShortConv(dim, taps, alignment=alignment, inputs_per_group=parts_in, outputs_per_group=parts_out)
        self.norm = nn.LayerNorm(dim * parts_out)

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.norm.weight.to(x.dtype), self.norm.bias.to(x.dtype)
        return F.layer_norm(self.conv(x), weight.shape, weight, bias)

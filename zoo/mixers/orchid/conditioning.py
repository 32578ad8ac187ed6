"""Compute Orchid's data-dependent spectrum.

    type1:  H_θ = c_f(|F c_t(v)|)
    type2:  H_θ = c_f(conj(F c_k(v)) ⊙ σ(F c_q(v)))

Each `c` is a centred short convolution and a LayerNorm over channels; the paper's equations omit the
norm, and the authors' code has it. `c_f` runs along frequency. `σ` changes magnitudes and keeps phases.
With the DFT, type1 squares the magnitude and `c_f` gives each channel a real and an imaginary part, as in
that code; in type2, `c_f` mixes a channel's two parts as a pair, which is our choice.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo.mixers.layers.masking import zero_padding
from zoo.mixers.layers.short_conv import ShortConv
from zoo.mixers.orchid.domain import Domain
from zoo.ops.fftconv.api import Transform
from zoo.ops.precision import upcast
from zoo.ops.shortconv.api import normed_short_conv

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
        scale: float = 1.0,
    ) -> None:
        super().__init__()
        self.transform, self.sigma, self.taps, self.is_circular = transform, sigma, taps, padding == "circular"
        self.scale, in_time = scale, CONVS_IN_TIME[placement]

        def time_convs() -> nn.ModuleList:
            # Circular padding is added beforehand, so the convolution reads only onwards.
            return nn.ModuleList(NormedConv(dim, taps, 0 if self.is_circular else taps // 2) for _ in range(in_time))

        self.key_convs = time_convs()
        self.query_convs = time_convs() if kind == "type2" else None
        parts = 2 if transform == "dft" else 1  # real numbers per gain
        parts_in = (parts if kind == "type2" else 1, parts)
        self.frequency_convs = nn.ModuleList(
            NormedConv(dim, taps, taps // 2, n, parts) for n in parts_in[: 2 - in_time]
        )

    def forward(self, v: Tensor, domain: Domain, static: Tensor | None = None) -> Tensor:
        """Return `H_θ + static` for the values `v`: (B, L, D) -> (B, bins, D)."""
        if v.dtype == torch.float16:  # a product of spectra would overflow
            v = upcast(v)
        h, take_abs = self._spectrum(self.key_convs, v, domain), False
        if self.query_convs is not None:
            h = h.conj() * self._squash(self._spectrum(self.query_convs, v, domain))
        elif self.transform == "dft":
            h = h.real.square() + h.imag.square()
        elif self.frequency_convs:
            take_abs = True
        else:
            h = h.abs()
        if not self.frequency_convs:
            return self.scale * h if static is None else self.scale * h + static

        if h.is_complex():
            h = torch.view_as_real(h).flatten(-2)  # (B, bins, 2D)
        *earlier, last = self.frequency_convs
        for conv in earlier:
            h, take_abs = conv(h, domain.has_bin, domain.backend, take_abs=take_abs), False
        if static is not None and domain.mask is None and self.transform == "dct":  # the kernel can add it
            return last(h, None, domain.backend, self.scale, take_abs=take_abs, add=static[0])
        h = last(h, domain.has_bin, domain.backend, self.scale, take_abs=take_abs)
        if self.transform == "dft":
            h = torch.complex(h[..., 0::2], h[..., 1::2])
        return h if static is None else h + static

    def _spectrum(self, convs: nn.ModuleList, v: Tensor, domain: Domain) -> Tensor:
        for conv in convs:
            if self.is_circular:
                v = conv(domain.wrap(zero_padding(v, domain.mask), self.taps), None, domain.backend)[:, : domain.length]
            else:
                v = conv(v, domain.mask, domain.backend)
        return domain.analyse(zero_padding(v, domain.mask) if self.is_circular or not convs else v)

    def _squash(self, query: Tensor) -> Tensor:
        return query if self.sigma == "identity" else query.sgn() * SIGMAS[self.sigma](query.abs())


class NormedConv(nn.Module):
    def __init__(self, dim: int, taps: int, past: int, parts_in: int = 1, parts_out: int = 1) -> None:
        super().__init__()
        self.conv = ShortConv(dim, taps, past=past, inputs_per_group=parts_in, outputs_per_group=parts_out)
        self.norm = FusedNorm(dim * parts_out)

    def forward(self, x: Tensor, mask: Tensor | None, backend: str, scale: float = 1.0, **options: Any) -> Tensor:
        return self.norm(x, scale, partial(self.conv, mask=mask, backend=backend, op=normed_short_conv, **options))


class FusedNorm(nn.LayerNorm):
    """This LayerNorm, times `scale`, can run inside the convolution before it, by handing its weights to `convolve`."""

    def forward(self, x: Tensor, scale: float = 1.0, convolve: Callable[..., Tensor] | None = None) -> Tensor:
        gain, shift = (weight if scale == 1 else scale * weight for weight in (self.weight, self.bias))
        if convolve is None:
            return F.layer_norm(x, self.normalized_shape, gain, shift, self.eps)
        return convolve(x, gain=gain, shift=shift)

"""Orchid (Karami and Ghodsi, arXiv 2402.18508): a long convolution whose kernel depends on the input.

    g_out, g_in, v = in_proj(x)
    H_θ = conditioning(v)
    g_out, g_in, v = short_conv(g_out, g_in, v)
    z = g_in ⊙ v
    y = out_proj(g_out ⊙ (F⁻¹((F h₀ + H_θ) ⊙ F z) + β ⊙ z))

`F` is the orthonormal DCT or real DFT of size L, and `h₀` an implicit filter. The optional residual
branch adds `F⁻¹(F h_r ⊙ F x) + β_r ⊙ x` before `out_proj`. It is on in the authors' code, and off here.

With a `context`, `H_θ` comes from that sequence's `v` instead, at its own length, and is resampled along
frequency. The authors proposed such conditioning in place of cross-attention; the resampling is our choice.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from ess import Realization
from ess.operators import Operator, Ragged, SpectralFilter
from ess.operators.composite import group_by_length
from zoo.errors import InputError, check_choice, check_positive
from zoo.mixers.base import SEQ_LEN, StructuredMixer, join_channels, per_channel, project
from zoo.mixers.layers.implicit_filter import DECAY, FilterOptions, ImplicitFilter
from zoo.mixers.layers.masking import check_mask, masked_readout, zero_padding
from zoo.mixers.layers.short_conv import ShortConv
from zoo.mixers.orchid.conditioning import Conditioning, ConditioningKind, ContextSpectra, Padding, Placement, Sigma
from zoo.mixers.registry import register_mixer
from zoo.ops.fftconv.api import Transform, spectrum
from zoo.ops.fftconv.backends import Backend, check_backend


@register_mixer("orchid")
class Orchid(StructuredMixer):
    """A gated long convolution whose kernel depends on the input."""

    def __init__(
        self,
        dim: int,
        seq_len: int = SEQ_LEN,
        *,
        causal: bool = False,
        conditioning: ConditioningKind = "type1",
        transform: Transform = "dct",
        sigma: Sigma = "identity",
        placement: Placement = "both",
        conditioning_taps: int = 3,
        conditioning_padding: Padding = "zeros",
        residual: bool = False,
        short_conv: int = 3,
        filter_width: int = 64,
        filter_features: int = 5,
        filter_frequency: float = 1.0,
        filter_decay: tuple[float, float] = DECAY,
        backend: Backend = "auto",
    ) -> None:
        if causal:
            raise InputError(
                "Orchid cannot be causal: its kernel is computed from the whole input. "
                "For a causal long convolution, use hyena or m2."
            )
        super().__init__(dim, seq_len, causal)
        check_positive(short_conv=short_conv, conditioning_taps=conditioning_taps)
        check_choice("conditioning", conditioning, ConditioningKind)
        check_choice("transform", transform, Transform)
        check_choice("sigma", sigma, Sigma)
        check_choice("placement", placement, Placement)
        check_choice("conditioning_padding", conditioning_padding, Padding)
        check_backend(backend, transform)
        if sigma != "identity" and conditioning != "type2":
            raise InputError(f"sigma={sigma} acts only with conditioning=type2.")
        self.backend = backend
        filters = FilterOptions(filter_width, filter_features, filter_frequency, filter_decay)
        self.transform = transform
        self.in_proj = nn.Linear(dim, 3 * dim)
        self.short_conv = ShortConv(3 * dim, short_conv)
        self.static = StaticResponse(dim, seq_len, filters, transform)
        self.residual = StaticResponse(dim, seq_len, filters, transform) if residual else None
        self.conditioning = None
        if conditioning != "none":
            self.conditioning = Conditioning(
                dim, conditioning, transform, sigma, placement, conditioning_taps, conditioning_padding
            )
        self.out_proj = nn.Linear(dim, dim)

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        *,
        context: Tensor | None = None,
        context_mask: Tensor | None = None,
    ) -> Tensor:
        """`context` is (B, any length, D), with its own mask. It takes the place of `x` in deciding the kernel."""
        return self._mix(self.realize(x, mask, context=context, context_mask=context_mask))

    def realize(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        *,
        context: Tensor | None = None,
        context_mask: Tensor | None = None,
    ) -> Realization:
        if context is None:
            if context_mask is not None:
                raise InputError("context_mask needs a context.")
            return super().realize(x, mask)
        self._check_input(x, mask)
        if self.conditioning is None:
            raise InputError("A context acts through the conditioning, which conditioning='none' removes.")
        if context.ndim != 3 or context.shape[::2] != x.shape[::2] or not context.shape[1]:
            raise InputError(
                f"context must be ({len(x)}, length, {self.dim}) and not empty, not {tuple(context.shape)}."
            )
        check_mask(context, context_mask, "context_mask")
        v = self.in_proj(zero_padding(context, context_mask))[..., -self.dim :]
        spectra = ContextSpectra(self.conditioning, v, context_mask, self.backend)
        return masked_readout(self._featurize(zero_padding(x, mask), mask, context=spectra), mask)

    def _featurize(
        self, x: Tensor, mask: Tensor | None, start: int = 0, context: ContextSpectra | None = None
    ) -> Realization:
        streams = self.in_proj(x)
        g_out, g_in, v = self.short_conv(streams, mask).chunk(3, dim=-1)  # (B, L, D)
        samples = torch.arange(len(x), device=x.device)[:, None].expand(x.shape[:2])
        main = _per_length(partial(self._main, context), mask, samples, streams[..., -self.dim :], g_in, g_out)
        branches = {"main": (main, per_channel(v))}
        if self.residual is not None:
            branches["residual"] = _per_length(self._residual, mask, x), per_channel(x)
        return Realization(branches, lambda mixed: project(self.out_proj, join_channels(*mixed.values())))

    def _main(
        self,
        context: ContextSpectra | None,
        mask: Tensor | None,
        samples: Tensor,
        v: Tensor,
        g_in: Tensor,
        g_out: Tensor,
    ) -> Operator:
        length = v.shape[1]
        response = self.static(length)  # (D, bins)
        if context is not None:
            response = context.at(length)[samples[:, 0]].mT + response
        elif self.conditioning is not None:
            response = self.conditioning(v, mask, self.backend).mT + response  # (B, D, bins)
        return SpectralFilter(
            response, transform=self.transform, length=length, pre_gate=g_in.mT, post_gate=g_out.mT, mask=mask
        )

    def _residual(self, mask: Tensor | None, x: Tensor) -> Operator:
        assert self.residual is not None
        batch, length, _ = x.shape
        return SpectralFilter(self.residual(length), transform=self.transform, length=length, batch=batch, mask=mask)


class StaticResponse(nn.Module):
    """`F h + β`, (D, bins): the skip term is the same gain on every bin."""

    def __init__(self, dim: int, seq_len: int, options: FilterOptions, transform: Transform) -> None:
        super().__init__()
        self.transform = transform
        self.filter = ImplicitFilter(dim, seq_len, options)
        self.skip = nn.Parameter(torch.randn(dim))

    def forward(self, length: int) -> Tensor:
        return spectrum(self.filter(length)[None], self.transform)[0] + self.skip[:, None]


def _per_length(build: Callable[..., Operator], mask: Tensor | None, *streams: Tensor) -> Operator:
    """The transform depends on the length, so a padded batch needs an operator for each."""
    if mask is None:
        return build(None, *streams)
    parts = [(group, build(*map(group.take, (mask, *streams)))) for group in group_by_length(mask)]
    return Ragged(parts, mask=mask)

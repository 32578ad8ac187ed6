"""Implement Orchid (Karami and Ghodsi, arXiv 2402.18508), a long convolution whose kernel depends on the input.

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

import math

import torch
from torch import Tensor, nn

from ess import Realization
from ess.operators import Operator, RaggedFilter, SpectralFilter
from zoo.mixers.base import SEQ_LEN, StructuredMixer, join_channels, per_channel, project
from zoo.mixers.decoding.state import Chunk
from zoo.mixers.layers.implicit_filter import DECAY, FilterKind, FilterOptions
from zoo.mixers.layers.masking import masked_readout, zero_padding
from zoo.mixers.layers.short_conv import ShortConv
from zoo.mixers.orchid.conditioning import Conditioning, ConditioningKind, Padding, Placement, Sigma
from zoo.mixers.orchid.domain import Domain
from zoo.mixers.registry import register_mixer
from zoo.ops.dispatch.op import BackendName
from zoo.ops.fftconv.api import Transform, check_backend
from zoo.ops.precision import to_autocast_dtype
from zoo.ops.shapes import as_bool_mask
from zoo.ops.shortconv.api import gated_short_conv
from zoo.utils.errors import InputError, check_choice, check_positive


@register_mixer("orchid")
class Orchid(StructuredMixer):
    """A gated long convolution whose kernel depends on the input.

    Args:
        dim: The number of channels in and out.
        seq_len: The usual sequence length. Longer inputs work too: this only sets the time scale of implicit filters.
        causal: Only False is allowed, since the kernel reads the whole input.
        conditioning: How the kernel depends on the input: `type1` by a spectrum's magnitude, `type2` by the
            cross-correlation of two, or `none` for the ablation.
        transform: The transform in which the kernel is made and applied.
        sigma: The nonlinearity of `type2`.
        placement: The two conditioning convolutions: one in each domain (`both`), or both in `time` or in `frequency`.
        conditioning_taps: The taps of each conditioning convolution.
        conditioning_padding: With `circular` and the `dft`, the kernel is exactly shift-invariant.
        conditioning_scale: A fixed factor on the conditioned part of the kernel. At 1, that part drowns out the
            band filters of `filter_kind=bands`.
        residual: Add a second, ungated long convolution beside the main one. The authors' code has it on.
        short_conv: The taps of the short depthwise convolution.
        filter_kind: An `implicit` filter, which the next four options shape, or learned `bands` for raw waveforms.
        filter_width: The hidden width of the implicit filter's MLP.
        filter_features: The positional features that the MLP reads: an odd number, at least 3. The authors' code has 3.
        filter_frequency: The initial frequency of the MLP's sine activations.
        filter_decay: The range, over channels, of the rates at which the filter's window decays.
        filter_period: Half of the channels' filters oscillate with this period, in tokens. With 3, they follow codons.
        filter_stretch: Stretch the filters over this many times the length, to carry trained weights to that length.
        backend: How the ops run. `auto` takes the fastest way, and `zoo list` shows the others.
    """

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
        conditioning_scale: float = 1.0,
        residual: bool = False,
        short_conv: int = 3,
        filter_kind: FilterKind = "implicit",
        filter_width: int = 64,
        filter_features: int = 5,
        filter_frequency: float = 1.0,
        filter_decay: tuple[float, float] = DECAY,
        filter_period: float | None = None,
        filter_stretch: float = 1.0,
        backend: BackendName = "auto",
    ) -> None:
        if causal:
            raise InputError(
                "Orchid cannot be causal: its kernel is computed from the whole input. "
                "For a causal long convolution, use mixer=causal_orchid, hyena or m2."
            )
        super().__init__(dim, seq_len, causal, backend)
        check_positive(
            short_conv=short_conv, conditioning_taps=conditioning_taps, conditioning_scale=conditioning_scale
        )
        check_choice("conditioning", conditioning, ConditioningKind)
        check_choice("transform", transform, Transform)
        check_choice("sigma", sigma, Sigma)
        check_choice("placement", placement, Placement)
        check_choice("conditioning_padding", conditioning_padding, Padding)
        check_backend(backend, transform)
        if sigma != "identity" and conditioning != "type2":
            raise InputError(f"sigma={sigma} acts only with conditioning=type2.")
        filters = FilterOptions(
            filter_width,
            filter_features,
            filter_frequency,
            filter_decay,
            filter_stretch,
            filter_kind,
            period=filter_period,
        )
        self.transform = transform
        self.in_proj = nn.Linear(dim, 3 * dim)
        self.short_conv = ShortConv(3 * dim, short_conv)
        self.static = StaticResponse(dim, seq_len, filters)
        self.residual = StaticResponse(dim, seq_len, filters) if residual else None
        self.conditioning = None
        if conditioning != "none":
            self.conditioning = Conditioning(
                dim,
                conditioning,
                transform,
                sigma,
                placement,
                conditioning_taps,
                conditioning_padding,
                conditioning_scale,
            )
        self.out_proj = nn.Linear(dim, dim)

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        mask: Tensor | None = None,
        *,
        seq_idx: Tensor | None = None,
        context: Tensor | None = None,
        context_mask: Tensor | None = None,
    ) -> Tensor:
        """Map (B, L, D) to (B, L, D), with zeros where `mask` is False.

        `context` is (B, any length, D), with its own mask. It takes the place of `x` in deciding the kernel.
        """
        mask, context_mask = self._check_inputs(x, mask, context, context_mask)
        if context is None:
            return super().forward(x, mask, seq_idx=seq_idx)
        if seq_idx is not None:
            raise InputError(
                "context cannot be combined with seq_idx, since it applies to a whole row. "
                "Pad the sequences instead of packing them."
            )
        if self._is_redescribed:
            return self._mix(self.realize(x, mask, context=context, context_mask=context_mask))
        return zero_padding(self._forward(zero_padding(x, mask), mask, context, context_mask), mask)

    def realize(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        *,
        context: Tensor | None = None,
        context_mask: Tensor | None = None,
    ) -> Realization:
        mask, context_mask = self._check_inputs(x, mask, context, context_mask)
        return masked_readout(self._featurize(zero_padding(x, mask), mask, None, context, context_mask), mask)

    def _forward(
        self, x: Tensor, mask: Tensor | None, context: Tensor | None = None, context_mask: Tensor | None = None
    ) -> Tensor:
        x = to_autocast_dtype(x)
        domain = Domain(self.transform, x, mask, self.backend)
        needs_v = self.conditioning is not None and context is None
        streams = project(self.in_proj, x, self.backend)
        g_out, z, *v = self.short_conv(streams, mask, self.backend, gated_short_conv, post_gate=0, with_values=needs_v)
        y = domain.filter(z, self._response(domain, v[0] if needs_v else None, context, context_mask), g_out)
        if self.residual is not None:
            y = y + domain.filter(x, self.residual(domain), None)
        return project(self.out_proj, y, self.backend)

    def _featurize(
        self,
        x: Tensor,
        mask: Tensor | None,
        chunk: Chunk | None = None,
        context: Tensor | None = None,
        context_mask: Tensor | None = None,
    ) -> Realization:
        def operator(response: Tensor, **gates: Tensor) -> Operator:
            if mask is not None:
                return RaggedFilter(response.mT, transform=self.transform, mask=mask, **gates)
            return SpectralFilter(
                response.mT, transform=self.transform, length=x.shape[1], batch=len(x), mask=None, **gates
            )

        streams = project(self.in_proj, x, self.backend)
        domain = Domain(self.transform, streams, mask, self.backend)
        g_out, g_in, v = self.short_conv(streams, mask, self.backend).chunk(3, dim=-1)  # (B, L, D)
        response = self._response(domain, streams[..., -self.dim :], context, context_mask)
        branches = {"main": (operator(response, pre_gate=g_in.mT, post_gate=g_out.mT), per_channel(v))}
        if self.residual is not None:
            branches["residual"] = operator(self.residual(domain)), per_channel(x)
        return Realization(branches, lambda mixed: project(self.out_proj, join_channels(*mixed.values()), self.backend))

    def _response(
        self, domain: Domain, v: Tensor | None, context: Tensor | None, context_mask: Tensor | None
    ) -> Tensor:
        """Return the frequency response `F h₀ + H_θ + β`, (B or 1, bins, D)."""
        static = self.static(domain)
        if self.conditioning is None:
            return static
        if context is None:
            return self.conditioning(v, domain, static)
        v = project(self.in_proj, zero_padding(context, context_mask), self.backend)[..., -self.dim :]
        own_domain = Domain(self.transform, v, context_mask, self.backend)
        return domain.resample(self.conditioning(v, own_domain), own_domain) + static

    def _check_inputs(
        self, x: Tensor, mask: Tensor | None, context: Tensor | None, context_mask: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        """Check `x`, the context and their masks, and return both masks as bool."""
        mask = self._check_input(x, mask)
        if context is None:
            if context_mask is not None:
                raise InputError("context_mask needs a context.")
            return mask, None
        if self.conditioning is None:
            raise InputError(
                "context has no effect with conditioning='none'. Use 'type1' or 'type2', or pass no context."
            )
        if context.ndim != 3 or context.shape[::2] != x.shape[::2] or not context.shape[1]:
            raise InputError(
                f"context must be ({len(x)}, length, {self.dim}) and not empty, not {tuple(context.shape)}."
            )
        return mask, as_bool_mask(context, context_mask, "context_mask")


class StaticResponse(nn.Module):
    """Compute the response `F h + β`, (B or 1, bins, D). The skip term is the same gain on every bin."""

    def __init__(self, dim: int, seq_len: int, options: FilterOptions) -> None:
        super().__init__()
        self.options, self.filter = options, options.build(dim, seq_len)
        # The orthonormal transform multiplies by about √(2 / L). That must not shrink bands, or a stretched filter.
        self.scale = math.sqrt(options.stretch * (seq_len / 2 if options.kind == "bands" else 1))
        self.skip = nn.Parameter(torch.empty(dim))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.options.reset_skip(self.skip)

    def forward(self, domain: Domain) -> Tensor:
        return domain.analyse_taps(self.scale * self.filter(domain.length, domain.backend).T) + self.skip

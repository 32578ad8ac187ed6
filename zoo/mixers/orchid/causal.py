"""Implement a causal Orchid. It is our own construction: Orchid's authors name the lack of one as a limit.

    g_out, g_in, v = in_proj(x)
    H_n = c_f(|F c_t(v[:n])|),    h_n[lag] = (H_n[0] + 2 Σ_k H_n[k] cos(π k lag / n)) / 2n for lags below n
    g_out, g_in, v = short_conv(g_out, g_in, v)
    z = g_in ⊙ v
    y[t] = out_proj(g_out ⊙ ((h₀ + h_n) ∗ z + β ⊙ z))[t]    for n ≤ t < 2n

`n` starts at `min_prefix` and doubles. `H_n` is Orchid's type 1 conditioning on the first `n` tokens alone, `F` the
DCT, and `h_n` the causal half of the kernel with that response. `h₀` is Hyena's filter, so without `h_n` this is Hyena,
as it is before `min_prefix`. Each convolution is half as long as the next, so together they cost two or three.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ess import Realization
from ess.operators import PiecewiseConvolution
from zoo.mixers.base import SEQ_LEN, StructuredMixer, join_channels, per_channel, project
from zoo.mixers.decoding.convolution import Online, convolve, restart
from zoo.mixers.decoding.history import History
from zoo.mixers.decoding.state import Chunk
from zoo.mixers.execute import piecewise_conv
from zoo.mixers.layers.implicit_filter import DECAY, FilterOptions, LongConv
from zoo.mixers.layers.masking import left_aligned, zero_padding
from zoo.mixers.layers.short_conv import ShortConv
from zoo.mixers.orchid.conditioning import Conditioning
from zoo.mixers.orchid.domain import Domain
from zoo.mixers.registry import register_mixer
from zoo.ops.dispatch.op import BackendName
from zoo.ops.precision import upcast
from zoo.ops.shortconv.api import gated_short_conv
from zoo.utils.errors import InputError, check_positive


@register_mixer("causal_orchid")
class CausalOrchid(StructuredMixer):
    """A gated long convolution whose kernel depends on a prefix of the input, which doubles along the sequence.

    Args:
        dim: The number of channels in and out.
        seq_len: The usual sequence length. Longer inputs work too: this only sets the time scale of implicit filters.
        causal: Only True is allowed. The bidirectional form is `orchid`.
        min_prefix: The shortest prefix that conditions a kernel. Positions before it get the static filter alone.
        conditioning_taps: The taps of each conditioning convolution.
        short_conv: The taps of the short depthwise convolution.
        filter_width: The hidden width of the implicit filter's MLP.
        filter_features: The positional features that the MLP reads: an odd number, at least 3.
        filter_frequency: The initial frequency of the MLP's sine activations.
        filter_decay: The range, over channels, of the rates at which the filter's window decays.
        filter_stretch: Stretch the filters over this many times the length, to carry trained weights to that length.
        backend: How the ops run. `auto` takes the fastest way, and `zoo list` shows the others.
    """

    def __init__(
        self,
        dim: int,
        seq_len: int = SEQ_LEN,
        *,
        causal: bool = True,
        min_prefix: int = 16,
        conditioning_taps: int = 3,
        short_conv: int = 3,
        filter_width: int = 64,
        filter_features: int = 5,
        filter_frequency: float = 1.0,
        filter_decay: tuple[float, float] = DECAY,
        filter_stretch: float = 1.0,
        backend: BackendName = "auto",
    ) -> None:
        if not causal:
            raise InputError("causal_orchid reads only the past. Use orchid to read both ways, or set causal to true.")
        super().__init__(dim, seq_len, causal, backend)
        check_positive(min_prefix=min_prefix, conditioning_taps=conditioning_taps, short_conv=short_conv)
        filters = FilterOptions(filter_width, filter_features, filter_frequency, filter_decay, filter_stretch)
        self.min_prefix = min_prefix
        self.in_proj = nn.Linear(dim, 3 * dim)
        self.short_conv = ShortConv(3 * dim, short_conv)
        self.static = LongConv(dim, seq_len, filters, causal=True)
        self.conditioning = Conditioning(dim, "type1", "dct", "identity", "both", conditioning_taps, "zeros")
        self.out_proj = nn.Linear(dim, dim)

    def _featurize(self, x: Tensor, mask: Tensor | None, chunk: Chunk | None = None) -> Realization:
        streams = project(self.in_proj, x, self.backend)
        g_out, g_in, v = self.short_conv(streams, mask, self.backend).chunk(3, dim=-1)  # (B, L, D)
        kernels = self._kernels(zero_padding(streams[..., -self.dim :], mask), mask)
        op = PiecewiseConvolution(kernels, pre_gate=g_in.mT, post_gate=g_out.mT, mask=mask)
        return Realization(
            {"main": (op, per_channel(v))},
            lambda mixed: project(self.out_proj, join_channels(mixed["main"]), self.backend),
        )

    def _forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        g_out, z, v = self._streams(x, mask)
        return project(self.out_proj, g_out * self._convolve(z, v, mask), self.backend)

    def _advance(self, x: Tensor, mask: Tensor | None, chunk: Chunk) -> Tensor:
        """Decode a chunk with the samples' current kernels while all are valid.

        Otherwise convolve the whole past again.
        """
        streams, before, end = project(self.in_proj, x, self.backend), chunk.before, chunk.start + x.shape[1]
        g_out, g_in, v = self.short_conv(streams, mask, self.backend, chunk=chunk).chunk(3, dim=2)
        z = upcast(zero_padding(g_in * v, mask)).mT
        online: Any = before.get("online", Online())
        values = before.get("values", History()).then(zero_padding(streams.narrow(2, 2 * self.dim, self.dim), mask).mT)
        starts = before.get("starts")  # each sample's first real position so far, or None where all are 0
        if mask is not None and (starts is not None or chunk.start == 0):
            own = chunk.start + (mask.cumsum(1) == 0).sum(1)
            starts = own if starts is None else torch.where(starts < chunk.start, starts, own)

        is_current = mask is None and not chunk.is_fresh
        if is_current and end <= online.filter.taps.shape[2]:
            y, online = convolve(z, online.filter.taps, online, self.backend)
        else:
            online, values, is_current = Online(online.inputs.then(z).joined()), values.joined(), False
            real = None if starts is None else torch.arange(end, device=x.device) >= starts[:, None]
            y = self._convolve(online.inputs.past.mT, values.past.mT, real).mT[..., chunk.start :]
        if not is_current or end == online.filter.taps.shape[2]:
            values = values.joined()
            online = restart(online.inputs, self._next_kernel(values.past.mT, starts), self.backend)[1]
        chunk.after |= {"online": online, "values": values, "starts": starts}
        return project(self.out_proj, g_out * y.mT, self.backend)

    def _next_kernel(self, v: Tensor, starts: Tensor | None) -> Tensor:
        """Return each sample's kernel for the position after `v`, with lags as far as all of them stay in use."""
        firsts = [0] * len(v) if starts is None else starts.tolist()
        prefixes = [max(self._prefixes(v.shape[1] - first + 1), default=0) for first in firsts]
        lags = min(first + (2 * n or self.min_prefix) for first, n in zip(firsts, prefixes, strict=True))
        static = self.static(v[:, :1].expand(-1, lags, -1), None, None, self.backend).weights
        kernel = static.expand(len(v), -1, -1).clone()
        for n in set(prefixes) - {0}:
            rows = [row for row, own in enumerate(prefixes) if own == n]
            prefix = torch.stack([v[row, firsts[row] : firsts[row] + n] for row in rows])
            kernel[rows, :, :n] += self._conditioned_taps(prefix)
        return kernel

    def _streams(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Return `g_out`, `z`, and `v` before its short convolution. Each is (B, L, D), and zero where masked."""
        return self.short_conv(
            project(self.in_proj, x, self.backend), mask, self.backend, gated_short_conv, post_gate=0, with_values=True
        )

    def _convolve(self, z: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        return piecewise_conv(left_aligned(z, mask), self._kernels(v, mask), mask, self.backend)

    def _kernels(self, v: Tensor, mask: Tensor | None) -> list[Tensor]:
        """Return the static kernel and one for each prefix.

        Each is (B or 1, D, lags), with a lag for every position up to the last that it serves.
        """
        v, static = left_aligned(v, mask), self.static(v, None, None, self.backend).weights
        conditioned = [
            _with_taps(static[..., : 2 * n], self._conditioned_taps(v[:, :n])) for n in self._prefixes(v.shape[1])
        ]
        if not conditioned and torch.is_grad_enabled():  # DDP needs a gradient for every weight
            static = static + 0 * self._conditioned_taps(torch.zeros_like(v[:1, :1])).sum()
        return [static[..., : self.min_prefix], *conditioned]

    def _prefixes(self, length: int) -> list[int]:
        prefixes, n = [], self.min_prefix
        while n < length:
            prefixes.append(n)
            n *= 2
        return prefixes

    def _conditioned_taps(self, prefix: Tensor) -> Tensor:
        """Compute the taps `h_n` from a prefix of n tokens: (B, n, D) -> (B, D, n)."""
        n = prefix.shape[1]
        response = upcast(self.conditioning(prefix, Domain("dct", prefix, None, self.backend))).mT
        return torch.fft.irfft(F.pad(response, (0, 1)), 2 * n)[..., :n]


def _with_taps(static: Tensor, taps: Tensor) -> Tensor:
    return static + F.pad(taps, (0, static.shape[-1] - taps.shape[-1]))

"""Implement Hyena (Poli et al., arXiv 2302.10866).

    x₀, x₁, v = short_conv(in_proj(x))
    y = out_proj(x₀ ⊙ Conv(x₁ ⊙ v)),    Conv(z) = h ∗ z + β ⊙ z

That is order 2. Each further order adds a gate and a filter: `x₀ ⊙ Conv(x₁ ⊙ Conv(x₂ ⊙ v))`.
Order 1 has no inner gate: `x₀ ⊙ Conv(v)`.
"""

from torch import Tensor, nn

from ess import Realization
from ess.operators import Product
from zoo.mixers.base import SEQ_LEN, StructuredMixer, join_channels, per_channel, project
from zoo.mixers.decoding.state import Chunk
from zoo.mixers.execute import apply_filter
from zoo.mixers.layers.implicit_filter import DECAY, FilterKind, FilterOptions, LongConv
from zoo.mixers.layers.short_conv import ShortConv
from zoo.mixers.registry import register_mixer
from zoo.ops.dispatch.op import BackendName
from zoo.ops.shortconv.api import gated_short_conv
from zoo.utils.errors import check_positive


@register_mixer("hyena")
class Hyena(StructuredMixer):
    """Gated long convolutions with implicit filters.

    Args:
        dim: The number of channels in and out.
        seq_len: The usual sequence length. Longer inputs work too: this only sets the time scale of implicit filters.
        causal: Whether a position sees only itself and the past. An encoder wants False.
        order: The number of gates. Above 2, each filter has its own MLP and the whole range of `filter_decay`; the
            authors' code shares one MLP, and spreads one range over all filters.
        short_conv: The taps of the short depthwise convolution.
        filter_kind: An `implicit` filter, which the next four options shape, or learned `bands` for raw waveforms.
        filter_width: The hidden width of the implicit filter's MLP.
        filter_features: The positional features that the MLP reads: an odd number, at least 3.
        filter_frequency: The initial frequency of the MLP's sine activations.
        filter_decay: The range, over channels, of the rates at which the filter's window decays.
        filter_period: Half of the channels' filters oscillate with this period, in tokens. With 3, they follow codons.
        filter_stretch: Stretch the filters over this many times the length, to carry trained weights to that length.
        filter_shift: What is added to the window, so that distant tokens never fade out. HyenaDNA has 0.05.
        filter_positions: Keep the features and the window of this many lags with the weights, as HyenaDNA does. The
            filter is zero beyond them. None computes them for any length.
        backend: How the ops run. `auto` takes the fastest way, and `zoo list` shows the others.
    """

    def __init__(
        self,
        dim: int,
        seq_len: int = SEQ_LEN,
        *,
        causal: bool = True,
        order: int = 2,
        short_conv: int = 3,
        filter_kind: FilterKind = "implicit",
        filter_width: int = 64,
        filter_features: int = 5,
        filter_frequency: float = 1.0,
        filter_decay: tuple[float, float] = DECAY,
        filter_period: float | None = None,
        filter_stretch: float = 1.0,
        filter_shift: float = 0.0,
        filter_positions: int | None = None,
        backend: BackendName = "auto",
    ) -> None:
        super().__init__(dim, seq_len, causal, backend)
        check_positive(order=order, short_conv=short_conv)
        self.order = order
        filters = FilterOptions(
            filter_width,
            filter_features,
            filter_frequency,
            filter_decay,
            filter_stretch,
            filter_kind,
            filter_shift,
            filter_positions,
            filter_period,
        )
        self.in_proj = nn.Linear(dim, (order + 1) * dim)
        self.short_conv = ShortConv((order + 1) * dim, short_conv)
        self.convs = nn.ModuleList(LongConv(dim, seq_len, filters, causal=causal) for _ in range(max(order - 1, 1)))
        self.out_proj = nn.Linear(dim, dim)

    def _featurize(self, x: Tensor, mask: Tensor | None, chunk: Chunk | None = None) -> Realization:
        streams = self.short_conv(project(self.in_proj, x, self.backend), mask, self.backend, chunk=chunk)
        outer_gate, *inner_gates, v = streams.split(self.dim, dim=-1)  # (B, L, D)
        factors = [
            conv(x, mask, chunk, self.backend, pre_gate=gate, post_gate=outer_gate if conv is self.convs[-1] else None)
            for conv, gate in zip(self.convs, inner_gates[::-1] or [None], strict=True)
        ]
        return Realization(
            {"main": (factors[0] if len(factors) == 1 else Product(factors), per_channel(v))},
            lambda mixed: project(self.out_proj, join_channels(mixed["main"]), self.backend),
        )

    def _forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        if self.order != 2:
            return super()._forward(x, mask)
        streams = project(self.in_proj, x, self.backend)
        gate, z = self.short_conv(streams, mask, self.backend, gated_short_conv, post_gate=0)
        y = apply_filter(self.convs[0](x, None, None, self.backend, post_gate=gate), z, self.backend)
        return project(self.out_proj, y, self.backend)

"""Implement the Monarch Mixer's sequence layer, as released in M2-BERT (Fu et al., arXiv 2310.12109).

    x₁, x₂, v = short_conv(in_proj(x))
    y = out_proj(x₂ ⊙ Conv₁(x₁ ⊙ v) + Conv₂(x)),    Conv(z) = k ∗ z + β ⊙ z

Its Monarch matrices along the sequence are fixed to the DFT, so each `Conv` is an FFT convolution.
Its block-diagonal channel mixer is an option of the block: `mlp="block_diagonal"`.
"""

from torch import Tensor, nn

from ess import Realization
from zoo.mixers.base import SEQ_LEN, StructuredMixer, join_channels, per_channel, project
from zoo.mixers.decoding.state import Chunk
from zoo.mixers.execute import apply_filter
from zoo.mixers.layers.implicit_filter import DECAY, FilterKind, FilterOptions, LongConv
from zoo.mixers.layers.short_conv import ShortConv
from zoo.mixers.registry import register_mixer
from zoo.ops.dispatch.op import BackendName
from zoo.ops.precision import to_autocast_dtype
from zoo.ops.shortconv.api import gated_short_conv
from zoo.utils.errors import check_positive


@register_mixer("m2")
class M2(StructuredMixer):
    """Monarch Mixer: a gated long convolution beside a plain one.

    Args:
        dim: The number of channels in and out.
        seq_len: The usual sequence length. Longer inputs work too: this only sets the time scale of implicit filters.
        causal: Whether a position sees only itself and the past. An encoder wants False.
        residual: Add a second, ungated long convolution beside the main one.
        short_conv: The taps of the short depthwise convolution.
        filter_kind: An `implicit` filter, which the next four options shape, or learned `bands` for raw waveforms.
        filter_width: The hidden width of the implicit filter's MLP.
        filter_features: The positional features that the MLP reads: an odd number, at least 3.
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
        residual: bool = True,
        short_conv: int = 3,
        filter_kind: FilterKind = "implicit",
        filter_width: int = 128,
        filter_features: int = 5,
        filter_frequency: float = 10.0,
        filter_decay: tuple[float, float] = DECAY,
        filter_period: float | None = None,
        filter_stretch: float = 1.0,
        backend: BackendName = "auto",
    ) -> None:
        super().__init__(dim, seq_len, causal, backend)
        check_positive(short_conv=short_conv)
        filters = FilterOptions(
            filter_width,
            filter_features,
            filter_frequency,
            filter_decay,
            filter_stretch,
            filter_kind,
            period=filter_period,
        )
        self.in_proj = nn.Linear(dim, 3 * dim)
        self.short_conv = ShortConv(3 * dim, short_conv)
        self.conv = LongConv(dim, seq_len, filters, causal=causal)
        self.residual_conv = LongConv(dim, seq_len, filters, causal=causal) if residual else None
        self.out_proj = nn.Linear(dim, dim)

    def _featurize(self, x: Tensor, mask: Tensor | None, chunk: Chunk | None = None) -> Realization:
        streams = project(self.in_proj, x, self.backend)
        x1, x2, v = self.short_conv(streams, mask, self.backend, chunk=chunk).chunk(3, dim=-1)  # (B, L, D)
        branches = {"main": (self.conv(x, mask, chunk, self.backend, pre_gate=x1, post_gate=x2), per_channel(v))}
        if self.residual_conv is not None:
            branches["residual"] = self.residual_conv(x, mask, chunk, self.backend), per_channel(x)
        return Realization(branches, lambda mixed: project(self.out_proj, join_channels(*mixed.values()), self.backend))

    def _forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        x = to_autocast_dtype(x)
        streams = project(self.in_proj, x, self.backend)
        x2, z = self.short_conv(streams, mask, self.backend, gated_short_conv, post_gate=1)
        y = apply_filter(self.conv(x, None, None, self.backend, post_gate=x2), z, self.backend)
        if self.residual_conv is not None:
            y = y + apply_filter(self.residual_conv(x, None, None, self.backend), x, self.backend)
        return project(self.out_proj, y, self.backend)

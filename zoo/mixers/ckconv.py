"""Implement CKConv (Romero et al., arXiv 2102.02611), a convolution whose taps come from a sine MLP of the lag.

    y = out_proj(GELU(h ∗ u + β ⊙ u)),    u = short_conv(x)

The filter is Hyena's, without its window. It is one per channel, where the paper's also mixes channels.
"""

import torch.nn.functional as F
from torch import Tensor, nn

from ess import Realization
from zoo.mixers.base import SEQ_LEN, StructuredMixer, join_channels, per_channel, project
from zoo.mixers.decoding.state import Chunk
from zoo.mixers.layers.implicit_filter import FilterOptions, LongConv
from zoo.mixers.layers.short_conv import optional_short_conv
from zoo.mixers.registry import register_mixer
from zoo.ops.dispatch.op import BackendName
from zoo.ops.precision import to_autocast_dtype


@register_mixer("ckconv")
class CKConv(StructuredMixer):
    """A long convolution with an implicit filter, and no gates.

    Args:
        dim: The number of channels in and out.
        seq_len: The usual sequence length. Longer inputs work too: this only sets the time scale of implicit filters.
        causal: Whether a position sees only itself and the past. An encoder wants False.
        short_conv: The taps of a short depthwise convolution, or 0 for none.
        filter_width: The hidden width of the implicit filter's MLP.
        filter_features: The positional features that the MLP reads: an odd number, at least 3.
        filter_frequency: The initial frequency of the MLP's sine activations.
        filter_stretch: Stretch the filters over this many times the length, to carry trained weights to that length.
        backend: How the ops run. `auto` takes the fastest way, and `zoo list` shows the others.
    """

    def __init__(
        self,
        dim: int,
        seq_len: int = SEQ_LEN,
        *,
        causal: bool = True,
        short_conv: int = 0,
        filter_width: int = 64,
        filter_features: int = 5,
        filter_frequency: float = 1.0,
        filter_stretch: float = 1.0,
        backend: BackendName = "auto",
    ) -> None:
        super().__init__(dim, seq_len, causal, backend)
        filters = FilterOptions(filter_width, filter_features, filter_frequency, decay=(0, 0), stretch=filter_stretch)
        self.short_conv = optional_short_conv(dim, short_conv)
        self.conv = LongConv(dim, seq_len, filters, causal=causal)
        self.out_proj = nn.Linear(dim, dim)

    def _featurize(self, x: Tensor, mask: Tensor | None, chunk: Chunk | None = None) -> Realization:
        u = to_autocast_dtype(x)
        if self.short_conv is not None:
            u = self.short_conv(u, mask, self.backend, chunk=chunk)
        return Realization(
            {"main": (self.conv(x, mask, chunk, self.backend), per_channel(u))},
            lambda mixed: project(self.out_proj, F.gelu(join_channels(mixed["main"])), self.backend),
        )

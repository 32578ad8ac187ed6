"""Performer (Choromanski et al., arXiv 2009.14794): softmax attention, estimated by positive random features.

    q, k, v = short_conv(in_proj(x))
    φ(z) = exp(Ω z' − |z'|² / 2),    z' = z / P^¼
    y = out_proj(Σ_j φ(q) · φ(k_j) v_j / Σ_j φ(q) · φ(k_j))

`Ω` is Gaussian with orthogonal blocks, and is drawn once. The denominator is one more channel of values, so the
operator leaves it out, as GLA's leaves out its norm. Each query's features are scaled to a sum of 1, which cancels.
A key's features have a floor, and no running maximum is taken out, so very long keys all look alike.
"""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from ess import Realization, Recurrence
from zoo.mixers.base import SEQ_LEN, StructuredMixer, project
from zoo.mixers.layers.short_conv import optional_short_conv
from zoo.mixers.registry import register_mixer
from zoo.ops.dispatch.op import Backend
from zoo.ops.precision import no_autocast, upcast
from zoo.utils.errors import check_divides, check_positive

MIN_FEATURE = 1e-6  # the features of a long key underflow


@register_mixer("performer")
class Performer(StructuredMixer):
    """Linear attention with positive random features and a denominator.

    Args:
        dim: The number of channels in and out.
        seq_len: The usual length. It is no limit, and sets only the time scale of implicit filters.
        causal: Whether a position sees only itself and the past. An encoder wants False.
        heads: The number of heads, which must divide `dim`.
        state_size: The random features of a head, which are the state per channel.
        short_conv: The taps of a short depthwise convolution, or 0 for none.
        backend: The form of the ops: `auto`, `torch`, `triton`, `torch-fftconv` or `reference`.
    """

    directions: Tensor

    def __init__(
        self,
        dim: int,
        seq_len: int = SEQ_LEN,
        *,
        causal: bool = True,
        heads: int = 4,
        state_size: int = 64,
        short_conv: int = 0,
        backend: Backend = "auto",
    ) -> None:
        super().__init__(dim, seq_len, causal, backend)
        check_positive(heads=heads, state_size=state_size)
        check_divides("heads", heads, "dim", dim)
        self.heads, self.state_size, width = heads, state_size, dim // heads
        self.in_proj = nn.Linear(dim, 3 * dim)
        self.short_conv = optional_short_conv(3 * dim, short_conv)
        self.out_proj = nn.Linear(dim, dim)
        blocks = [nn.init.orthogonal_(upcast(torch.empty(width, width))) for _ in range(0, state_size, width)]
        lengths = torch.randn(state_size, width).norm(dim=1, keepdim=True)
        self.register_buffer("directions", torch.cat(blocks)[:state_size].to(lengths.dtype) * lengths)  # Ω

    def _featurize(self, x: Tensor, mask: Tensor | None, start: int = 0) -> Realization:
        streams = self.in_proj(x)
        if self.short_conv is not None:
            streams = self.short_conv(streams, mask, self.backend)
        q, k, v = rearrange(streams, "b l (three h p) -> three b h l p", three=3, h=self.heads)
        with no_autocast(x.device):
            q, k = (upcast(z) * z.shape[-1] ** -0.25 for z in (q, k))
            directions = self.directions.to(q.dtype).T
            query = (q @ directions).softmax(-1)
            key = torch.exp(k @ directions - k.square().sum(-1, keepdim=True) / 2) + MIN_FEATURE
        op = Recurrence(query, key, key.new_zeros(1, 1, 1, 1), causal=self.causal, mask=mask)
        return Realization({"main": (op, F.pad(v, (0, 1), value=1))}, lambda mixed: self._read_out(mixed["main"]))

    def _read_out(self, sums: Tensor) -> Tensor:
        o, weight = sums[..., :-1], sums[..., -1:]
        o = o / torch.where(weight > 0, weight, 1)  # a masked position has no weight
        return project(self.out_proj, rearrange(o, "b h l p -> b l (h p)"))

    def _entries_kept(self, state_size: int) -> dict[str, slice]:
        return {"directions": slice(state_size)}

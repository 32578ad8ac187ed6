"""Implement multi-head attention with rotary positions. Per head:

q, k, v = short_conv(in_proj(x))
y = out_proj(softmax(RoPE(q) RoPE(k)ᵀ / √P) v)
"""

from torch import Tensor, nn

from ess import Realization
from ess.operators import Softmax
from zoo.mixers.base import SEQ_LEN, StructuredMixer, project
from zoo.mixers.decoding.state import Chunk
from zoo.mixers.layers.short_conv import optional_short_conv
from zoo.mixers.registry import register_mixer
from zoo.ops.dispatch.op import BackendName
from zoo.ops.rope.api import apply_rope
from zoo.utils.errors import InputError, check_divides, check_positive


@register_mixer("attention")
class Attention(StructuredMixer):
    """Softmax attention with rotary positions and an optional sliding window.

    Args:
        dim: The number of channels in and out.
        seq_len: The usual sequence length. Longer inputs work too: this only sets the time scale of implicit filters.
        causal: Whether a position sees only itself and the past. An encoder wants False.
        heads: The number of heads, which must divide `dim`.
        rotary: Apply rotary position embeddings (RoPE) to queries and keys.
        window: A position sees only those less than this far away. None sees all.
        short_conv: The taps of a short depthwise convolution, or 0 for none.
        backend: How the ops run. `auto` takes the fastest way, and `zoo list` shows the others.
    """

    def __init__(
        self,
        dim: int,
        seq_len: int = SEQ_LEN,
        *,
        causal: bool = True,
        heads: int = 4,
        rotary: bool = True,
        window: int | None = None,
        short_conv: int = 0,
        backend: BackendName = "auto",
    ) -> None:
        super().__init__(dim, seq_len, causal, backend)
        check_positive(heads=heads, window=window)
        check_divides("heads", heads, "dim", dim)
        if rotary and dim // heads % 2:
            raise InputError(
                f"Rotary positions need an even dim / heads, not {dim} / {heads}. Change one, or set rotary to false."
            )
        self.heads, self.rotary, self.window = heads, rotary, window
        self.in_proj = nn.Linear(dim, 3 * dim)
        self.short_conv = optional_short_conv(3 * dim, short_conv)
        self.out_proj = nn.Linear(dim, dim)

    def _featurize(self, x: Tensor, mask: Tensor | None, chunk: Chunk | None = None) -> Realization:
        streams = project(self.in_proj, x, self.backend)
        if self.short_conv is not None:
            streams = self.short_conv(streams, mask, self.backend, chunk=chunk)
        q, k, v = streams.unflatten(-1, (3, self.heads, -1)).unbind(2)  # (B, L, H, P)
        if self.rotary:
            start = 0 if chunk is None else chunk.start
            q, k = apply_rope(q, start, self.backend), apply_rope(k, start, self.backend)
        op = Softmax(q.transpose(1, 2), k.transpose(1, 2), causal=self.causal, window=self.window, mask=mask)
        return Realization(
            {"main": (op, v.transpose(1, 2))},
            lambda mixed: project(self.out_proj, mixed["main"].transpose(1, 2).flatten(2), self.backend),
        )

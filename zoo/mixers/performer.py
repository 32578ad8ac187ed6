"""Implement Performer (Choromanski et al., arXiv 2009.14794): softmax attention estimated by positive random features.

    q, k, v = short_conv(in_proj(x))
    φ(z) = exp(Ω z' − |z'|² / 2),    z' = z / P^¼
    y = out_proj(Σ_j φ(q) · φ(k_j) v_j / Σ_j φ(q) · φ(k_j))

`Ω` is Gaussian with orthogonal blocks, and is drawn once. The features of a long key underflow, so each feature of the
keys is divided by its running sum, and that of the queries multiplied by it, in log space. The state is then a running
mean, and the operator's rows sum to 1. The sums cancel and get no gradient: the denominator, which is one more channel
of values, carries it.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ess import Realization, Recurrence
from zoo.mixers.base import SEQ_LEN, StructuredMixer, project
from zoo.mixers.decoding.recurrence import advance_state
from zoo.mixers.decoding.state import Chunk
from zoo.mixers.execute import scan
from zoo.mixers.layers.short_conv import optional_short_conv
from zoo.mixers.registry import register_mixer
from zoo.ops.dispatch.op import BackendName
from zoo.ops.precision import no_autocast, upcast
from zoo.utils.errors import InputError, check_divides, check_positive

LOG_ZERO = -1e30  # finite, since the logs are subtracted from each other
MIN_LOG_DECAY = -100.0  # its exponential is 0 in float32


@register_mixer("performer")
class Performer(StructuredMixer):
    """Linear attention with positive random features and a denominator.

    Args:
        dim: The number of channels in and out.
        seq_len: The usual sequence length. Longer inputs work too: this only sets the time scale of implicit filters.
        causal: Whether a position sees only itself and the past. An encoder wants False.
        heads: The number of heads, which must divide `dim`.
        state_size: The random features of a head, which are the state per channel.
        short_conv: The taps of a short depthwise convolution, or 0 for none.
        feature_floor: A constant added to each feature of a key. Above 0 it departs from the formula, and keys with a
            large norm all look alike.
        backend: How the ops run. `auto` takes the fastest way, and `zoo list` shows the others.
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
        feature_floor: float = 0.0,
        backend: BackendName = "auto",
    ) -> None:
        super().__init__(dim, seq_len, causal, backend)
        check_positive(heads=heads, state_size=state_size)
        check_divides("heads", heads, "dim", dim)
        if feature_floor < 0:
            raise InputError(f"feature_floor must be at least 0, not {feature_floor}.")
        self.heads, self.state_size, self.feature_floor = heads, state_size, feature_floor
        self.in_proj = nn.Linear(dim, 3 * dim)
        self.short_conv = optional_short_conv(3 * dim, short_conv)
        self.out_proj = nn.Linear(dim, dim)
        self.register_buffer("directions", torch.empty(state_size, dim // heads))  # Ω
        self.reset_parameters()

    def reset_parameters(self) -> None:
        count, width = self.directions.shape
        blocks = [nn.init.orthogonal_(upcast(self.directions.new_empty(width, width))) for _ in range(0, count, width)]
        lengths = torch.randn_like(self.directions).norm(dim=1, keepdim=True)
        self.directions.copy_(torch.cat(blocks)[:count] * lengths)

    def _featurize(self, x: Tensor, mask: Tensor | None, chunk: Chunk | None = None) -> Realization:
        q, k, values = self._streams(x, mask)
        op, _ = self._recurrence(q, k, mask, None)
        op.query = _normalised(
            op.query, scan(op, values[..., -1:], None, self.backend)[0]
        )  # the divisor is 1, but it carries a gradient
        return Realization({"main": (op, values)}, lambda mixed: self._read_out(mixed["main"]))

    def _forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        q, k, values = self._streams(x, mask)
        return self._read_out(scan(self._recurrence(q, k, mask, None)[0], values, None, self.backend)[0])

    def _advance(self, x: Tensor, mask: Tensor | None, chunk: Chunk) -> Tensor:
        q, k, values = self._streams(x, mask, chunk)
        op, chunk.after["log_sums"] = self._recurrence(q, k, mask, chunk.before.get("log_sums"))
        sums, chunk.after["main"] = advance_state(op, values, chunk.before.get("main"), self.backend)
        return self._read_out(sums)

    def _streams(self, x: Tensor, mask: Tensor | None, chunk: Chunk | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Return the queries, the keys, and the values with a last channel of ones, each (B, H, L, ·)."""
        streams = project(self.in_proj, x, self.backend)
        if self.short_conv is not None:
            streams = self.short_conv(streams, mask, self.backend, chunk=chunk)
        q, k, v = streams.unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        return q, k, F.pad(v, (0, 1), value=1)

    def _recurrence(
        self, q: Tensor, k: Tensor, mask: Tensor | None, before: Tensor | None
    ) -> tuple[Recurrence, Tensor]:
        """Return the operator, and the log of each feature's sum over all keys, (B, H, 1, N).

        `before` is that log sum over the earlier chunks.
        """
        with no_autocast(q.device):
            q, k = (upcast(z) * z.shape[-1] ** -0.25 for z in (q, k))
            directions = self.directions.to(q.dtype).T
            log_query, log_key = q @ directions, k @ directions - k.square().sum(-1, keepdim=True) / 2
        if self.feature_floor:
            log_key = torch.logaddexp(log_key, log_key.new_full((), math.log(self.feature_floor)))
        if mask is not None:
            log_key = torch.where(mask[:, None, :, None], log_key, LOG_ZERO)
        if self.causal:
            before = torch.full_like(log_key[:, :, :1], LOG_ZERO) if before is None else before
            log_sums = torch.cat([before, log_key.detach()], dim=2).logcumsumexp(2)
            log_sums, log_decay = log_sums[:, :, 1:], (-log_sums.diff(dim=2)).clamp(MIN_LOG_DECAY, 0)
        else:
            log_sums, log_decay = log_key.detach().logsumexp(2, keepdim=True), log_key.new_zeros(1, 1, 1, 1)
        query, key = (log_query + log_sums).softmax(-1), (log_key - log_sums).exp()
        return Recurrence(query, key, log_decay, causal=self.causal, mask=mask), log_sums[:, :, -1:].clone()

    def _read_out(self, sums: Tensor) -> Tensor:
        o = _normalised(sums[..., :-1], sums[..., -1:])
        return project(self.out_proj, o.transpose(1, 2).flatten(2), self.backend)

    def _entries_kept(self, state_size: int) -> dict[str, slice]:
        return {"directions": slice(state_size)}


def _normalised(sums: Tensor, weight: Tensor) -> Tensor:
    return sums / torch.where(weight > 0, weight, 1)  # a masked position has no weight

"""Implement Mamba-3 (`state-spaces/mamba`), in its form with one input and one output. Per head:

    z, u, B, C, δ, a, l, θ = in_proj(x)
    Δ = softplus(δ + dt_bias),    α = exp(−Δ softplus(a)),    λ = sigmoid(l)
    k = R_t (RMSNorm(B) + B_bias),    q = R_t (RMSNorm(C) + C_bias)
    R_t turns the first half of the entries, in pairs, by the angles Σ_{s≤t} π tanh(θ_s) Δ_s
    S_t = α_t S_{t−1} + (1 − λ_t) Δ_t α_t k_{t−1} u_{t−1}ᵀ + λ_t Δ_t k_t u_tᵀ
    y = out_proj((S_tᵀ q_t + D u_t) ⊙ SiLU(z))

So a token is written twice: by its own position, and by the next. The operator is a linear attention whose keys carry
both weights, and the readout takes the second off the diagonal again.

Departures: all heads share one B and one C, as the authors' do by default. Their form with several inputs (MIMO) and
their optional output norm are left out. The short convolution is ours. Where it is not causal, both scans take the
same keys.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ess import Realization, Recurrence
from zoo.mixers.base import SEQ_LEN, StructuredMixer, project
from zoo.mixers.decoding.state import Chunk
from zoo.mixers.layers.masking import zero_padding
from zoo.mixers.layers.short_conv import optional_short_conv
from zoo.mixers.mamba import initial_steps
from zoo.mixers.mamba2 import GroupedRMSNorm
from zoo.mixers.registry import register_mixer
from zoo.ops.dispatch.op import BackendName
from zoo.ops.precision import upcast, widest_dtype
from zoo.utils.errors import InputError, check_divides, check_positive

MIN_RATE = 1e-4  # of the decay


@register_mixer("mamba3")
class Mamba3(StructuredMixer):
    """A selective state-space model whose state also turns, by angles that depend on the input.

    Args:
        dim: The number of channels in and out.
        seq_len: The usual sequence length. Longer inputs work too: this only sets the time scale of implicit filters.
        causal: Whether a position sees only itself and the past. An encoder wants False.
        heads: The number of heads, which must divide the inner width.
        state_size: The state per inner channel, at least 4. Half of its entries are rotated.
        expand: The inner width, as a multiple of `dim`.
        short_conv: The taps of a short depthwise convolution, or 0 for none, as its authors have it.
        backend: How the ops run. `auto` takes the fastest way, and `zoo list` shows the others.
    """

    def __init__(
        self,
        dim: int,
        seq_len: int = SEQ_LEN,
        *,
        causal: bool = True,
        heads: int = 4,
        state_size: int = 64,
        expand: int = 2,
        short_conv: int = 0,
        backend: BackendName = "auto",
    ) -> None:
        super().__init__(dim, seq_len, causal, backend)
        check_positive(heads=heads, expand=expand)
        check_divides("heads", heads, "expand × dim", inner := expand * dim)
        if state_size < 4:
            raise InputError(
                f"state_size must be at least 4, as half of the state is rotated in pairs; got {state_size}."
            )
        self.heads, self.state_size, self.angles = heads, state_size, state_size // 4
        self.widths = [inner, state_size, state_size]  # u, B, C
        self.state_beside_operators = inner + heads * (state_size + self.angles)  # the last value, key and angles
        self.in_proj = nn.Linear(dim, inner + sum(self.widths) + 3 * heads + self.angles, bias=False)
        self.short_conv = optional_short_conv(sum(self.widths), short_conv)
        self.dt_bias = nn.Parameter(torch.empty(heads))
        self.B_bias = nn.Parameter(torch.empty(heads, 1, state_size))
        self.C_bias = nn.Parameter(torch.empty(heads, 1, state_size))
        self.D = nn.Parameter(torch.empty(heads))
        self.reset_parameters()
        self.B_norm, self.C_norm = GroupedRMSNorm(state_size, 1), GroupedRMSNorm(state_size, 1)
        self.out_proj = nn.Linear(inner, dim, bias=False)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.dt_bias.copy_(initial_steps(self.dt_bias).expm1().log())  # the inverse of softplus
        for parameter in (self.B_bias, self.C_bias, self.D):
            parameter.fill_(1)

    def _featurize(self, x: Tensor, mask: Tensor | None, chunk: Chunk | None = None) -> Realization:
        widths = [self.widths[0], sum(self.widths), 3 * self.heads, self.angles]
        z, streams, gates, speed = project(self.in_proj, x, self.backend).split(widths, dim=-1)
        if self.short_conv is not None:
            streams = zero_padding(self.short_conv(streams, mask, self.backend, chunk=chunk), mask)
        u, B, C = streams.split(self.widths, dim=-1)
        values = u.unflatten(2, (self.heads, -1)).transpose(1, 2)

        step, rate, share = upcast(gates).chunk(3, dim=-1)  # (B, L, H)
        step = F.softplus(step + self.dt_bias)
        log_decay = -(step * F.softplus(rate).clamp(min=MIN_RATE)).mT[..., None]
        step, share = zero_padding(step, mask).mT[..., None], share.sigmoid().mT[..., None]  # (B, H, L, 1)
        own_weight, previous_weight = share * step, (1 - share) * step
        next_weight = F.pad(previous_weight, (0, 0, 0, 1))[:, :, 1:]

        angles = self._sum_angles(upcast(speed).tanh()[:, None] * step, chunk)
        cos, sin = angles.cos(), angles.sin()
        key = _turn_pairs(self.B_norm(upcast(B), self.backend)[:, None] + self.B_bias, cos, sin)
        query = _turn_pairs(self.C_norm(upcast(C), self.backend)[:, None] + self.C_bias, cos, sin)
        if chunk is not None:
            _write_across_chunks(chunk, key, values, previous_weight)

        op = Recurrence(query, key * (own_weight + next_weight), log_decay, skip=self.D, causal=self.causal, mask=mask)
        too_early = next_weight * (query * key).sum(-1, keepdim=True) * values
        return Realization({"main": (op, values)}, lambda mixed: self._read_out(mixed["main"] - too_early, z))

    def _sum_angles(self, half_turns: Tensor, chunk: Chunk | None) -> Tensor:
        """Add up the angles along the sequence, (B, H, L, N / 4). A long sum in float32 would lose the phase."""
        total = half_turns.to(widest_dtype(half_turns.device)).cumsum(2)
        if chunk is not None:
            total = total + chunk.before.get("half_turns", 0)
            chunk.after["half_turns"] = total[:, :, -1:].clone()
        return math.pi * (total - 2 * (total.detach() / 2).floor()).to(half_turns.dtype)

    def _read_out(self, o: Tensor, z: Tensor) -> Tensor:
        return project(self.out_proj, o.transpose(1, 2).flatten(2) * F.silu(z), self.backend)

    def _entries_kept(self, state_size: int) -> dict[str, object]:
        widths = [self.widths[0], *self.widths, 3 * self.heads, self.angles]
        z, u, B, C, gates, speed = torch.arange(sum(widths)).split(widths)
        streams, first = torch.cat([u, B[:state_size], C[:state_size]]), (..., slice(state_size))
        return {
            "in_proj.weight": torch.cat([z, streams, gates, speed[: state_size // 4]]),
            **dict.fromkeys(["short_conv.weight", "short_conv.bias"], streams - len(z)),
            **dict.fromkeys(["B_bias", "C_bias", "B_norm.weight", "C_norm.weight"], first),
        }

    def no_weight_decay(self) -> set[str]:
        return {"B_bias", "C_bias"}


def _turn_pairs(features: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate entries 2n and 2n + 1 by angle n. Entries beyond the angles stay as they are."""
    turning, still = features.split([2 * cos.shape[-1], features.shape[-1] - 2 * cos.shape[-1]], dim=-1)
    even, odd = turning.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.cat([even * cos - odd * sin, even * sin + odd * cos, still], dim=-1)  # q · k ignores the order


def _write_across_chunks(chunk: Chunk, key: Tensor, values: Tensor, previous_weight: Tensor) -> None:
    """Write the last chunk's last token a second time, now that its weight is known, and keep this chunk's."""
    if chunk.start:
        last_key, last_value = chunk.before["last"]
        state = chunk.before["main"] + (previous_weight[:, :, :1] * last_key).mT * last_value
        chunk.before = chunk.before | {"main": state}
    chunk.after["last"] = key[:, :, -1:].clone(), values[:, :, -1:].clone()

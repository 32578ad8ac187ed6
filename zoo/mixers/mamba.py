"""Implement Mamba (Gu and Dao, arXiv 2312.00752). Per channel of the inner width E:

    u, z = in_proj(x)
    u = SiLU(conv1d(u))
    δ, B, C = x_proj(u),    Δ = softplus(dt_proj(δ)),    A = −exp(A_log)
    s_t = exp(Δ_t A) ⊙ s_{t−1} + Δ_t B_t u_t
    y = out_proj((C_t · s_t + D u_t) ⊙ SiLU(z))

The parameters keep their upstream names, so a state dict of transformers' `MambaMixer` loads.

From the authors' initialisation, Mamba sits at guessing on recall for thousands of steps: `C · B` is unrelated to
whether two tokens match, and the state fades within the context. `mimetic` starts it as a linear attention, with
`B = C`, `Δ` near 1 and a small `A` (Trockman et al., arXiv 2410.11135). We add a short convolution that starts as
a sum of a token and the one before, so that a question resembles the position of its answer.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ess import Realization
from ess.operators import SelectiveScan
from zoo.mixers.base import SEQ_LEN, StructuredMixer, join_channels, per_channel, project
from zoo.mixers.decoding.state import Chunk, constant
from zoo.mixers.layers.masking import zero_padding
from zoo.mixers.layers.short_conv import BigramConv, ShortConv
from zoo.mixers.registry import register_mixer
from zoo.ops.activation.api import activate
from zoo.ops.dispatch.op import BackendName
from zoo.ops.mamba.api import selective_scan
from zoo.ops.precision import upcast
from zoo.utils.errors import check_positive

MIMETIC_DECAY = 0.01  # the factor on the authors' initial A


def initial_steps(like: Tensor) -> Tensor:
    """Draw a log-uniform Δ from 0.001 to 0.1 for each entry of `like`."""
    return upcast(torch.empty_like(like)).uniform_(math.log(1e-3), math.log(1e-1)).exp()


class StepProjection(nn.Linear):
    """This is Mamba's `dt_proj`, whose bias sets the initial Δ.

    Once `reset_steps` has set the bias, every reset sets it again, in whatever order the modules are reset.
    """

    _has_steps = False

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self._has_steps:
            self.reset_steps()

    @torch.no_grad()
    def reset_steps(self) -> None:
        self.bias.copy_(self._initial_steps().expm1().log())  # the inverse of softplus
        self._has_steps = True

    def _initial_steps(self) -> Tensor:
        return initial_steps(self.bias)


class UnitStepProjection(StepProjection):
    def _initial_steps(self) -> Tensor:
        return upcast(torch.ones_like(self.bias))


class TiedProjection(nn.Linear):
    """This `x_proj` starts with equal weights for `B` and `C`."""

    def __init__(self, inner: int, rank: int, state_size: int) -> None:
        self.state_size = state_size
        super().__init__(inner, rank + 2 * state_size, bias=False)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.weight[-self.state_size :] = self.weight[-2 * self.state_size : -self.state_size]


@register_mixer("mamba")
class Mamba(StructuredMixer):
    """A selective state-space model, with decays of its own for every channel.

    Args:
        dim: The number of channels in and out.
        seq_len: The usual sequence length. Longer inputs work too: this only sets the time scale of implicit filters.
        causal: Whether a position sees only itself and the past. An encoder wants False.
        state_size: The state per inner channel, N in the paper.
        expand: The inner width, as a multiple of `dim`.
        short_conv: The taps of the short depthwise convolution.
        mimetic: Start as a linear attention, which learns recall far sooner. False is the authors' initialisation.
        backend: How the ops run. `auto` takes the fastest way, and `zoo list` shows the others.
    """

    def __init__(
        self,
        dim: int,
        seq_len: int = SEQ_LEN,
        *,
        causal: bool = True,
        state_size: int = 16,
        expand: int = 2,
        short_conv: int = 4,
        mimetic: bool = False,
        backend: BackendName = "auto",
    ) -> None:
        super().__init__(dim, seq_len, causal, backend)
        check_positive(state_size=state_size, expand=expand, short_conv=short_conv)
        inner, rank = expand * dim, math.ceil(dim / 16)
        self.state_size, self.widths = state_size, [rank, state_size, state_size]  # δ, B, C
        self.mimetic = mimetic
        self.in_proj = nn.Linear(dim, 2 * inner, bias=False)
        self.conv1d = (BigramConv if mimetic else ShortConv)(inner, short_conv)
        if mimetic:
            self.x_proj: nn.Linear = TiedProjection(inner, rank, state_size)
        else:
            self.x_proj = nn.Linear(inner, sum(self.widths), bias=False)
        self.dt_proj = (UnitStepProjection if mimetic else StepProjection)(rank, inner)
        self.A_log = nn.Parameter(torch.empty(inner, state_size))
        self.D = nn.Parameter(torch.empty(inner))
        self.out_proj = nn.Linear(inner, dim, bias=False)
        self.dt_proj.reset_steps()
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.A_log.copy_(upcast(torch.ones_like(self.A_log)).cumsum(1).log())  # A = −1, …, −N
        if self.mimetic:
            self.A_log.add_(math.log(MIMETIC_DECAY))
        self.D.fill_(1)

    def _streams(self, x: Tensor, mask: Tensor | None, chunk: Chunk | None = None) -> tuple[Tensor, ...]:
        """Return the scan's inputs: u, Δ before its softplus, A, B, C and z."""
        u, z = project(self.in_proj, x, self.backend).chunk(2, dim=-1)  # (B, L, E)
        u = self.conv1d(u, mask, self.backend, chunk=chunk, silu=True)
        low_rank_delta, B, C = project(self.x_proj, u, self.backend).split_with_sizes(self.widths, 2)
        return (
            u,
            project(self.dt_proj, low_rank_delta, self.backend),
            constant(chunk, "A", lambda: -upcast(self.A_log).exp()),
            B,
            C,
            z,
        )

    def _forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        u, delta, A, B, C, z = self._streams(x, mask)
        B = zero_padding(B, mask)  # so a masked position writes nothing
        y, _ = selective_scan(
            u, delta, A, B, C, self.D, z, delta_softplus=True, causal=self.causal, backend=self.backend
        )
        return project(self.out_proj, y, self.backend)

    def _featurize(self, x: Tensor, mask: Tensor | None, chunk: Chunk | None = None) -> Realization:
        u, delta, A, B, C, z = self._streams(x, mask, chunk)
        step = activate(upcast(delta), "softplus", self.backend)
        op = SelectiveScan(step.mT, A, B, C, self.D, causal=self.causal, mask=mask)
        return Realization(
            {"main": (op, per_channel(u))},
            lambda mixed: project(self.out_proj, join_channels(mixed["main"]) * F.silu(z), self.backend),
        )

    def _entries_kept(self, state_size: int) -> dict[str, Any]:
        step, key, query = torch.arange(sum(self.widths)).split(self.widths)
        rows = torch.cat([step, key[:state_size], query[:state_size]])
        return {"x_proj.weight": rows, "A_log": (..., slice(state_size))}  # these start as the slowest decays

    def no_weight_decay(self) -> set[str]:
        return {"A_log", "D"}

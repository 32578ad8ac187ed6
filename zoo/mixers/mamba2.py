"""Implement Mamba-2 (Dao and Gu, arXiv 2405.21060), which is linear attention with one decay per head. Per head:

    z, uBC, δ = in_proj(x)
    u, B, C = SiLU(conv1d(uBC)),    Δ = softplus(δ + dt_bias),    A = −exp(A_log)
    S_t = exp(Δ_t A) S_{t−1} + Δ_t B_t u_tᵀ
    y = out_proj(RMSNorm((S_tᵀ C_t + D u_t) ⊙ SiLU(z)))

The heads of a group share B, C and the norm. The parameters keep their upstream names, so a state dict of transformers'
`Mamba2Mixer` loads.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ess import Realization, Recurrence
from zoo.mixers.base import SEQ_LEN, StructuredMixer, project
from zoo.mixers.decoding.state import Chunk, constant
from zoo.mixers.layers.short_conv import ShortConv
from zoo.mixers.mamba import initial_steps
from zoo.mixers.registry import register_mixer
from zoo.ops.activation.api import activate
from zoo.ops.dispatch.op import BackendName
from zoo.ops.norm.api import norm
from zoo.ops.precision import upcast
from zoo.utils.errors import check_divides, check_positive

NORM_EPS = 1e-5


class GroupedRMSNorm(nn.RMSNorm):
    """Apply an RMSNorm to each group of channels, with a weight for every channel."""

    def __init__(self, dim: int, groups: int) -> None:
        super().__init__(dim, eps=NORM_EPS)
        self.groups = groups

    def forward(self, x: Tensor, backend: str = "auto") -> Tensor:
        if self.groups == 1:
            return norm(x, self.weight, eps=NORM_EPS, backend=backend)
        by_group = x.unflatten(-1, (self.groups, -1))
        return norm(by_group, x.new_ones(by_group.shape[-1]), eps=NORM_EPS, backend=backend).flatten(-2) * self.weight


@register_mixer("mamba2")
class Mamba2(StructuredMixer):
    """A selective state-space model with one decay per head.

    Args:
        dim: The number of channels in and out.
        seq_len: The usual sequence length. Longer inputs work too: this only sets the time scale of implicit filters.
        causal: Whether a position sees only itself and the past. An encoder wants False.
        heads: The number of heads, which must divide the inner width.
        groups: The number of groups of heads. The heads of a group share B, C and the norm.
        state_size: The state per inner channel, N in the paper.
        expand: The inner width, as a multiple of `dim`.
        short_conv: The taps of the short depthwise convolution.
        backend: How the ops run. `auto` takes the fastest way, and `zoo list` shows the others.
    """

    def __init__(
        self,
        dim: int,
        seq_len: int = SEQ_LEN,
        *,
        causal: bool = True,
        heads: int = 4,
        groups: int = 1,
        state_size: int = 64,
        expand: int = 2,
        short_conv: int = 4,
        backend: BackendName = "auto",
    ) -> None:
        super().__init__(dim, seq_len, causal, backend)
        check_positive(heads=heads, groups=groups, state_size=state_size, expand=expand, short_conv=short_conv)
        check_divides("heads", heads, "expand × dim", inner := expand * dim)
        check_divides("groups", groups, "heads", heads)
        self.heads, self.groups, self.state_size = heads, groups, state_size
        self.widths = [inner, groups * state_size, groups * state_size]  # u, B, C
        self.in_proj = nn.Linear(dim, inner + sum(self.widths) + heads, bias=False)
        self.conv1d = ShortConv(sum(self.widths), short_conv)
        self.dt_bias = nn.Parameter(torch.empty(heads))
        self.A_log = nn.Parameter(torch.empty(heads))
        self.D = nn.Parameter(torch.empty(heads))
        self.reset_parameters()
        self.norm = GroupedRMSNorm(inner, groups)
        self.out_proj = nn.Linear(inner, dim, bias=False)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.dt_bias.copy_(initial_steps(self.dt_bias).expm1().log())  # the inverse of softplus
        self.A_log.uniform_(1, 16).log_()
        self.D.fill_(1)

    def _featurize(self, x: Tensor, mask: Tensor | None, chunk: Chunk | None = None) -> Realization:
        z, streams, step = project(self.in_proj, x, self.backend).split(
            [self.widths[0], sum(self.widths), self.heads], dim=-1
        )
        u, key, query = self.conv1d(streams, mask, self.backend, chunk=chunk, silu=True).split_with_sizes(
            self.widths, 2
        )
        op = Recurrence(
            self._by_head(query),
            self._by_head(key),
            constant(chunk, "A", lambda: -upcast(self.A_log).exp()[None, :, None, None]),
            step=activate(upcast(step) + self.dt_bias, "softplus", self.backend).mT,  # (B, H, L)
            skip=self.D,
            causal=self.causal,
            mask=mask,
        )
        values = u.unflatten(2, (self.heads, -1)).transpose(1, 2)
        return Realization({"main": (op, values)}, lambda mixed: self._read_out(mixed["main"], z))

    def _by_head(self, features: Tensor) -> Tensor:
        """Give each head the features of its group: (B, L, groups · N) -> (B, H or 1, L, N)."""
        features = features.unflatten(2, (self.groups, -1)).transpose(1, 2)
        return features if self.groups == 1 else features.repeat_interleave(self.heads // self.groups, dim=1)

    def _read_out(self, o: Tensor, z: Tensor) -> Tensor:
        return project(
            self.out_proj, self.norm(upcast(o.transpose(1, 2).flatten(2)) * F.silu(z), self.backend), self.backend
        )

    def _entries_kept(self, state_size: int) -> dict[str, Tensor]:
        widths = [self.widths[0], *self.widths, self.heads]
        z, u, key, query, step = torch.arange(sum(widths)).split(widths)
        streams = torch.cat([u, *(rows.view(self.groups, -1)[:, :state_size].flatten() for rows in (key, query))])
        convolved = dict.fromkeys(["conv1d.weight", "conv1d.bias"], streams - len(z))
        return convolved | {"in_proj.weight": torch.cat([z, streams, step])}

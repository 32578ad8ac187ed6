"""Implement Gated DeltaNet (Yang, Kautz and Hatamizadeh, arXiv 2412.06464). Per head:

q, k, v = SiLU(short_conv(in_proj(x))), with q and k scaled to length 1
β_t = sigmoid(W_β x_t),    a_t = exp(−exp(A_log) softplus(W_a x_t + dt_bias))
S_t = (I − β_t k_t k_tᵀ) diag(a_t) S_{t−1} + β_t k_t v_tᵀ
y = out_proj(RMSNorm(S_tᵀ q_t / √N) ⊙ SiLU(W_r x))

gate      a_t
scalar    one value per head
vector    one per entry of the state, as in Kimi Delta Attention, and at least e⁻⁴
none      1, which is DeltaNet

With `allow_neg_eigval`, β_t is doubled, so a step can reflect the state (Grazzi et al., arXiv 2411.12537).
"""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ess import Realization
from ess.operators import DeltaRule
from zoo.mixers.base import SEQ_LEN, StructuredMixer, project
from zoo.mixers.decoding.state import Chunk, constant
from zoo.mixers.gla import MIN_LOG_DECAY, GatedRMSNorm, first_entries, gated_readout
from zoo.mixers.layers.short_conv import optional_short_conv
from zoo.mixers.mamba import initial_steps
from zoo.mixers.registry import register_mixer
from zoo.ops.activation.api import activate
from zoo.ops.dispatch.op import BackendName
from zoo.ops.norm.api import norm
from zoo.ops.precision import upcast
from zoo.utils.errors import check_choice, check_divides, check_positive

Gate = Literal["scalar", "vector", "none"]


@register_mixer("gated_deltanet")
class GatedDeltaNet(StructuredMixer):
    """Linear attention that overwrites what its state holds under a key, with a decay that depends on the input.

    Args:
        dim: The number of channels in and out.
        seq_len: The usual sequence length. Longer inputs work too: this only sets the time scale of implicit filters.
        causal: Whether a position sees only itself and the past. An encoder wants False.
        heads: The number of heads, which must divide `dim`.
        state_size: The key width of a head, which is the state per channel. None is `dim / heads`.
        gate: The decay: `scalar` for one per head, `vector` for one per entry of the state, or `none` for DeltaNet.
        allow_neg_eigval: Let a step flip the sign of what the state holds under its key, which parity needs.
        short_conv: The taps of the short depthwise convolution, or 0 for none.
        bigram_conv: Start the short convolution as a sum of a token and the one before, so recall is learned sooner.
        backend: How the ops run. `auto` takes the fastest way, and `zoo list` shows the others.
    """

    def __init__(
        self,
        dim: int,
        seq_len: int = SEQ_LEN,
        *,
        causal: bool = True,
        heads: int = 4,
        state_size: int | None = None,
        gate: Gate = "scalar",
        allow_neg_eigval: bool = False,
        short_conv: int = 4,
        bigram_conv: bool = False,
        backend: BackendName = "auto",
    ) -> None:
        super().__init__(dim, seq_len, causal, backend)
        check_positive(heads=heads, state_size=state_size)
        check_divides("heads", heads, "dim", dim)
        check_choice("gate", gate, Gate)
        self.heads, self.state_size, self.gate = heads, state_size or dim // heads, gate
        self.allow_neg_eigval = allow_neg_eigval
        self.widths = [heads * self.state_size, heads * self.state_size, dim]  # q, k, v
        self.in_proj = nn.Linear(dim, sum(self.widths), bias=False)
        self.short_conv = optional_short_conv(sum(self.widths), short_conv, bigram=bigram_conv)
        self.beta_proj = nn.Linear(dim, heads, bias=False)
        if gate != "none":
            decays = heads if gate == "scalar" else heads * self.state_size
            self.decay_proj = nn.Linear(dim, decays, bias=False)  # W_a
            self.dt_bias = nn.Parameter(torch.empty(decays))
            self.A_log = nn.Parameter(torch.empty(heads))
        self.out_gate = nn.Linear(dim, dim, bias=False)  # W_r
        self.norm = GatedRMSNorm(dim // heads, eps=1e-5)
        self.out_proj = nn.Linear(dim, dim, bias=False)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        if self.gate != "none":
            self.dt_bias.copy_(initial_steps(self.dt_bias).expm1().log())  # the inverse of softplus
            self.A_log.uniform_(1, 16).log_()

    def _featurize(self, x: Tensor, mask: Tensor | None, chunk: Chunk | None = None) -> Realization:
        streams = project(self.in_proj, x, self.backend)
        streams = (
            F.silu(streams)
            if self.short_conv is None
            else self.short_conv(streams, mask, self.backend, chunk=chunk, silu=True)
        )
        size = self.state_size
        q_and_k, v = streams.split_with_sizes([2 * self.widths[0], self.dim], 2)
        q_and_k = torch.unflatten(upcast(q_and_k), 2, (-1, size))
        v = torch.unflatten(v, 2, (self.heads, -1)).transpose(1, 2)
        # With this gain, an RMSNorm gives length 1.
        gain = constant(chunk, "gain", lambda: q_and_k.new_full((size,), size**-0.5))
        q, k = norm(q_and_k, gain, eps=1e-6 / size, backend=self.backend).transpose(1, 2).chunk(2, dim=1)
        beta = upcast(project(self.beta_proj, x, self.backend)).sigmoid().mT  # (B, H, L)
        if self.allow_neg_eigval:
            beta = 2 * beta
        op = DeltaRule(q * size**-0.5, k, beta, self._log_decay(x, chunk), causal=self.causal, mask=mask)
        op.min_log_decay = MIN_LOG_DECAY if self.gate == "vector" else None
        gate = project(self.out_gate, x, self.backend)
        return Realization(
            {"main": (op, v)}, lambda mixed: gated_readout(mixed["main"], gate, self.norm, self.out_proj, self.backend)
        )

    def _log_decay(self, x: Tensor, chunk: Chunk | None) -> Tensor:
        """Return `log a_t`, in a shape that broadcasts to (B, H, L, N)."""
        if self.gate == "none":
            return upcast(x.new_zeros(1, 1, 1, 1))
        step = upcast(project(self.decay_proj, x, self.backend)) + self.dt_bias
        step = torch.unflatten(activate(step, "softplus", self.backend), 2, (self.heads, -1))
        log_decay = constant(chunk, "A", lambda: -upcast(self.A_log).exp()[:, None]) * step
        return (log_decay.clamp(min=MIN_LOG_DECAY) if self.gate == "vector" else log_decay).transpose(1, 2)

    def _entries_kept(self, state_size: int) -> dict[str, Tensor]:
        return first_entries(self.widths, self.heads, state_size, ["decay_proj.weight", "dt_bias"])

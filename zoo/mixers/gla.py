"""Implement gated linear attention (Yang et al., arXiv 2312.06635) and its simpler relatives. Per head:

S_t = diag(a_t) S_{t−1} + k_t v_tᵀ
o_t = S_tᵀ q_t / √N
y = out_proj(RMSNorm(o) ⊙ SiLU(W_r x))

gate      a_t
vector    sigmoid(W₂ W₁ x_t + b)^(1/16), with W₁ of rank 16, and at least e⁻⁴
scalar    the same, with one value per head
s6        exp(−(1 … N)/α ⊙ softplus(W₂ W₁ x_t))
static    sigmoid(w)^(1/16); registered as `wla`
none      1; registered as `la`
fixed     1 − 2^(−5−head); with rotary q and k, registered as `retnet` (Sun et al., arXiv 2307.08621)
"""

from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ess import Realization, Recurrence
from zoo.mixers.base import SEQ_LEN, StructuredMixer, project
from zoo.mixers.decoding.state import Chunk, constant
from zoo.mixers.layers.fast_call import fast_call
from zoo.mixers.layers.short_conv import optional_short_conv
from zoo.mixers.registry import register_mixer
from zoo.ops.activation.api import activate
from zoo.ops.dispatch.op import BackendName
from zoo.ops.norm.api import norm
from zoo.ops.precision import upcast, working_dtype
from zoo.ops.rope.api import apply_rope
from zoo.utils.errors import check_choice, check_divides, check_positive

Gate = Literal["vector", "scalar", "s6", "static", "none", "fixed"]
FROM_THE_INPUT = ("vector", "scalar", "s6")
GATE_RANK = 16
GATE_TEMPERATURE = 16  # starts the decays near 0.96
MIN_LOG_DECAY = -4.0  # reached at a logit of −64. With this bound, a chunk of 32 positions cannot overflow


@register_mixer("gla")
class GLA(StructuredMixer):
    """Linear attention with a decay that depends on the input.

    Args:
        dim: The number of channels in and out.
        seq_len: The usual sequence length. Longer inputs work too: this only sets the time scale of implicit filters.
        causal: Whether a position sees only itself and the past. An encoder wants False.
        heads: The number of heads, which must divide `dim`.
        state_size: The key width of a head, which is the state per channel. None is `dim / heads`.
        gate: The decay. From the input: `vector`, `scalar` (one per head) or `s6` (Mamba's). Else `static` (learned, as
            in `wla`), `fixed` (as in `retnet`) or `none` (as in `la`).
        s6_alpha: The divisor of the `s6` gate's decay rates. With a larger one, the state forgets more slowly.
        short_conv: The taps of a short depthwise convolution, or 0 for none.
        bigram_conv: Start the short convolution as a sum of a token and the one before, so recall is learned sooner.
        rotary: Apply rotary position embeddings (RoPE) to queries and keys.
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
        gate: Gate = "vector",
        s6_alpha: float = 16.0,
        short_conv: int = 0,
        bigram_conv: bool = False,
        rotary: bool = False,
        backend: BackendName = "auto",
    ) -> None:
        super().__init__(dim, seq_len, causal, backend)
        check_positive(heads=heads, state_size=state_size, s6_alpha=s6_alpha)
        check_divides("heads", heads, "dim", dim)
        self.heads, self.state_size, self.gate, self.rotary = heads, state_size or dim // heads, gate, rotary
        self.widths = [heads * self.state_size, heads * self.state_size, dim]  # q, k, v
        self.in_proj = nn.Linear(dim, sum(self.widths), bias=False)
        self.short_conv = optional_short_conv(sum(self.widths), short_conv, bigram=bigram_conv)
        self.decay = Decay(dim, heads, self.state_size, gate, s6_alpha)
        self.out_gate = nn.Linear(dim, dim)  # W_r
        self.norm = GatedRMSNorm(dim // heads, eps=1e-5)
        self.out_proj = nn.Linear(dim, dim, bias=False)

    def _featurize(self, x: Tensor, mask: Tensor | None, chunk: Chunk | None = None) -> Realization:
        streams = project(self.in_proj, x, self.backend)
        if self.short_conv is not None:
            streams = self.short_conv(streams, mask, self.backend, chunk=chunk)
        if self.rotary:  # both in one call
            q_and_k, v = streams.split_with_sizes([2 * self.widths[0], self.dim], 2)
            start = 0 if chunk is None else chunk.start
            q_and_k = apply_rope(q_and_k.unflatten(2, (-1, self.state_size)), start, self.backend)
            parts = (*q_and_k.flatten(2).chunk(2, dim=2), v)
        else:
            parts = tuple(streams.split_with_sizes(self.widths, 2))
        q, k, v = (part.view(*x.shape[:2], self.heads, -1).transpose(1, 2) for part in parts)
        decay = (
            self.decay(x, self.backend)
            if self.gate in FROM_THE_INPUT
            else constant(chunk, "decay", lambda: self.decay(x, self.backend))
        )
        op = Recurrence(q * self.state_size**-0.5, k, decay, causal=self.causal, mask=mask)
        op.min_log_decay = None if self.gate == "s6" else MIN_LOG_DECAY
        gate = project(self.out_gate, x, self.backend)
        return Realization(
            {"main": (op, v)}, lambda mixed: gated_readout(mixed["main"], gate, self.norm, self.out_proj, self.backend)
        )

    def _entries_kept(self, state_size: int) -> dict[str, Tensor]:
        return first_entries(self.widths, self.heads, state_size, ["decay.logits", "decay.up.weight", "decay.up.bias"])


class GatedRMSNorm(nn.RMSNorm):
    """Compute `RMSNorm(x) ⊙ SiLU(gate)` in at least float32, since unnormed sums can overflow float16."""

    def forward(self, x: Tensor, gate: Tensor | None = None, backend: str = "auto") -> Tensor:
        assert self.eps is not None
        return norm(upcast(x), self.weight, gate=gate, eps=self.eps, backend=backend)


def gated_readout(o: Tensor, gate: Tensor, norm: GatedRMSNorm, out_proj: nn.Linear, backend: str) -> Tensor:
    """Return `out_proj(RMSNorm(o) ⊙ SiLU(gate))`, with a norm for each head of `o`, (B, H, L, P)."""
    gated = norm(o.transpose(1, 2), torch.unflatten(gate, 2, (o.shape[1], -1)), backend)
    return project(out_proj, gated.flatten(2), backend)


def first_entries(widths: list[int], heads: int, state_size: int, decays: list[str]) -> dict[str, Tensor]:
    """Return, by the name of each weight, the rows that a smaller state keeps.

    The weights are those of the streams q, k and v, and the `decays`, which have a row per entry of the state.
    """
    q, k, v = torch.arange(sum(widths)).split(widths)
    q, k = (rows.view(heads, -1)[:, :state_size].flatten() for rows in (q, k))
    streams = dict.fromkeys(["in_proj.weight", "short_conv.weight", "short_conv.bias"], torch.cat([q, k, v]))
    return streams | dict.fromkeys(decays, q)


class Decay(nn.Module):
    """Compute `log a_t`, in a shape that broadcasts to (B, H, L, N)."""

    def __init__(self, dim: int, heads: int, state_size: int, gate: Gate, s6_alpha: float) -> None:
        super().__init__()
        check_choice("gate", gate, Gate)
        self.gate, self.heads, self.s6_alpha = gate, heads, s6_alpha
        if gate == "static":
            self.logits = nn.Parameter(torch.zeros(heads * state_size))  # w
        elif gate in FROM_THE_INPUT:
            self.down = nn.Linear(dim, GATE_RANK, bias=False)
            self.up = nn.Linear(GATE_RANK, heads if gate == "scalar" else heads * state_size, bias=gate != "s6")

    def reset_parameters(self) -> None:
        if self.gate == "static":
            nn.init.zeros_(self.logits)

    def forward(self, x: Tensor, backend: str = "auto") -> Tensor:
        if self.gate == "none":
            return upcast(x.new_zeros(1, 1, 1, 1))
        if self.gate == "fixed":
            head = torch.arange(self.heads, dtype=working_dtype(x), device=x.device)
            return torch.log1p(-(2 ** (-5 - head)))[None, :, None, None]
        logits = (
            self.logits[None, None]
            if self.gate == "static"
            else fast_call(self.up, fast_call(self.down, x, backend), backend)
        )
        logits = upcast(logits)
        if self.gate == "s6":
            logits = logits.unflatten(2, (self.heads, -1))
            rates = torch.arange(1, logits.shape[-1] + 1, dtype=logits.dtype, device=x.device) / self.s6_alpha
            return (-rates * F.softplus(logits)).transpose(1, 2)
        log_decay = (
            activate(logits, "logsigmoid", backend).clamp(min=MIN_LOG_DECAY * GATE_TEMPERATURE) / GATE_TEMPERATURE
        )
        return torch.unflatten(log_decay, 2, (self.heads, -1)).transpose(1, 2)


def _register_variant(name: str, summary: str, **options: Any) -> None:
    variant = partial(GLA, **options)
    variant.__doc__ = summary + "\n" + (GLA.__doc__ or "").partition("\n")[2]
    register_mixer(name)(variant)


_register_variant("la", "Linear attention without decay.", gate="none")
_register_variant("wla", "Linear attention with a learned decay, the same for every input.", gate="static")
_register_variant("retnet", "Linear attention with rotary positions and a fixed decay.", gate="fixed", rotary=True)

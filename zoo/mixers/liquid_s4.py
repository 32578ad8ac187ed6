"""Implement Liquid-S4 (Hasani et al., `raminmh/liquid-s4`), a state-space model whose input also scales its state.

Per channel:

    s_t = (Ā + B̄ u_t) s_{t−1} + B̄ u_t

Unrolled, that holds a product of every set of inputs. As its authors do, we keep those of up to `degree` neighbours:

    s_t = Ā s_{t−1} + B̄ u_t + B̄² u_t u_{t−1} + B̄³ u_t u_{t−1} u_{t−2} + …
    y = GLU(out_proj(GELU(2 Re C · s_t + D u_t))),    u = short_conv(x)

So `forward` is one long convolution for each degree. The operator is the one recurrence that they add up to.

Departures: the modes are S4D's, with Ā = e^{Δλ} and B̄ = B (Ā − 1) / λ, where the authors take S4's diagonal plus
low rank and the bilinear rule. Their code flips the products in time and leaves them out of `step`; here both follow
the recurrence. Where it is not causal, both scans take the same keys and the same `C`.
"""

import math

import torch
from torch import Tensor, nn

from ess import Convolution, Realization, Recurrence
from zoo.mixers.base import SEQ_LEN, join_channels, per_channel
from zoo.mixers.decoding.state import Chunk, constant
from zoo.mixers.execute import apply_filter
from zoo.mixers.layers.masking import zero_padding
from zoo.mixers.registry import register_mixer
from zoo.mixers.s4d import ModalMixer
from zoo.ops.dispatch.op import BackendName
from zoo.ops.fftconv.modes import modal_taps
from zoo.ops.precision import upcast, widest_dtype
from zoo.utils.errors import check_positive


@register_mixer("liquid_s4")
class LiquidS4(ModalMixer):
    """A diagonal state-space model that also takes in products of neighbouring inputs.

    Args:
        dim: The number of channels in and out.
        seq_len: The usual sequence length. Longer inputs work too: this only sets the time scale of implicit filters.
        causal: Whether a position sees only itself and the past. An encoder wants False.
        state_size: The state per channel. Each complex mode counts as two.
        degree: The largest number of inputs in one product. With 1 there are no products, as in S4D.
        short_conv: The taps of a short depthwise convolution, or 0 for none.
        filter_stretch: Stretch the filters over this many times the length, to carry trained weights to that length.
        backend: How the ops run. `auto` takes the fastest way, and `zoo list` shows the others.
    """

    def __init__(
        self,
        dim: int,
        seq_len: int = SEQ_LEN,
        *,
        causal: bool = True,
        state_size: int = 64,
        degree: int = 2,
        short_conv: int = 0,
        filter_stretch: float = 1.0,
        backend: BackendName = "auto",
    ) -> None:
        super().__init__(dim, seq_len, causal, state_size, short_conv, filter_stretch, backend)
        check_positive(degree=degree)
        self.degree, self.state_beside_operators = degree, (degree - 1) * dim  # the last inputs
        self.B = nn.Parameter(torch.empty(dim, state_size // 2, 2))
        self.C = nn.Parameter(torch.empty(dim, state_size // 2, 2))
        self.D = nn.Parameter(torch.empty(dim))
        self.reset_parameters()
        self.out_proj = nn.Linear(dim, 2 * dim)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.B.zero_()[..., 0].fill_(1)

    def _forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        u, length = zero_padding(upcast(self._inputs(x, mask)), mask), x.shape[1]
        rates, writes = self._modes()
        residues = torch.view_as_complex(upcast(self.C)) * writes
        taps = modal_taps(rates, residues, length)  # (degree, D, L)
        if not self.causal:  # the scan from the end turns the other way
            taps = torch.cat([modal_taps(rates.conj_physical(), residues, length)[..., 1:].flip(-1), taps], dim=-1)
        op = Convolution(taps.flatten(0, 1), mode="causal" if self.causal else "bidirectional", length=length)
        products = u[:, :, None] * self._earlier_products(u)
        mixed = apply_filter(op, products.flatten(2), self.backend).unflatten(2, (self.degree, -1))
        return self._read_out(mixed.sum(2) + self.D * u)

    def _featurize(self, x: Tensor, mask: Tensor | None, chunk: Chunk | None = None) -> Realization:
        u = zero_padding(upcast(self._inputs(x, mask, chunk)), mask)
        rates, writes = constant(chunk, "modes", self._modes)
        written = torch.einsum("blpd,pdm->bdlm", self._earlier_products(u, chunk).to(writes.dtype), writes)
        # Seen from a frame that turns with it, a mode only decays. Its real and imaginary parts are two entries.
        back = _turns(-rates.imag, 0 if chunk is None else chunk.start, x.shape[1])  # (D, L, M)
        read = 2 * torch.view_as_complex(upcast(self.C)).conj_physical()[None, :, None]
        query, key = (torch.view_as_real(features * back).flatten(3) for features in (read, written))
        log_decay = rates.real.repeat_interleave(2, dim=-1)[None, :, None]
        op = Recurrence(query, key, log_decay, skip=self.D, causal=self.causal, mask=mask)
        return Realization({"main": (op, per_channel(u))}, lambda mixed: self._read_out(join_channels(mixed["main"])))

    def _modes(self) -> tuple[Tensor, Tensor]:
        """Return the rates, (D, M), and the powers of B̄ from the first on, (degree, D, M)."""
        rates, write = self._discretise(self.B)
        powers = [write]
        for _ in range(1, self.degree):
            powers.append(powers[-1] * write * self.stretch)  # a stretch would else weaken the products
        return rates, torch.stack(powers)

    def _earlier_products(self, u: Tensor, chunk: Chunk | None = None) -> Tensor:
        """Return `1, u_{t−1}, u_{t−1} u_{t−2}, …` for each position, (B, L, degree, D)."""
        length, past = u.shape[1], self.degree - 1
        before = chunk.before["last"] if chunk is not None and chunk.start else u.new_zeros(len(u), past, self.dim)
        window = torch.cat([before, u], dim=1)
        if chunk is not None:
            chunk.after["last"] = window[:, length:].clone()
        products = [torch.ones_like(u)]
        for lag in range(1, self.degree):
            products.append(products[-1] * window.narrow(1, past - lag, length))
        return torch.stack(products, dim=2)

    def _entries_kept(self, state_size: int) -> dict[str, object]:
        return dict.fromkeys(["log_damping", "frequency", "B", "C"], (slice(None), slice(state_size // 2)))

    def no_weight_decay(self) -> set[str]:
        return super().no_weight_decay() | {"B"}


def _turns(speeds: Tensor, start: int, length: int) -> Tensor:
    """Return `exp(i speed t)` for the positions from `start` on. In float32, far positions would lose the phase."""
    exact = widest_dtype(speeds.device)
    positions = torch.arange(start, start + length, device=speeds.device, dtype=exact)
    angles = (positions[:, None] * speeds.to(exact)[:, None]).remainder(2 * math.pi).to(speeds.dtype)
    return torch.complex(angles.cos(), angles.sin())

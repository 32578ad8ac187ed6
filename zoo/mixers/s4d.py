"""Implement S4D (Gu et al., arXiv 2206.11893), a diagonal state-space model, applied as a convolution. Per channel:

    h[n] = 2 Re Σ_m C_m (e^{Δλ_m} − 1) / λ_m · e^{Δλ_m n},    from λ_m = −½ + iπm
    y = GLU(out_proj(GELU(h ∗ u + D ⊙ u))),    u = short_conv(x)

Where it is not causal, a second `C` gives the taps from lag −1 on.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ess import Realization
from ess.operators import Modal
from zoo.mixers.base import SEQ_LEN, StructuredMixer, join_channels, per_channel, project
from zoo.mixers.decoding.state import Chunk, constant
from zoo.mixers.layers.full_precision import FullPrecision, full_precision_dtype
from zoo.mixers.layers.short_conv import optional_short_conv
from zoo.mixers.mamba import initial_steps
from zoo.mixers.registry import register_mixer
from zoo.ops.dispatch.op import BackendName
from zoo.ops.fftconv.modes import modal_taps
from zoo.ops.precision import to_autocast_dtype, upcast
from zoo.utils.errors import InputError, check_positive


class ModalMixer(StructuredMixer, FullPrecision):
    """This base of S4D and Liquid-S4 holds the modes λ and the step Δ of each channel, and the layers around them."""

    C: nn.Parameter
    D: nn.Parameter
    out_proj: nn.Linear

    def __init__(
        self,
        dim: int,
        seq_len: int,
        causal: bool,
        state_size: int,
        short_conv: int,
        filter_stretch: float,
        backend: BackendName,
    ) -> None:
        super().__init__(dim, seq_len, causal, backend)
        if state_size < 2 or state_size % 2:
            raise InputError(f"state_size must be positive and even, as a mode holds two numbers; got {state_size}.")
        check_positive(filter_stretch=filter_stretch)
        self.state_size, self.stretch, modes = state_size, filter_stretch, state_size // 2
        self.short_conv = optional_short_conv(dim, short_conv)
        dtype = full_precision_dtype()
        self.log_step = nn.Parameter(torch.empty(dim, dtype=dtype))  # Δ
        self.log_damping = nn.Parameter(torch.empty(dim, modes, dtype=dtype))  # −Re λ
        self.frequency = nn.Parameter(torch.empty(dim, modes, dtype=dtype))  # Im λ

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.log_step.copy_(initial_steps(self.log_step).log())
        self.log_damping.fill_(math.log(0.5))
        self.frequency.copy_(math.pi * (torch.ones_like(self.frequency).cumsum(1) - 1))
        self.C.normal_().div_(math.sqrt(2))
        self.D.normal_()

    def _full_precision_parameters(self) -> list[nn.Parameter]:
        return [self.log_step, self.log_damping, self.frequency]

    def _inputs(self, x: Tensor, mask: Tensor | None, chunk: Chunk | None = None) -> Tensor:
        u = to_autocast_dtype(x)
        return u if self.short_conv is None else self.short_conv(u, mask, self.backend, chunk=chunk)

    def _discretise(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return the rates Δλ, (D, M), and `weights`, (..., D, M, 2), as complex numbers times (e^{Δλ} − 1) / λ."""
        poles = torch.complex(-upcast(self.log_damping).exp(), upcast(self.frequency))  # λ
        rates = upcast(self.log_step).exp()[:, None] / self.stretch * poles
        return rates, torch.view_as_complex(upcast(weights)) * rates.expm1() / poles

    def _read_out(self, y: Tensor) -> Tensor:
        return F.glu(project(self.out_proj, F.gelu(y), self.backend))

    def no_weight_decay(self) -> set[str]:
        return {"log_damping", "frequency"}


@register_mixer("s4d")
class S4D(ModalMixer):
    """A diagonal state-space model, the same for every input.

    Args:
        dim: The number of channels in and out.
        seq_len: The usual sequence length. Longer inputs work too: this only sets the time scale of implicit filters.
        causal: Whether a position sees only itself and the past. An encoder wants False.
        state_size: The state per channel. Each complex mode counts as two.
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
        short_conv: int = 0,
        filter_stretch: float = 1.0,
        backend: BackendName = "auto",
    ) -> None:
        super().__init__(dim, seq_len, causal, state_size, short_conv, filter_stretch, backend)
        self.C = nn.Parameter(torch.empty(1 if causal else 2, dim, state_size // 2, 2))
        self.D = nn.Parameter(torch.empty(dim))
        self.reset_parameters()
        self.out_proj = nn.Linear(dim, 2 * dim)

    def _featurize(self, x: Tensor, mask: Tensor | None, chunk: Chunk | None = None) -> Realization:
        batch, length, _ = x.shape
        u = self._inputs(x, mask, chunk)
        rates, residues = constant(chunk, "poles", lambda: self._discretise(self.C))
        taps = constant(
            chunk if chunk is not None and length == 1 else None, "taps", lambda: self._taps(rates, residues, length)
        )
        op = Modal(taps, rates, residues[0], causal=self.causal, mask=mask, length=length, batch=batch)
        return Realization({"main": (op, per_channel(u))}, lambda mixed: self._read_out(join_channels(mixed["main"])))

    def _taps(self, rates: Tensor, residues: Tensor, length: int) -> Tensor:
        past, *future = modal_taps(rates, residues, length)
        return torch.cat([*(h[:, :-1].flip(-1) for h in future), past[:, :1] + self.D[:, None], past[:, 1:]], dim=-1)

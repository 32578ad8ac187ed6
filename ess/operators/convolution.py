"""Describe gated convolutions, `diag(post_gate) · M · diag(pre_gate)`, with one matrix per channel."""

from abc import abstractmethod
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from ess.operators.base import Kind, Operator, broadcast_shape


class GatedFilter(Operator):
    """A GatedFilter has `M[i, j] = toeplitz[i - j] + hankel[i + j]`. `weights` is (G, K), or (B, G, K) per sample."""

    kind: Kind = "convolution"

    def __init__(
        self,
        weights: Tensor,
        shape: tuple[int, int],
        pre_gate: Tensor | None,
        post_gate: Tensor | None,
        *,
        causal: bool,
        mask: Tensor | None,
    ) -> None:
        if weights.ndim not in (2, 3):
            raise ValueError(f"A kernel must be (G, K) or (B, G, K), not {tuple(weights.shape)}.")
        self.weights = weights if weights.ndim == 3 else weights[None]
        self.pre_gate, self.post_gate = pre_gate, post_gate
        gates = {
            name: gate.shape for name, gate in (("pre_gate", pre_gate), ("post_gate", post_gate)) if gate is not None
        }
        if any(len(gate) != 3 or gate[-1] != shape[1] for gate in gates.values()):
            raise ValueError(f"Gates must be (B, G, {shape[1]}), not {[tuple(gate) for gate in gates.values()]}.")
        sizes = broadcast_shape(kernel=(*self.weights.shape[:2], 1), size=(shape[0], 1, shape[1]), **gates)
        super().__init__(*sizes, causal=causal, mask=mask)

    @abstractmethod
    def diagonals(self) -> tuple[Tensor, Tensor | None]:
        """Return `toeplitz` for the lags 1 - L … L - 1, and `hankel` or None. Each is (B or 1, G, 2L - 1)."""

    def _block(self, rows: slice, columns: slice) -> Tensor:
        toeplitz, hankel = self.diagonals()
        height, width = rows.stop - rows.start, columns.stop - columns.start
        if not height or not width:
            return toeplitz.new_zeros(1, 1, height, width)

        def windows(sequence: Tensor, start: int) -> Tensor:
            return sequence[..., start : start + height + width - 1].unfold(-1, width, 1)

        block = windows(toeplitz, self.length + rows.start - columns.stop).flip(-1)
        if hankel is not None:
            block = block + windows(hankel, rows.start + columns.start)
        if self.pre_gate is not None:
            block = block * self.pre_gate[..., None, columns]
        return block if self.post_gate is None else block * self.post_gate[..., rows, None]


class Convolution(GatedFilter):
    """A Convolution is the operator of a gated convolution, as `zoo.ops.fft_conv` computes it.

    Its output is `y[i] = post_gate[i] Σ_lag kernel[lag] (pre_gate ⊙ u)[i - lag]`.

    Args:
        kernel: (G, K) or (B, G, K). A `bidirectional` one has odd K, with lag 0 in the middle.
        mode: `causal`, `circular` or `bidirectional`.
        pre_gate: (B, G, L), which multiplies the inputs.
        post_gate: (B, G, L), which multiplies the outputs.
        mask: (B, L) bool, True on real tokens.
        length: L. None takes it from a gate or the mask, or else from the kernel's reach.
        batch: B, where no kernel, gate or mask has a batch axis that gives it.
    """

    def __init__(
        self,
        kernel: Tensor,
        *,
        mode: Literal["causal", "circular", "bidirectional"] = "causal",
        pre_gate: Tensor | None = None,
        post_gate: Tensor | None = None,
        mask: Tensor | None = None,
        length: int | None = None,
        batch: int = 1,
    ) -> None:
        if mode not in ("causal", "circular", "bidirectional"):
            raise ValueError(f"mode must be causal, circular or bidirectional, not {mode!r}.")
        taps = kernel.shape[-1]
        if mode == "bidirectional" and taps % 2 == 0:
            raise ValueError(f"A bidirectional kernel needs an odd number of taps, not {taps}.")
        self.mode = mode
        self.reach = {"causal": taps - 1, "bidirectional": taps // 2, "circular": None}[mode]
        if length is None:
            lengths = [tensor.shape[-1] for tensor in (pre_gate, post_gate, mask) if tensor is not None]
            length = lengths[0] if lengths else taps // 2 + 1 if mode == "bidirectional" else taps
        super().__init__(kernel, (batch, length), pre_gate, post_gate, causal=mode == "causal", mask=mask)

    def diagonals(self) -> tuple[Tensor, None]:
        kernel, length, taps = self.weights, self.length, self.weights.shape[-1]
        if self.mode == "circular":
            return _around(F.pad(kernel, (0, -taps % length)).unflatten(-1, (-1, length)).sum(-2)), None
        future = taps // 2 if self.mode == "bidirectional" else 0
        return F.pad(kernel, (length - 1 - future, length - taps + future)), None  # negative padding crops


class Modal(Convolution):
    """A Modal is a convolution whose past taps are `2 Re Σ_m residues_m exp(rates_m lag)`, with a skip term at lag 0.

    `rates` and `residues` are complex, (G, M), so a state of 2M numbers computes it.
    """

    kind = "recurrence"

    def __init__(
        self,
        kernel: Tensor,
        rates: Tensor,
        residues: Tensor,
        *,
        causal: bool,
        mask: Tensor | None,
        length: int,
        batch: int,
    ) -> None:
        self.rates, self.residues = torch.view_as_real(rates)[None], torch.view_as_real(residues)[None]
        self.state_size = 2 * rates.shape[-1]
        super().__init__(kernel, mode="causal" if causal else "bidirectional", mask=mask, length=length, batch=batch)


class SpectralFilter(GatedFilter):
    """A SpectralFilter is the operator of `zoo.ops.spectral_filter`.

    It computes `y = post_gate ⊙ F⁻¹(response ⊙ F(pre_gate ⊙ u))`.
    """

    def __init__(
        self,
        response: Tensor,
        *,
        transform: Literal["dct", "dft"],
        length: int,
        batch: int = 1,
        pre_gate: Tensor | None = None,
        post_gate: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> None:
        self.transform = transform
        super().__init__(response, (batch, length), pre_gate, post_gate, causal=False, mask=mask)

    def diagonals(self) -> tuple[Tensor, Tensor | None]:
        length = self.length
        if self.transform == "dft":
            gains = self.weights
            if gains.is_complex():  # bins 0 and L / 2 are real: a CPU ignores the rest, but cuFFT may not
                bins = torch.arange(gains.shape[-1], device=gains.device)
                gains = torch.complex(gains.real, torch.where(2 * bins % length == 0, 0, gains.imag))
            return _around(torch.fft.irfft(gains, length)), None
        # M[i, j] = g[|i - j|] + g[i + j + 1], and g is even with period 2L.
        g = torch.fft.irfft(F.pad(self.weights, (0, 1)), 2 * length)
        return torch.cat([g[..., length + 1 :], g[..., :length]], dim=-1), g[..., 1:]


def _around(circle: Tensor) -> Tensor:
    return torch.cat([circle[..., 1:], circle], dim=-1)

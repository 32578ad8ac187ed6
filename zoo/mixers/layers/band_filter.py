"""Build a long filter for raw waveforms. It is our own: an implicit filter is too smooth to tell pitches apart.

    h[n] = g w (1 + w n) exp(−w n) cos(ω (n + ½))

That passes a band of width `w` around `ω`, with the gain `g`. Half of the channels start as bands that are mel-spaced
at 16 kHz. The others have `ω = 0`, and smooth what an earlier layer found.
"""

import math

import torch
from torch import Tensor, nn

from zoo.mixers.layers.full_precision import FullPrecision, full_precision_dtype
from zoo.ops.fftconv.modes import blocked_taps
from zoo.ops.precision import working_dtype

RATE, LOWEST, HIGHEST = 16_000, 100, 5_000  # in Hz
SMOOTHING = (2, 100)  # the widths at ω = 0, in cycles per `seq_len`
GAIN = 4
MAX_EXPONENT = 30  # beyond it lie denormal numbers, which are slow on a CPU


class BandFilter(FullPrecision):
    def __init__(self, dim: int, seq_len: int, stretch: float) -> None:
        super().__init__()
        self.dim, self.seq_len, self.stretch = dim, seq_len, stretch
        self.log_frequency = nn.Parameter(torch.empty(dim // 2, dtype=full_precision_dtype()))  # ω
        self.log_width = nn.Parameter(torch.empty(dim, dtype=full_precision_dtype()))  # w
        self.gain = nn.Parameter(torch.empty(dim, dtype=full_precision_dtype()))  # g
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        bands, device = self.dim // 2, self.gain.device
        mels = torch.linspace(math.log1p(LOWEST / 700), math.log1p(HIGHEST / 700), bands + 2, device=device)
        edges = 700 * mels.expm1() * (2 * math.pi / RATE)  # radians per sample
        slowest, fastest = (math.log(2 * math.pi * cycles / self.seq_len) for cycles in SMOOTHING)
        self.log_frequency.copy_(edges[1:-1].log())
        self.log_width[:bands] = ((edges[2:] - edges[:-2]) / 4).log()
        self.log_width[bands:] = torch.linspace(slowest, fastest, self.dim - bands, device=device)
        self.gain[:bands] = (8 * edges[1:-1]).sqrt()  # speech has less energy at higher pitches
        self.gain[bands:] = 0.5  # at ω = 0, both sides of the band add up

    def forward(self, length: int, backend: str = "auto") -> Tensor:
        """Return the taps, (D, L), in at least float32."""
        dtype = working_dtype(self.gain)
        width = (self.log_width.to(dtype).exp() / self.stretch)[:, None]  # (D, 1)
        frequency = self.log_frequency.to(dtype).exp() / self.stretch
        frequency = nn.functional.pad(frequency, (0, len(width) - len(frequency)))[:, None]
        scale = GAIN * self.gain.to(dtype)[:, None] * width

        # For n = start + offset, the envelope and the carrier are each a sum of two products.
        def outer(starts: Tensor) -> Tensor:
            x, angle = (width * starts).clamp(max=MAX_EXPONENT), frequency * starts
            decay = scale * (-x).exp()
            return _products([(1 + x) * decay, decay], [angle.cos(), -angle.sin()])

        def inner(offsets: Tensor) -> Tensor:
            x, angle = (width * offsets).clamp(max=MAX_EXPONENT), frequency * (offsets.to(dtype) + 0.5)
            decay = (-x).exp()
            return _products([decay, x * decay], [angle.cos(), angle.sin()])

        return blocked_taps(outer, inner, length, self.gain.device)


def _products(envelopes: list[Tensor], carriers: list[Tensor]) -> Tensor:
    """Multiply each envelope by each carrier: lists of (D, n) -> (D, pairs, n)."""
    return torch.stack([envelope * carrier for envelope in envelopes for carrier in carriers], dim=1)

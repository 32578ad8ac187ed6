"""Compute the DCT or real DFT of each sample of a padded batch at its own length n, in one call with no host sync.

    X[k] = scale_k Σ_t x[t] exp(−2πi k (t − start + shift) / period)

The DFT has period n and no shift. The DCT is the real part, with period 2n and shift ½.
"""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from zoo.ops.dispatch.choice import is_onnx_export, is_traced, needs_reference
from zoo.ops.fftconv import onnx
from zoo.ops.fftconv.bases import fast_size
from zoo.ops.precision import common_dtype, upcast

MAX_MATRIX_LENGTH = 768  # up to it, a matrix for each sample beats the four FFT passes of a chirp
BLOCK, SIZE_STEP = 16, 256

_BUILT = WeakTensorKeyDictionary()  # a layer makes several calls with one `spans`, which share their matrices


def transform(x: Tensor, spans: Tensor, *, kind: str) -> Tensor:
    spectrum = _shared(kind, spans, x).analyse(x.mT).mT
    return spectrum.to(x.dtype) if kind == "dct" else spectrum


def gated_filter(
    u: Tensor, weights: Tensor, pre: Tensor | None, post: Tensor | None, spans: Tensor, *, kind: str
) -> Tensor:
    y = _shared(kind, spans, u).filter((u if pre is None else u * pre).mT, weights.mT).mT
    return (y if post is None else y * post).to(common_dtype(u, pre, post))


def whole_spans(x: Tensor) -> Tensor:
    """Return the spans of a batch without padding, (1, 2), which all samples of (B, D, L) share."""
    return torch.arange(2, device=x.device)[None] * x.shape[2]


def has_bin(kind: str, lengths: Tensor, length: int) -> Tensor:
    """Tell which bins each sample has, (B, bins), from the samples' lengths, (B, 1), and the padded one."""
    k = torch.arange(length if kind == "dct" else length // 2 + 1, device=lengths.device)
    return k < lengths if kind == "dct" else (2 * k <= lengths) & (lengths > 0)


def _shared(kind: str, spans: Tensor, x: Tensor) -> "RaggedTransform":
    built = {} if is_traced(x) or needs_reference() else _BUILT.setdefault(spans, {})
    if (key := (kind, x.dtype)) not in built:
        built[key] = ragged_transform(kind, spans[:, 0], spans[:, 1], x.shape[2], x.dtype)
    return built[key]


def ragged_transform(kind: str, starts: Tensor, ends: Tensor, length: int, dtype: torch.dtype) -> "RaggedTransform":
    """Build the transform for samples that lie from `starts` to `ends`, both (B,), in `length` positions.

    Its matrix products may use `dtype`.
    """
    if is_onnx_export():
        return _ByChirpInPairs(kind, starts, ends, length, dtype)
    by_matrix = not torch.compiler.is_exporting() and length <= MAX_MATRIX_LENGTH  # an export serves every length
    return (_ByMatrix if by_matrix else _ByChirp)(kind, starts, ends, length, dtype)


class RaggedTransform(ABC):
    """A RaggedTransform transforms each sample of a padded batch at its own length.

    Signals, (B, L, D), are zero outside their samples, and spectra, (B, bins, D), past a sample's bins.
    """

    def __init__(self, kind: str, starts: Tensor, ends: Tensor, length: int, dtype: torch.dtype) -> None:
        self.is_dct, self.length = kind == "dct", length
        self.dtype = torch.float64 if dtype == torch.float64 else torch.float32
        n = (ends - starts)[:, None]
        self.has_bin = has_bin(kind, n, length)
        self.k = torch.arange(self.has_bin.shape[1], device=ends.device)
        self.period, self.twice_offset = n.clamp(min=1) * (1 + self.is_dct), int(self.is_dct) - 2 * starts[:, None]
        self.copies = 1 + (2 * self.k % self.period != 0).to(self.dtype)  # most bins stand for their mirror images too
        self.scale = self.has_bin * ((self.copies if self.is_dct else 1) / n.clamp(min=1).to(self.dtype)).sqrt()

    def filter(self, x: Tensor, response: Tensor) -> Tensor:
        """Return `F⁻¹(response ⊙ F x)`. The result is arbitrary outside the samples."""
        spectrum = self.analyse(x) * response
        return self._adjoint(spectrum if self.is_dct else spectrum * self.copies[..., None]).to(x.dtype)

    def _angles(self, half_steps: Tensor) -> Tensor:
        """Return `−π · half_steps / period`, for (B or 1, ...). Whole turns are taken out exactly, as integers."""
        period = self.period.view(-1, *[1] * (half_steps.ndim - 1))
        return (half_steps % (2 * period)).to(self.dtype) * (-math.pi / period.to(self.dtype))

    @abstractmethod
    def analyse(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def _adjoint(self, spectrum: Tensor) -> Tensor: ...


class _ByMatrix(RaggedTransform):
    def __init__(self, kind: str, starts: Tensor, ends: Tensor, length: int, dtype: torch.dtype) -> None:
        super().__init__(kind, starts, ends, length, dtype)
        # With t = BLOCK · a + b, the sum of two angles spares a cosine for each entry.
        a, b = torch.arange(0, length, BLOCK, device=ends.device), torch.arange(BLOCK, device=ends.device)
        coarse = self._angles((2 * a + self.twice_offset)[:, :, None] * self.k)[:, :, None]  # (B, a, 1, bins)
        fine = self._angles((2 * b)[None, :, None] * self.k)[:, None]  # (B, 1, b, bins)
        cos, sin = coarse.cos() * self.scale[:, None, None], coarse.sin() * self.scale[:, None, None]
        if not self.is_dct:  # the imaginary parts follow the real ones
            cos, sin, fine = torch.cat([cos, sin], -1), torch.cat([sin, -cos], -1), torch.cat([fine, fine], -1)
        matrix = (cos * fine.cos()).addcmul_(sin, fine.sin(), value=-1).flatten(1, 2)[:, :length]  # (B, L, rows)
        self.matrix = matrix.to(dtype) if dtype == torch.bfloat16 else matrix

    def analyse(self, x: Tensor) -> Tensor:
        rows = self.matrix.mT @ x.to(self.matrix.dtype)
        return rows if self.is_dct else torch.complex(*upcast(rows).chunk(2, dim=1))

    def _adjoint(self, spectrum: Tensor) -> Tensor:
        rows = spectrum if self.is_dct else torch.cat([spectrum.real, spectrum.imag], dim=1)
        return self.matrix @ rows.to(self.matrix.dtype)


class _ByChirp(RaggedTransform):
    """This transform uses Bluestein's chirp (1970).

    `kt = (k² + t² − (k − t)²) / 2` makes the sum a convolution, of one size for all samples.
    """

    def __init__(self, kind: str, starts: Tensor, ends: Tensor, length: int, dtype: torch.dtype) -> None:
        super().__init__(kind, starts, ends, length, dtype)
        bins = self.k.shape[0]
        if torch.compiler.is_compiling():  # a search for the fastest size would tie the graph to this length
            self.size = (length + bins) // SIZE_STEP * SIZE_STEP + SIZE_STEP
        else:
            self.size = fast_size(length + bins - 1)
        t = torch.arange(self.size, device=ends.device)
        lags = torch.where(t < bins, t, t - self.size)
        self.gains = torch.fft.fft(self._turned(-lags.square()[None]))
        self.time_chirp = self._turned(t[None, :length].square())
        self.bin_chirp = self._turned(self.k * (self.k + self.twice_offset)) * self.scale

    def _turned(self, half_steps: Tensor) -> Tensor:
        angles = self._angles(half_steps)
        return torch.complex(angles.cos(), angles.sin())

    def analyse(self, x: Tensor) -> Tensor:
        spectrum = self._convolve(x, self.time_chirp, self.gains, self.bin_chirp)
        return spectrum.real if self.is_dct else spectrum

    def _adjoint(self, spectrum: Tensor) -> Tensor:
        return self._convolve(spectrum, self.bin_chirp.conj(), self.gains.conj(), self.time_chirp.conj()).real

    def _convolve(self, x: Tensor, before: Tensor, gains: Tensor, after: Tensor) -> Tensor:
        spectrum = torch.fft.fft(upcast(x).mT.contiguous() * before[:, None], self.size) * gains[:, None]
        return (torch.fft.ifft(spectrum)[..., : after.shape[1]] * after[:, None]).mT


class _ByChirpInPairs(RaggedTransform):
    """This transform computes the sums of `_ByChirp` for ONNX, where a complex number is a pair on the last axis."""

    def __init__(self, kind: str, starts: Tensor, ends: Tensor, length: int, dtype: torch.dtype) -> None:
        super().__init__(kind, starts, ends, length, dtype)
        t, lags = torch.arange(length, device=ends.device), torch.arange(1 - length, length, device=ends.device)
        self.kernel, self.time_chirp = self._turned(-(lags * lags)[None]), self._turned((t * t)[None])
        self.bin_chirp = self._turned(self.k * (self.k + self.twice_offset)) * self.scale[:, None, :, None]

    def _turned(self, half_steps: Tensor) -> Tensor:
        angles = self._angles(half_steps)
        return torch.stack([angles.cos(), angles.sin()], dim=-1)[:, None]  # (B, 1, n, 2)

    def analyse(self, x: Tensor) -> Tensor:
        real, imaginary = self._convolve(upcast(x).mT[..., None] * self.time_chirp, self.bin_chirp)
        return real if self.is_dct else torch.complex(real, imaginary)

    def _adjoint(self, spectrum: Tensor) -> Tensor:
        # Only the real part is kept, so conjugating the spectrum does for conjugating the three chirps.
        if self.is_dct:
            turned = spectrum.mT[..., None] * self.bin_chirp
        else:
            turned = onnx.multiply(torch.stack([spectrum.real.mT, -spectrum.imag.mT], dim=-1), self.bin_chirp)
        return self._convolve(turned, self.time_chirp)[0]

    def _convolve(self, turned: Tensor, after: Tensor) -> tuple[Tensor, Tensor]:
        y = onnx.multiply(onnx.convolve(turned, self.kernel, self.length - 1, after.shape[2]), after)
        return y[..., 0].mT, y[..., 1].mT

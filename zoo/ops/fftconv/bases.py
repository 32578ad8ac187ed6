"""Each kind of filter is diagonal in some basis: `filter(z) = synthesise(gains(w) ⊙ analyse(z))`.

`w` holds taps or a response. A basis also gives the adjoint of `gains`, for the gradient of `w`.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from zoo.ops.fftconv import cosine
from zoo.ops.fftconv.transforms import real_ends_
from zoo.ops.precision import upcast


def fast_size(least: int) -> int:
    """Return the smallest FFT size from `least` up that is a power of two times 1, 3, 5, 9 or 125."""
    return min(odd << (-(-least // odd) - 1).bit_length() for odd in (1, 6, 20, 72, 4000))


class Basis(ABC):
    def __init__(self, length: int, size: int, dtype: torch.dtype) -> None:
        self.length, self.size, self.dtype = length, size, dtype

    def gated(self, u: Tensor, gate: Tensor | None) -> Tensor:
        return u.to(self.dtype) if gate is None else u.to(self.dtype) * gate

    @abstractmethod
    def analyse(self, u: Tensor, gate: Tensor | None) -> Tensor:
        """Return the spectrum of `gate * u`, in new memory."""

    @abstractmethod
    def synthesise(self, spectrum: Tensor) -> Tensor: ...

    def gains(self, weights: Tensor) -> Tensor:
        return upcast(weights, self.dtype)

    @abstractmethod
    def weights_grad(self, correlation: Tensor) -> Tensor:
        """Return the gradient of the weights.

        `correlation` is the output gradient's spectrum times the conjugate of the input's spectrum.
        """


class Cosine(Basis):
    """In this basis, the weights are a response on the bins of the DCT."""

    def analyse(self, u: Tensor, gate: Tensor | None) -> Tensor:
        return cosine.transform(self.gated(u, gate))

    def synthesise(self, spectrum: Tensor) -> Tensor:
        return cosine.invert(spectrum)

    def weights_grad(self, correlation: Tensor) -> Tensor:
        return correlation


class Fourier(Basis):
    """In this basis, the weights are a response on the bins of the real DFT."""

    def __init__(self, length: int, size: int, dtype: torch.dtype) -> None:
        super().__init__(length, size, dtype)
        self._padded: Tensor | None = None

    def analyse(self, u: Tensor, gate: Tensor | None) -> Tensor:
        # One buffer serves every tile, so its padding is written once.
        if self._padded is None or self._padded.shape[:-1] != u.shape[:-1]:
            self._padded = u.new_zeros(*u.shape[:-1], self.size, dtype=self.dtype)
        signal = self._padded[..., : self.length]
        if gate is None:
            signal.copy_(u)
        elif u.stride(-1) == 1:
            torch.mul(u.to(self.dtype), gate, out=signal)
        else:  # multiply along the inputs' own layout, and transpose only once
            signal.copy_(self.gated(u, gate))
        return torch.fft.rfft(self._padded)

    def synthesise(self, spectrum: Tensor) -> Tensor:
        return torch.fft.irfft(spectrum, self.size, norm="forward")[..., : self.length]

    def gains(self, weights: Tensor) -> Tensor:
        """Return the response divided by `size`, which saves the inverse transform a pass to scale its result."""
        return real_ends_(upcast(weights, self.dtype) / self.size, self.size)

    def weights_grad(self, correlation: Tensor) -> Tensor:
        correlation[..., 1 : (self.size + 1) // 2] *= 2  # these bins stand for their mirror images too
        return correlation.div_(self.size)


class Taps(Fourier):
    """In this basis, the weights are taps at lags `-future … taps - future - 1`, on a circle of `size` points."""

    def __init__(self, length: int, size: int, dtype: torch.dtype, taps: int, future: int) -> None:
        super().__init__(length, size, dtype)
        self.past, self.future = taps - future, future

    def gains(self, weights: Tensor) -> Tensor:
        circle = weights.new_empty(*weights.shape[:-1], self.size, dtype=self.dtype)
        weights, scale = weights.to(self.dtype), 1 / self.size
        torch.mul(weights[..., self.future :], scale, out=circle[..., : self.past])
        circle[..., self.past : self.size - self.future] = 0
        torch.mul(weights[..., : self.future], scale, out=circle[..., self.size - self.future :])
        return torch.fft.rfft(circle)

    def weights_grad(self, correlation: Tensor) -> Tensor:
        circle = torch.fft.irfft(correlation, self.size)
        if not self.future:
            return circle[..., : self.past]
        return torch.cat([circle[..., self.size - self.future :], circle[..., : self.past]], dim=-1)


def basis_for(kind: str, length: int, taps: int, dtype: torch.dtype) -> Basis:
    """Return the basis that makes a filter diagonal. `kind` is a mode or a transform.

    Every tap must be within reach.
    """
    if kind == "dct":
        return Cosine(length, length, dtype)
    if kind == "dft":
        return Fourier(length, length, dtype)
    future = taps // 2 if kind == "bidirectional" else 0
    size = length if kind == "circular" else fast_size(length + taps - future - 1)
    return Taps(length, size, dtype, taps, future)

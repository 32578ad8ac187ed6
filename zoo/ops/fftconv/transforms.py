"""The orthonormal DCT and real DFT along the last axis, and their adjoints, through `torch.fft`."""

import torch
from torch import Tensor

from zoo.ops.fftconv import cosine


def analyse(z: Tensor, kind: str) -> Tensor:
    return cosine.transform(z) if kind == "dct" else torch.fft.rfft(z, norm="ortho")


def adjoint(spectrum: Tensor, kind: str, length: int) -> Tensor:
    if kind == "dct":
        return cosine.invert(spectrum)
    spectrum = spectrum.clone()
    spectrum[..., 1 : (length + 1) // 2] /= 2  # the inverse counts these bins twice
    return torch.fft.irfft(real_ends_(spectrum, length), length, norm="ortho")


def real_ends_(spectrum: Tensor, length: int) -> Tensor:
    """Bins 0 and L / 2 of a real signal are real. A CPU's `irfft` ignores their imaginary parts, but cuFFT may not."""
    if spectrum.is_complex() and not spectrum.is_cpu:
        spectrum.imag[..., 0].zero_()
        if length % 2 == 0:
            spectrum.imag[..., -1].zero_()
    return spectrum

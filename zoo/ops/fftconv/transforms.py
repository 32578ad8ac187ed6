"""Compute the orthonormal DCT and real DFT along the last axis, and their adjoints, through `torch.fft`."""

import torch
from torch import Tensor

from zoo.ops.dispatch.op import Inputs, Outputs
from zoo.ops.fftconv import cosine
from zoo.ops.precision import upcast


def forward(x: Tensor, *, kind: str, save: bool) -> tuple[Outputs, Inputs]:
    if kind == "dct":
        return (cosine.transform(upcast(x)).to(x.dtype),), ()
    return (torch.fft.rfft(upcast(x), norm="ortho"),), ()


def backward(grads: Outputs, saved: Inputs, x: Tensor, *, kind: str) -> Inputs:
    if kind == "dct":
        return (cosine.invert(upcast(grads[0])).to(x.dtype),)
    spectrum, length = grads[0].clone(), x.shape[-1]
    spectrum[..., 1 : (length + 1) // 2] /= 2  # the inverse counts these bins twice
    return (torch.fft.irfft(real_ends_(spectrum, length), length, norm="ortho").to(x.dtype),)


def real_ends_(spectrum: Tensor, length: int) -> Tensor:
    """Zero the imaginary parts of bins 0 and L / 2 in place, except on a CPU.

    Those bins of a real signal are real. A CPU's `irfft` ignores their imaginary parts, but cuFFT may not.
    """
    if spectrum.is_complex() and not spectrum.is_cpu:
        spectrum.imag[..., 0].zero_()
        if length % 2 == 0:
            spectrum.imag[..., -1].zero_()
    return spectrum

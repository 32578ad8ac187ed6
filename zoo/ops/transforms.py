"""The orthonormal DCT and real DFT along the last axis, and their adjoints, through `torch.fft`."""

import torch
from torch import Tensor

from zoo.ops import cosine


def analyse(z: Tensor, kind: str) -> Tensor:
    return cosine.transform(z) if kind == "dct" else torch.fft.rfft(z, norm="ortho")


def adjoint(spectrum: Tensor, kind: str, length: int) -> Tensor:
    if kind == "dct":
        return cosine.invert(spectrum)
    spectrum = spectrum.clone()
    spectrum[..., 1 : (length + 1) // 2] /= 2  # the inverse counts these bins twice
    return torch.fft.irfft(spectrum, length, norm="ortho")

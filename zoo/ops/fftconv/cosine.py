"""Compute the orthonormal DCT-II along the last axis, and its inverse, which is its transpose."""

import math

import torch
from torch import Tensor

from zoo.ops.constants import device_constant

# Up to this length, one product with the DCT matrix beats an FFT and its reordering.
MAX_MATRIX_LENGTH = 512


def transform(z: Tensor) -> Tensor:
    length = z.shape[-1]
    if length <= MAX_MATRIX_LENGTH:
        return _multiply(_matrix(z.device, length, z.dtype), z)
    # Makhoul (1980): even samples, then odd ones reversed, need an FFT of size L only.
    shuffled = torch.cat([z[..., ::2], z[..., 1::2].flip(-1)], dim=-1)
    spectrum = torch.fft.rfft(shuffled).mul_(_twiddles(z.device, length, z.dtype))
    upper = spectrum.imag[..., 1 : (length + 1) // 2].flip(-1).neg_()
    return torch.cat([spectrum.real, upper], dim=-1)


def invert(coefficients: Tensor) -> Tensor:
    length, dtype, device = coefficients.shape[-1], coefficients.dtype, coefficients.device
    if length <= MAX_MATRIX_LENGTH:
        return _multiply(_matrix(device, length, dtype).T, coefficients)
    bins, evens = length // 2 + 1, (length + 1) // 2
    parts = coefficients.new_empty(*coefficients.shape[:-1], bins, 2)
    parts[..., 0] = coefficients[..., :bins]
    parts[..., 0, 1] = 0
    torch.neg(coefficients[..., evens:].flip(-1), out=parts[..., 1:, 1])
    spectrum = torch.view_as_complex(parts).mul_(_twiddles(device, length, dtype).reciprocal())
    shuffled = torch.fft.irfft(spectrum, length)
    z = torch.empty_like(shuffled)
    z[..., ::2] = shuffled[..., :evens]
    z[..., 1::2] = shuffled[..., evens:].flip(-1)
    return z


def _multiply(matrix: Tensor, z: Tensor) -> Tensor:
    if z.ndim == 3 and z.stride(-1) != 1:  # a transposed view of (B, L, D) stays one, without a copy
        return torch.bmm(matrix.expand(len(z), -1, -1), z.mT).mT
    return z @ matrix.T


@device_constant
def _matrix(device: torch.device, length: int, dtype: torch.dtype) -> Tensor:
    n = torch.arange(length, dtype=torch.float64, device="cpu")
    matrix = _scales(length)[:, None] * torch.cos(math.pi / length * n[:, None] * (n + 0.5))
    return matrix.to(device, dtype)


@device_constant
def _twiddles(device: torch.device, length: int, dtype: torch.dtype) -> Tensor:
    k = torch.arange(length // 2 + 1, dtype=torch.float64, device="cpu")
    return torch.polar(_scales(length)[: len(k)], -math.pi * k / (2 * length)).to(device, dtype.to_complex())


def _scales(length: int) -> Tensor:
    scales = torch.full((length,), math.sqrt(2 / length), dtype=torch.float64, device="cpu")
    scales[0] = math.sqrt(1 / length)
    return scales

"""Tensor functions. Each op has a folder, with its plain `reference` beside its fast forms."""

from zoo.ops.fftconv.api import fft_conv, spectral_filter

__all__ = ["fft_conv", "spectral_filter"]

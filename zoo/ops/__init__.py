"""Tensor functions. `zoo.ops.reference` holds a plain version of each."""

from zoo.ops.fftconv.api import fft_conv, spectral_filter

__all__ = ["fft_conv", "spectral_filter"]

"""Tensor functions. `zoo.ops.reference` holds a plain version of each."""

from zoo.ops.convolution import fft_conv, spectral_filter

__all__ = ["fft_conv", "spectral_filter"]

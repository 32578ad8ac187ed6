"""Provide the tensor functions that mixers run on.

Each op has a folder, with its plain `reference` beside its fast forms.
"""

from zoo.ops.delta.api import delta_rule
from zoo.ops.fftconv.api import fft_conv, spectral_filter
from zoo.ops.gla.api import chunk_gla
from zoo.ops.mamba.api import selective_scan
from zoo.ops.shortconv.api import short_conv

__all__ = ["chunk_gla", "delta_rule", "fft_conv", "selective_scan", "short_conv", "spectral_filter"]

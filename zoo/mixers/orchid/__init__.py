"""Provide Orchid in three forms: for sequences, causal, and for images."""

from zoo.mixers.orchid.causal import CausalOrchid
from zoo.mixers.orchid.grid import Orchid2d
from zoo.mixers.orchid.mixer import Orchid

__all__ = ["CausalOrchid", "Orchid", "Orchid2d"]

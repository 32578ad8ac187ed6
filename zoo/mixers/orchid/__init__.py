"""Orchid, for sequences and for images."""

from zoo.mixers.orchid.grid import Orchid2d
from zoo.mixers.orchid.mixer import Orchid

__all__ = ["Orchid", "Orchid2d"]

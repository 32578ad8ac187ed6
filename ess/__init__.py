"""Effective state-size: how much memory a sequence model really uses."""

from ess.operators import Convolution, Dense, Recurrence
from ess.realization import Realization

__all__ = ["Convolution", "Dense", "Realization", "Recurrence"]

"""Matrices along the sequence, kept in their structured form. Only those that `ess` exports are public."""

from ess.operators.base import Operator
from ess.operators.composite import Product
from ess.operators.convolution import Convolution, Modal, SpectralFilter
from ess.operators.dense import Dense, Identity, Softmax
from ess.operators.grid import GridFilter
from ess.operators.ragged import RaggedFilter
from ess.operators.recurrence import Recurrence

__all__ = [
    "Convolution",
    "Dense",
    "GridFilter",
    "Identity",
    "Modal",
    "Operator",
    "Product",
    "RaggedFilter",
    "Recurrence",
    "Softmax",
    "SpectralFilter",
]

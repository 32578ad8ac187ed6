"""An operator is a matrix along the sequence, kept in its structured form. Only those that `ess` exports are public."""

from ess.operators.base import Operator
from ess.operators.composite import Product
from ess.operators.convolution import Convolution, Modal, SpectralFilter
from ess.operators.delta import DeltaRule
from ess.operators.dense import AttentionWeights, Dense, Identity, Softmax
from ess.operators.grid import GridFilter
from ess.operators.piecewise import PiecewiseConvolution
from ess.operators.ragged import RaggedFilter
from ess.operators.recurrence import Recurrence, SelectiveScan
from ess.operators.state_space import StateSpace

__all__ = [
    "AttentionWeights",
    "Convolution",
    "DeltaRule",
    "Dense",
    "GridFilter",
    "Identity",
    "Modal",
    "Operator",
    "PiecewiseConvolution",
    "Product",
    "RaggedFilter",
    "Recurrence",
    "SelectiveScan",
    "Softmax",
    "SpectralFilter",
    "StateSpace",
]

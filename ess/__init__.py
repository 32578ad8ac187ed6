"""Measure effective state-size (Parnichkun et al., arXiv 2504.19561): how much memory a sequence model really uses."""

from ess.auditing.run import audit
from ess.jacobian import jacobian_ess
from ess.metrics import causal_ess, entropy_ess, tolerance_ess, tss
from ess.operators import Convolution, Dense, Recurrence, StateSpace
from ess.realization import Realization
from ess.reporting.report import Report
from ess.truncation import truncated

__all__ = [
    "Convolution",
    "Dense",
    "Realization",
    "Recurrence",
    "Report",
    "StateSpace",
    "audit",
    "causal_ess",
    "entropy_ess",
    "jacobian_ess",
    "tolerance_ess",
    "truncated",
    "tss",
]

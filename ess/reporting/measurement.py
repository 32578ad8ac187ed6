"""The numbers of one operator in one direction, and their summaries."""

import math
from dataclasses import dataclass, fields
from typing import Any, Literal

import torch
from torch import Tensor

from ess.auditing.plan import Method
from ess.operators.base import Direction

Metric = Literal["entropy", "tolerance", "causal", "tss", "ceiling", "utilisation"]

# The 97.5% points of Student's t for 1 to 9 degrees of freedom.
T_POINTS = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262)


@dataclass(frozen=True, kw_only=True, eq=False)
class Measurement:
    """Tensors are float64 on the CPU, and NaN at cuts outside a sample."""

    layer: str
    branch: str
    is_parallel: bool  # any branch but a layer's first, which the model's figures leave out
    direction: Direction
    length: int
    groups: int  # G, of which `channels` were measured
    width: int  # P, the channels that share an operator
    method: Method
    window: int | None
    channels: list[int]
    cuts: list[int]
    entropy: Tensor  # (inputs, channels, cuts)
    tolerance: Tensor  # (tolerances, inputs, channels, cuts)
    causal: Tensor | None  # like entropy, for a recurrence
    entropy_error: Tensor | None  # for estimates
    tolerance_error: Tensor | None
    tss: Tensor  # (inputs, cuts)
    ceiling: Tensor
    spectrum_cut: int
    spectra: list[list[float]]  # the largest singular values of a few channels, on one input

    @property
    def name(self) -> str:
        return f"{self.layer} ({self.branch})" if self.is_parallel else self.layer

    def values(self, metric: Metric, tolerance: int = 0) -> Tensor:
        """(inputs, channels, cuts). `tolerance` is an index into the report's tolerances."""
        missing = torch.full_like(self.entropy, torch.nan)
        known = {
            "entropy": self.entropy,
            "tolerance": self.tolerance[tolerance],
            "causal": missing if self.causal is None else self.causal,
            "tss": self.tss[:, None].expand_as(missing),
            "ceiling": self.ceiling[:, None].expand_as(missing),
            "utilisation": self.entropy / self.tss[:, None],
        }
        return known[metric]

    def per_input(self, metric: Metric, tolerance: int = 0) -> Tensor:
        return self.values(metric, tolerance).nanmean((1, 2))

    def per_cut(self, metric: Metric, tolerance: int = 0) -> Tensor:
        return self.values(metric, tolerance).nanmean((0, 1))

    def average(self, metric: Metric, tolerance: int = 0) -> float:
        return float(self.per_input(metric, tolerance).nanmean())

    def total(self, metric: Metric, tolerance: int = 0) -> float:
        return self.average(metric, tolerance) * self.groups * self.width

    def max(self, metric: Metric, tolerance: int = 0) -> float:
        curve = self.per_cut(metric, tolerance)
        return max(curve[~curve.isnan()].tolist(), default=math.nan)

    def coverage(self) -> str:
        """What was exact, sampled or estimated, in words."""
        if self.entropy_error is not None:
            error = float(self.entropy_error.nansum() / self.entropy.nansum().clamp(min=1e-300))
            method = f"estimated ±{error:.1%}"
        else:
            method = f"only within {self.window:,} positions of each cut" if self.window else "exact"
        counts = (len(self.channels), self.groups, "channels"), (len(self.cuts), self.length - 1, "cuts")
        return ", ".join([method, *(f"{some:,} of {all_:,} {noun}" for some, all_, noun in counts if some < all_)])

    def to_json(self) -> dict[str, Any]:
        stored = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: _nulls(value.tolist()) if isinstance(value, Tensor) else value for name, value in stored.items()}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Measurement":
        tensors: dict[str, Any] = {
            field.name: torch.tensor(_nans(stored[field.name]), dtype=torch.float64)
            for field in fields(cls)
            if field.type in (Tensor, Tensor | None) and stored[field.name] is not None
        }
        return cls(**stored | tensors)


def t_point(freedom: int) -> float:
    return T_POINTS[freedom - 1] if freedom <= len(T_POINTS) else 1.96 + 2.37 / freedom + 3.1 / freedom**2


def interval(per_input: Tensor) -> tuple[float, float]:
    """Student's 95% interval for the mean over inputs, not below 0. It is NaN for a single input."""
    values = per_input[~per_input.isnan()]
    freedom = len(values) - 1
    if freedom < 1:
        return math.nan, math.nan
    mean, margin = float(values.mean()), t_point(freedom) * float(values.std()) / math.sqrt(len(values))
    return max(mean - margin, 0.0), mean + margin


def _nulls(values: Any) -> Any:
    """JSON has no NaN."""
    return [_nulls(value) for value in values] if isinstance(values, list) else None if math.isnan(values) else values


def _nans(values: Any) -> Any:
    return [_nans(value) for value in values] if isinstance(values, list) else math.nan if values is None else values

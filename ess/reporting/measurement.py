"""Hold and summarise the numbers of one operator, or of one layer's Jacobian, in one direction."""

import math
from dataclasses import dataclass, fields
from typing import Any, Literal, Self

import torch
from torch import Tensor

from ess.operators.base import Direction, Kind

Method = Literal["exact", "estimated", "windowed", "jacobian"]
Metric = Literal["entropy", "tolerance", "causal", "tss", "ceiling", "utilisation"]


@dataclass(frozen=True, eq=False)
class _Stored:
    """This base class converts a dataclass to and from JSON, with its tensors as nested lists."""

    def to_json(self) -> dict[str, Any]:
        stored = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: _nulls(value.tolist()) if isinstance(value, Tensor) else value for name, value in stored.items()}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        tensors: dict[str, Any] = {
            field.name: torch.tensor(_nans(stored[field.name]), dtype=torch.float64)
            for field in fields(cls)
            if field.type in (Tensor, Tensor | None) and stored[field.name] is not None
        }
        return cls(**stored | tensors)


@dataclass(frozen=True, kw_only=True, eq=False)
class Measurement(_Stored):
    """A Measurement holds the numbers of one operator in one direction.

    Its tensors are float64 on the CPU, and NaN at cuts outside a sample.
    """

    layer: str
    branch: str
    is_parallel: bool  # any branch but a layer's first, which the model's figures leave out
    direction: Direction
    kind: Kind
    state_size: int | None  # the TSS that no longer input would raise, where there is one
    length: int
    groups: int  # G, of which `channels` were measured
    width: int  # P, the channels that share an operator
    method: Method
    window: int | None
    channels: list[int]
    cuts: list[int]  # with `input_cuts`, where those of the longest input lie on average
    input_cuts: list[list[int]] | None  # where each input has its own sample. 0 is no cut
    entropy: Tensor  # (inputs, channels, cuts)
    tolerance: Tensor  # (tolerances, inputs, channels, cuts)
    causal: Tensor | None  # like entropy, for a recurrence
    entropy_error: Tensor | None  # for estimates
    tolerance_error: Tensor | None
    tss: Tensor  # (inputs, cuts)
    ceiling: Tensor
    nearer_side: Tensor  # the real tokens on the side of the cut that has fewer
    spectrum_cut: int
    spectra: list[list[float]]  # the largest singular values of a few channels, on one input

    @property
    def name(self) -> str:
        return f"{self.layer} ({self.branch})" if self.is_parallel else self.layer

    def cuts_of(self, sample: int) -> list[int]:
        return self.cuts if self.input_cuts is None else self.input_cuts[sample]

    def values(self, metric: Metric, tolerance: int = 0) -> Tensor:
        """Return a metric as (inputs, channels, cuts). `tolerance` is an index into the report's tolerances."""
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

    def estimation_error(self) -> float:
        """Return the relative error of the matrix-free estimate, or 0 if nothing was estimated."""
        return 0.0 if self.entropy_error is None else _share(self.entropy_error, self.entropy)

    def coverage(self) -> str:
        """Say in words what was exact, sampled or estimated."""
        if self.entropy_error is not None:
            method = f"estimated ±{self.estimation_error():.1%}"
        else:
            method = f"only within {self.window:,} positions of each cut" if self.window else "exact"
        counts = (len(self.channels), self.groups, "channels"), (len(self.cuts), self.length - 1, "cuts")
        return ", ".join([method, *(f"{some:,} of {all_:,} {noun}" for some, all_, noun in counts if some < all_)])


@dataclass(frozen=True, eq=False)
class JacobianMeasurement(_Stored):
    """A JacobianMeasurement holds a layer's entropy-ESS by its Jacobian: a total, with no figure per channel."""

    layer: str
    direction: Direction
    length: int
    inputs: list[int]  # those of the batch that were measured
    input_cuts: list[list[int]]  # the cuts of each input. 0 is no cut
    totals: Tensor  # (inputs, cuts), NaN at cuts outside a sample
    errors: Tensor  # absolute

    def total(self) -> float:
        """Return the mean over cuts, and then over inputs."""
        return float(self.totals.nanmean(1).nanmean())

    def by_position(self) -> tuple[Tensor, Tensor]:
        """Return where the inputs' cuts lie on average, and the mean total there."""
        cuts = torch.tensor(self.input_cuts, dtype=torch.float64).masked_fill(self.totals.isnan(), torch.nan)
        return cuts.nanmean(0), self.totals.nanmean(0)

    def estimation_error(self) -> float:
        """Return the relative error of the estimates."""
        return _share(self.errors, self.totals)

    def coverage(self) -> str:
        """Say what was sampled, and how well it was estimated."""
        inputs, cuts = self.totals.shape
        sample = f"{inputs} {'input' if inputs == 1 else 'inputs'}, {cuts:,} of {self.length - 1:,} cuts"
        return f"Jacobian ±{self.estimation_error():.1%}, {sample}"


def peak_ess(layers: list[Measurement]) -> float:
    """Return the ESS of the busiest head or channel at its highest cut, since one state size must serve them all."""
    return max(float(one.entropy.nanmean(0).nan_to_num().max()) for one in layers)


def from_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    """Add the fields that a measurement in format 1 lacks.

    In that format all inputs share their cuts, and a fixed state shows as a TSS that does not vary.
    """
    sizes = {size for row in stored["tss"] for size in row if size is not None}
    is_fixed = stored["causal"] is not None or (len(sizes) == 1 and len(stored["cuts"]) > 1)
    sides = [min(cut, stored["length"] - cut) for cut in stored["cuts"]]
    return stored | {
        "kind": "matrix" if stored["causal"] is None else "recurrence",
        "state_size": int(max(sizes)) if is_fixed else None,
        "input_cuts": None,
        "nearer_side": [sides] * len(stored["tss"]),
    }


def _share(errors: Tensor, values: Tensor) -> float:
    return float(errors.nansum() / values.nansum().clamp(min=1e-300))


def _nulls(values: Any) -> Any:
    """Replace each NaN with None, since JSON has no NaN."""
    return [_nulls(value) for value in values] if isinstance(values, list) else None if math.isnan(values) else values


def _nans(values: Any) -> Any:
    return [_nans(value) for value in values] if isinstance(values, list) else math.nan if values is None else values

"""Hold what an audit found, and summarise it over layers."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import product
from typing import Any, NamedTuple, Self, get_args

import torch

from ess.errors import AuditError
from ess.operators.base import Direction
from ess.reporting.measurement import JacobianMeasurement, Measurement, Metric
from ess.reporting.reading import Reading, reading, share_of_state
from ess.reporting.statistics import interval, jacobian_interval

PER_CHANNEL: tuple[Metric, ...] = ("tolerance", "causal", "tss", "ceiling", "utilisation")  # beside entropy-ESS


class Picture(NamedTuple):
    """A Picture holds a square from the diagonal of one matrix, rounded to two digits."""

    layer: str
    channel: int
    start: int
    rows: list[list[float]]


@dataclass(kw_only=True, eq=False, repr=False)
class Findings:
    """A Findings holds the measurements of one model, and computes the figures that follow from them."""

    name: str
    measurements: list[Measurement]
    jacobians: list[JacobianMeasurement] = field(default_factory=list)
    tols: list[float]
    relative: bool
    saturated: float
    collapsed: float
    picture: Picture | None
    tokens: list[str] | None = None  # of the first input
    facts: dict[str, Any] = field(default_factory=dict)  # such as the model's accuracy
    notes: list[str] = field(default_factory=list)
    untrained: Self | None = None  # the same model before training, on the same inputs
    first_input: Self | None = None  # at every cut, for the figure of its tokens
    unmeasured: dict[str, str] = field(default_factory=dict)  # the reason, by layer

    @property
    def label(self) -> str:
        """Return the name to show, which for the runs of a sweep is the settings in which they differ."""
        return self.facts.get("label", self.name)

    def average(
        self, metric: Metric = "entropy", *, direction: Direction = "forward", tol: float | None = None
    ) -> float:
        """Return the metric's mean over inputs, channels, cuts and layers."""
        return _mean(self._per_layer(Measurement.average, metric, direction, tol))

    def total(self, metric: Metric = "entropy", *, direction: Direction = "forward", tol: float | None = None) -> float:
        """Return the metric's sum over a layer's channels, averaged over inputs, cuts and layers.

        An operator that P channels share counts P times.
        """
        totals = self._per_layer(Measurement.total, metric, direction, tol)
        if metric == "entropy":
            by_layer = {one.layer: 0.0 for one in self.jacobians}  # a causal layer sends nothing backward
            totals += (
                by_layer | {one.layer: one.total() for one in self.jacobians if one.direction == direction}
            ).values()
        return _mean(totals)

    def max(self, metric: Metric = "entropy", *, direction: Direction = "forward", tol: float | None = None) -> float:
        """Return the largest value, over cuts and layers, of the metric's mean over inputs and channels."""
        peaks = self._per_layer(Measurement.max, metric, direction, tol)
        return max((peak for peak in peaks if not math.isnan(peak)), default=math.nan)

    def interval(
        self, metric: Metric = "entropy", *, direction: Direction = "forward", tol: float | None = None
    ) -> tuple[float, float]:
        """Return the 95% interval of `average`, for the sampling of inputs, channels and cuts.

        Both bounds are NaN for a single input.
        """
        index, layers = self._tolerance_index(metric, tol), self.main_branches(direction)
        causal_layers = len(self.main_branches("forward")) - len(layers)
        return interval([(one, one.values(metric, index)) for one in layers], causal_layers)

    def summary(self) -> list[dict[str, Any]]:
        """Return a row for each layer, branch and direction. Those of Jacobians come last, with only a `total`."""
        return [
            {
                **_identity(one),
                "entropy": one.average("entropy"),
                "interval": interval([(one, one.entropy)]),
                "max": one.max("entropy"),
                "total": one.total("entropy"),
                "total_interval": tuple(one.groups * one.width * bound for bound in interval([(one, one.entropy)])),
                **{metric: one.average(metric) for metric in PER_CHANNEL},
                "kind": one.kind,
                "share": share_of_state(one),
                "reading": self.reading(one),
                "method": one.method,
                "coverage": one.coverage(),
            }
            for one in self.measurements
        ] + [_jacobian_summary(one) for one in self.jacobians]

    def records(self) -> list[dict[str, Any]]:
        """Return a row for each input, channel and cut of every operator, as `pandas.DataFrame` takes them."""
        rows = []
        for one in self.measurements:
            columns = {metric: one.values(metric) for metric in ("entropy", "causal", "tss", "ceiling", "utilisation")}
            named = {**columns, "entropy_error": one.entropy_error}
            for n, tol in enumerate(self.tols):
                named[f"tolerance_{tol:g}"] = one.tolerance[n]
                named[f"tolerance_{tol:g}_error"] = None if one.tolerance_error is None else one.tolerance_error[n]
            slots = range(len(one.cuts))
            flat = {name: values.flatten().tolist() for name, values in named.items() if values is not None}
            for n, (sample, channel, slot) in enumerate(product(range(len(one.entropy)), one.channels, slots)):
                if not math.isnan(flat["entropy"][n]):
                    place = {
                        "input": sample,
                        "channel": channel,
                        "cut": one.cuts_of(sample)[slot],
                        "method": one.method,
                    }
                    rows.append(_identity(one) | place | {name: values[n] for name, values in flat.items()})
        return rows + [row for one in self.jacobians for row in _jacobian_records(one)]

    def reading(self, one: Measurement) -> Reading:
        return reading(one, self.saturated, self.collapsed)

    def directions(self) -> list[Direction]:
        operators = [one.direction for one in self.measurements if not one.is_parallel]
        return list(dict.fromkeys([*operators, *(one.direction for one in self.jacobians)]))

    def main_branches(self, direction: Direction) -> list[Measurement]:
        if direction not in ("forward", "backward"):
            raise AuditError(f"direction must be 'forward' or 'backward', not {direction!r}.")
        return [one for one in self.measurements if one.direction == direction and not one.is_parallel]

    def before_training(self, one: Measurement) -> Measurement | None:
        others = self.untrained.measurements if self.untrained else []
        return next((other for other in others if _identity(other) == _identity(one)), None)

    def total_before_training(self, one: JacobianMeasurement) -> float:
        """Return the same layer's total in the untrained model, or NaN if that was not audited."""
        others = self.untrained.jacobians if self.untrained else []
        return next((other.total() for other in others if _identity(other) == _identity(one)), math.nan)

    def _per_layer(
        self,
        figure: Callable[[Measurement, Metric, int], float],
        metric: Metric,
        direction: Direction,
        tol: float | None,
    ) -> list[float]:
        """Return `figure` for each layer. A causal layer sends nothing backward, and counts as 0 in that direction."""
        index = self._tolerance_index(metric, tol)
        figures = [figure(one, metric, index) for one in self.main_branches(direction)]
        return figures + [0.0] * (len(self.main_branches("forward")) - len(figures))

    def _tolerance_index(self, metric: Metric, tol: float | None) -> int:
        if metric not in get_args(Metric):
            raise AuditError(f"Unknown metric {metric!r}. Choose from: {', '.join(get_args(Metric))}.")
        if tol is not None and metric != "tolerance":
            raise AuditError(f"tol is for the metric 'tolerance', not {metric!r}.")
        if tol is not None and tol not in self.tols:
            raise AuditError(f"This audit has the tolerances {self.tols}. Pick one, or audit again with tol={tol}.")
        return 0 if tol is None else self.tols.index(tol)


def _jacobian_summary(one: JacobianMeasurement) -> dict[str, Any]:
    return {
        **_identity(one),
        **dict.fromkeys(("entropy", "max", *PER_CHANNEL), math.nan),
        **dict.fromkeys(("interval", "share"), (math.nan, math.nan)),
        "total": one.total(),
        "total_interval": jacobian_interval(one),
        "kind": "whole layer",
        "reading": "total only",
        "method": "jacobian",
        "coverage": one.coverage(),
    }


def _jacobian_records(one: JacobianMeasurement) -> list[dict[str, Any]]:
    return [
        _identity(one) | {"input": sample, "cut": cut, "method": "jacobian", "total": total, "total_error": error}
        for sample, *own in zip(one.inputs, one.input_cuts, one.totals.tolist(), one.errors.tolist(), strict=True)
        for cut, total, error in zip(*own, strict=True)
        if not math.isnan(total)
    ]


def _identity(one: Measurement | JacobianMeasurement) -> dict[str, Any]:
    branch = one.branch if isinstance(one, Measurement) else "main"
    return {"layer": one.layer, "branch": branch, "direction": one.direction}


def _mean(values: list[float]) -> float:
    return float(torch.tensor(values, dtype=torch.float64).nanmean())

"""Estimates with 95% intervals. A claim is supported only where its whole interval is on its side of zero."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import stats

from ess.reporting.statistics import margin_of

RESAMPLES = 2000
Estimate = dict[str, Any]


def spearman(x: np.ndarray, y: np.ndarray, *controls: np.ndarray) -> float:
    """With `controls`, the partial correlation: of the ranks that remain when theirs are regressed out."""
    columns = [np.ones(len(x)), *map(stats.rankdata, controls)]
    ranks, design = stats.rankdata([x, y], axis=1).T, np.stack(columns, axis=1)
    a, b = (ranks - design @ np.linalg.lstsq(design, ranks, rcond=None)[0]).T
    scale = np.linalg.norm(a) * np.linalg.norm(b)
    return float(a @ b / scale) if scale > 1e-6 else math.nan


def bootstrap(statistic: Callable[..., float], units: Sequence[Any]) -> Estimate:
    """A unit is a row of numbers, or several rows that are drawn together. `statistic` takes the columns."""
    if len(units) < 3:
        return _estimate(math.nan, math.nan, math.nan, len(units))
    blocks, rng = [np.atleast_2d(np.asarray(unit, dtype=float)) for unit in units], np.random.default_rng(0)

    def on(chosen: Any) -> float:
        return statistic(*np.concatenate([blocks[n] for n in chosen]).T)

    draws = np.array([on(rng.integers(len(blocks), size=len(blocks))) for _ in range(RESAMPLES)])
    bounds = np.nanquantile(draws, [0.025, 0.975]) if np.isfinite(draws).any() else [math.nan] * 2
    return _estimate(on(range(len(blocks))), *bounds, len(blocks))


def lead(better: np.ndarray, worse: np.ndarray, outcome: np.ndarray, *controls: np.ndarray) -> float:
    return spearman(better, outcome, *controls) - spearman(worse, outcome, *controls)


def mean_of(values: Sequence[float]) -> Estimate:
    """Student's interval, which a few seeds need. For paired runs, give their differences."""
    count = len(values)
    mean = float(np.mean(values)) if count else math.nan
    margin = margin_of([(stats.sem(values) ** 2, count - 1)]) if count > 1 else math.nan
    return _estimate(mean, mean - margin, mean + margin, count)


def claim(estimate: Estimate) -> Estimate:
    """That the quantity is above zero."""
    low, high = estimate["interval"]
    return estimate | {"answer": "supported" if low > 0 else "not supported" if high <= 0 else "undecided"}


def all_of(*claims: Estimate) -> str:
    answers = {one["answer"] for one in claims}
    return next(answer for answer in ("not supported", "undecided", "supported") if answer in answers)


def _estimate(value: float, low: float, high: float, count: int) -> Estimate:
    return {"value": float(value), "interval": [float(low), float(high)], "n": count}

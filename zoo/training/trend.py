"""Fit a straight line through validation scores, and measure their noise."""

import math
import statistics
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from ess.reporting.statistics import margin_of

MIN_SCORES = 3  # a line through two has no scatter


class Trend(NamedTuple):
    length: int  # the number of scores
    mean: float
    slope: float  # for each validation
    slope_error: float  # half the width of the slope's 95% interval
    noise: float  # the standard deviation of one score, as far as its neighbours do not share it


def trend_of(scores: Sequence[float]) -> Trend:
    """Fit a line to evenly spaced scores."""
    count = len(scores)
    slope, start = statistics.linear_regression(range(count), scores)
    # A bend or a slow wander widens this scatter and not the noise, so it makes the line less sure.
    scatter = math.sqrt(sum((score - start - slope * n) ** 2 for n, score in enumerate(scores)) / (count - 2))
    standard_error = scatter / math.sqrt(count * (count**2 - 1) / 12)
    changes = [after - before for before, after in pairwise(scores)]
    mean_change = statistics.fmean(changes)
    noise = math.sqrt(sum((change - mean_change) ** 2 for change in changes) / len(changes) / 2)
    return Trend(count, statistics.fmean(scores), slope, margin_of([(standard_error**2, count - 2)]), noise)

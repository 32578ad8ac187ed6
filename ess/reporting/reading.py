"""Give each layer a reading: a verdict, such as saturated or collapsed, on how much of its state it uses.

A reading compares ESS with a fixed state, only at cuts with ample tokens on both sides, so length does not move it.
The state of full attention or of a long convolution grows with the input: any share of it would fall with the length.
"""

import math
from typing import Literal

import torch
from torch import Tensor

from ess.reporting.measurement import Measurement
from ess.reporting.statistics import interval

Reading = Literal["saturated", "collapsed", "neither", "undecided", "too short", "no fixed state", "no state"]

TOKENS_PER_STATE = 2  # on each side of a cut. With fewer, the tokens limit ESS, and not the state


def reading(one: Measurement, saturated: float, collapsed: float) -> Reading:
    if not one.average("ceiling") > 0:
        return "no state"
    if one.state_size is None:
        return "no fixed state"
    if not _is_inner(one).any():
        return "too short"
    low, high = share_of_state(one)
    if low >= saturated:
        return "saturated"
    if not (high <= collapsed or collapsed < low <= high < saturated):
        return "undecided"
    # Both other readings are upper bounds, which must still hold if ESS goes on rising as it does.
    verdict: Reading = "collapsed" if high <= collapsed else "neither"
    return verdict if high + 2 * _rise(one) <= (collapsed if verdict == "collapsed" else saturated) else "too short"


def share_of_state(one: Measurement) -> tuple[float, float]:
    """Return the 95% interval of ESS as a share of the fixed state, which decides the reading.

    Both bounds are NaN where there is no such interval.
    """
    if one.state_size is None or one.window:
        return math.nan, math.nan
    is_inner = _is_inner(one)
    return interval([(one, torch.where(is_inner[:, None], one.entropy, torch.nan) / one.tss[is_inner].mean())])


def _is_inner(one: Measurement) -> Tensor:
    return (one.nearer_side >= TOKENS_PER_STATE * (one.state_size or 0)) & (one.tss > 0)


def _rise(one: Measurement) -> float:
    """Return how much ESS rose, as a share of the state, over the last doubling of the tokens around a cut."""
    ess, most = one.entropy.nanmean(1), one.nearer_side.max()
    nearer, further = (
        ess[(most / (2 * n) < one.nearer_side) & (one.nearer_side <= most / n)].nanmean() for n in (2, 1)
    )
    return float((further - nearer).nan_to_num().clamp(min=0)) / (one.state_size or 1)

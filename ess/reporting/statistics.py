"""Compute the 95% interval of an average over sampled inputs, channels and cuts.

Three variances add up, with Welch and Satterthwaite's degrees of freedom:

    inputs     between the inputs' means. It includes the cuts, where each input has a sample of its own
    channels   between the channels' means, by the share of channels that was left out
    cuts       between neighbouring cuts, where all inputs have one matrix and so one sample
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ess.reporting.measurement import JacobianMeasurement, Measurement

Variance = tuple[float, float]  # of a mean, and its degrees of freedom


def margin_of(variances: Sequence[Variance]) -> float:
    """Return half the width of the 95% interval of a sum of means, by Student's t as in Welch's test."""
    from scipy.special import stdtrit  # imported late, so that using a layer needs only torch

    total = sum(variance for variance, _ in variances)
    spread = sum((variance / total) ** 2 / freedom for variance, freedom in variances) if total else 0
    freedom = max(math.floor(min(1 / spread, 1e6) + 1e-9), 1) if spread > 0 else math.inf
    return float(stdtrit(freedom, 0.975)) * math.sqrt(total)


def interval(layers: Sequence[tuple[Measurement, Tensor]], zeros: int = 0) -> tuple[float, float]:
    """Return the 95% interval of the mean over layers. Each layer comes with its values, (inputs, channels, cuts).

    `zeros` more layers count as 0. The interval is NaN for a single input, or for a single channel of several.
    """
    layers = [(one, values) for one, values in layers if not values.isnan().all()]
    if not layers:
        return (0.0, 0.0) if zeros else (math.nan, math.nan)
    count = len(layers) + zeros
    means = [values.nanmean((1, 2)) for _, values in layers]
    if len({len(own) for own in means} - {1}) > 1:  # the layers do not have the same inputs
        return math.nan, math.nan
    mean = sum(float(own.nanmean()) for own in means) / count
    variances = [_of_mean(torch.stack(torch.broadcast_tensors(*means)).nanmean(0) * len(layers) / count)]
    for one, values in layers:
        if left_out := 1 - len(one.channels) / one.groups:
            variances.append(_of_mean(values.nanmean(2).nanmean(0) * left_out**0.5 / count))
    if by_cuts := [own for one, values in layers if (own := _of_shared_cuts(one, values))]:
        # The layers share the cuts' offset, so their errors add up in full.
        variances.append(((sum(variance**0.5 for variance, _ in by_cuts) / count) ** 2, min(n for _, n in by_cuts)))

    if math.isnan(margin := margin_of(variances)):
        return math.nan, math.nan
    margin += (
        sum(one.estimation_error() * float(own.nanmean()) for (one, _), own in zip(layers, means, strict=True)) / count
    )
    return max(mean - margin, 0.0), mean + margin


def jacobian_interval(one: JacobianMeasurement) -> tuple[float, float]:
    """Return the interval of a layer's total, widened by the error of its estimates. It is NaN for a single input."""
    if math.isnan(margin := margin_of([_of_mean(one.totals.nanmean(1))])):
        return math.nan, math.nan
    margin += one.estimation_error() * one.total()
    return max(one.total() - margin, 0.0), one.total() + margin


def _of_mean(values: Tensor) -> Variance:
    values = values[~values.isnan()]
    return (float(values.var()) / len(values), len(values) - 1) if len(values) > 1 else (math.nan, 1)


def _of_shared_cuts(one: Measurement, values: Tensor) -> Variance | None:
    """Estimate the variance from sampling cuts that all inputs share, or return None if they share no sample.

    It uses successive differences, the usual estimate for a systematic sample.
    """
    if one.input_cuts is None or any(own != one.input_cuts[0] for own in one.input_cuts):
        return None
    curve = values.nanmean((0, 1))
    if len(curve := curve[~curve.isnan()]) < 2:
        return math.nan, 1
    return float(curve.diff().square().mean()) / (2 * len(curve)), len(curve) - 1

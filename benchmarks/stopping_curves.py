"""Simulated validation curves whose truth is known, for `benchmarks.stopping`."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from zoo.scoring.metrics import ACCURACY, LOSS, RMSE, Metric

CAPS = (60, 80, 120, 160)  # in validations, as in the `cpu` suite
# Around a smooth fit, that suite's curves have 3 to 30% of the binomial variance, and a correlation of 0 to 0.7 from
# one validation to the next. The rest of the binomial noise is shared, since the examples are the same.
UNSHARED, PERSISTENCE = (0.03, 0.3), (0.0, 0.7)

Shape = Callable[[np.ndarray, Generator], np.ndarray]  # from the numbers 1 to cap, to the share of the task learned


class Simulated(NamedTuple):
    truth: np.ndarray  # the score on endless data, at each validation
    scores: np.ndarray  # on the validation examples
    baseline: dict[str, float]


def _log_uniform(low: float, high: float, draw: Generator) -> float:
    return float(np.exp(draw.uniform(np.log(low), np.log(high))))


def _leap(t: np.ndarray, draw: Generator) -> np.ndarray:
    return 1 / (1 + np.exp((draw.uniform(0.1, 0.8) * len(t) - t) / draw.uniform(1, 4)))


def flat(t: np.ndarray, draw: Generator) -> np.ndarray:
    return draw.uniform(0.3, 0.8) * (1 - np.exp(-t / draw.uniform(0.5, 2)))


def saturating(t: np.ndarray, draw: Generator) -> np.ndarray:
    return draw.uniform(0.4, 0.98) * (1 - np.exp(-t / _log_uniform(2, len(t) / 2, draw)))


def power_law(t: np.ndarray, draw: Generator) -> np.ndarray:
    return draw.uniform(0.4, 0.98) * (1 - (1 + t / _log_uniform(0.5, 8, draw)) ** -draw.uniform(0.3, 1.5))


def slow_linear(t: np.ndarray, draw: Generator) -> np.ndarray:
    return flat(t, draw) + draw.uniform(0.04, 0.18) * t / len(t)


def leap_from_guessing(t: np.ndarray, draw: Generator) -> np.ndarray:
    return draw.uniform(0.4, 0.98) * _leap(t, draw)


def leap_from_a_plateau(t: np.ndarray, draw: Generator) -> np.ndarray:
    return flat(t, draw) + draw.uniform(0.1, 0.19) * _leap(t, draw)


def overfitting(t: np.ndarray, draw: Generator) -> np.ndarray:
    return flat(t, draw) - draw.uniform(0.02, 0.1) * t / len(t)


SHAPES: dict[str, Shape] = {
    shape.__name__.replace("_", " "): shape
    for shape in (saturating, power_law, slow_linear, leap_from_guessing, leap_from_a_plateau, flat, overfitting)
}


def learning(shape: Shape, metric: Metric, examples: int, draw: Generator) -> Simulated:
    """Simulate a run that learns. An error starts at 1, and an accuracy at the chance of one class in 2, 5 or 10."""
    learned = shape(np.arange(1, draw.choice(CAPS) + 1), draw)
    luck = _luck_of_examples(len(learned), examples, draw.uniform(*UNSHARED), draw)
    if metric is ACCURACY:
        chance = 1 / draw.choice([2, 5, 10])
        truth = chance + (1 - chance) * learned
        return Simulated(truth, (luck < truth[:, None]).mean(1), {"examples": examples, "guessing": chance})
    truth, errors = 1 - 0.8 * learned, -np.log1p(-luck).mean(1)  # each example's error is exponential, with mean 1
    if metric is LOSS:
        return Simulated(truth, truth * errors, {"examples": examples})
    return Simulated(truth, truth * errors**0.5, {"examples": examples, RMSE.baseline: errors[0] ** 0.5})


def random_labels(metric: Metric, examples: int, draw: Generator) -> Simulated:
    """Simulate a run with nothing to learn. Nothing holds its answers in place, so any share of them may change."""
    cap = draw.choice(CAPS)
    luck = _luck_of_examples(cap, examples, draw.uniform(UNSHARED[0], 1), draw)
    if metric is ACCURACY:
        classes = draw.choice([2, 5, 10])
        labels = draw.integers(classes, size=examples)
        baseline = {"examples": examples, "guessing": np.bincount(labels).max() / examples}
        return Simulated(np.full(cap, 1 / classes), ((luck * classes).astype(int) == labels).mean(1), baseline)
    targets, predictions = draw.normal(size=examples), draw.uniform(0, 2) * (luck - 0.5)
    scores = ((predictions - targets) ** 2).mean(1) ** 0.5
    return Simulated(np.ones(cap), scores, {"examples": examples, RMSE.baseline: targets.std()})


def _luck_of_examples(validations: int, examples: int, unshared: float, draw: Generator) -> np.ndarray:
    """Return (validations, examples), uniform from 0 to 1. A share of the examples draws anew now and then."""
    is_drawn = draw.random((validations, examples)) > draw.uniform(*PERSISTENCE)
    is_drawn[:, round(unshared * examples) :] = False
    last_drawn = np.maximum.accumulate(is_drawn * np.arange(validations)[:, None])
    return np.take_along_axis(draw.random((validations, examples)), last_drawn, axis=0)

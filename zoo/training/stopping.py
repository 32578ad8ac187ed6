"""Decide when a run stops early, and which weights it keeps. `history` has a row for each validation.

The rule reads only the history and never `max_steps`, so a run that is resumed or extended stops where an unbroken one
does. `benchmarks/stopping.py` measures how often it is wrong, and what it costs.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from zoo.scoring.metrics import Metric, merit, primary_metric
from zoo.settings.schema import TrainerOptions
from zoo.training.optimizer import warmup_steps
from zoo.training.trend import MIN_SCORES, Trend, trend_of

History = Sequence[Mapping[str, Any]]
Baseline = Mapping[str, float]  # the number of validation examples, and what guessing scores on them
Ending = Literal["solved", "levelled off", "nearly flat", "at guessing"]  # the last two go on to the cap

LOOK_AHEAD = 10  # a gain must be ruled out over this many times `trainer.patience` validations
NOISE_MARGIN = 3.5  # standard deviations of one validation: a smaller gain is lost in the noise
CLEAR_FALL = 3  # times the slope's error
WANDER = 5  # margins, by which the score of a model that has learned nothing may drift


def has_reached_target(history: History, options: TrainerOptions) -> bool:
    """Test whether the last validation met `trainer.target_accuracy`."""
    if options.target_accuracy is None or not history:
        return False
    return history[-1]["validation"].get("accuracy", 0) >= options.target_accuracy


def has_levelled_off(
    history: History, options: TrainerOptions, baseline: Baseline, targets_per_example: float = 1
) -> bool:
    """Test whether the run has learned something, and its recent scores rule out a further gain."""
    return is_flat(history, options) and not is_at_guessing(history, baseline, targets_per_example)


def is_flat(history: History, options: TrainerOptions) -> bool:
    """Test whether even the steepest line that fits the recent scores gains too little to wait for.

    Noise widens the range of lines that fit, so a noisy run needs more validations than a smooth one.
    """
    trend = _recent_trend(history, options)
    if trend is None or options.patience is None:
        return False
    metric = _metric_of(history)
    gain = metric.merit(trend.slope)
    if gain < -CLEAR_FALL * trend.slope_error:
        return True
    steepest = max(gain, 0) + trend.slope_error  # a slight fall may be luck, and so earns nothing
    horizon = max(LOOK_AHEAD * options.patience, len(history))
    return steepest * horizon <= max(metric.margin(trend.mean), NOISE_MARGIN * trend.noise)


def is_at_guessing(history: History, baseline: Baseline, targets_per_example: float = 1) -> bool:
    """Test whether no validation beat the baseline by more than luck. Runs can sit at guessing and then leap."""
    metric = _metric_of(history)
    best = metric.best(row["validation"][metric.name] for row in history)
    return metric.is_guessing(best, baseline, answers=baseline["examples"] * targets_per_example)


def ending(
    history: History, options: TrainerOptions, baseline: Baseline, targets_per_example: float = 1
) -> Ending | None:
    """Say how a run stands at its last validation. None means that it is still rising, or too short to tell."""
    if has_reached_target(history, options):
        return "solved"
    if has_levelled_off(history, options, baseline, targets_per_example):
        return "levelled off"
    if (trend := _recent_trend(history, options)) is None:
        return None
    metric = _metric_of(history)
    gained, margin = metric.merit(trend.slope) * (trend.length - 1), max(metric.margin(trend.mean), trend.noise)
    if is_at_guessing(history, baseline, targets_per_example):
        return "at guessing" if gained <= WANDER * margin else None
    return "nearly flat" if gained <= margin else None


def history_of(curve: Iterable[tuple[int, float]], metric: Metric) -> History:
    """Turn a recorded curve of steps and scores, as a leaderboard holds it, into a history."""
    return [{"step": step, "validation": {metric.name: score}} for step, score in curve]


def stopping_step(history: History, options: TrainerOptions, baseline: Baseline) -> int | None:
    """Replay a history, and return the step at which it levels off. None means that the run would go on."""
    for count, row in enumerate(history, start=1):
        if has_levelled_off(history[:count], options, baseline):
            return row["step"]
    return None


def kept_row(history: History, options: TrainerOptions) -> Mapping[str, Any]:
    """Return the validation whose weights the run tests and saves."""
    return max(history, key=lambda row: merit(row["validation"])) if options.keep == "best" else history[-1]


def _recent_trend(history: History, options: TrainerOptions) -> Trend | None:
    """Fit a line to the later half of the validations, or return None if there are too few.

    The line spans at least the patience. It leaves out the warm-up, whose learning rate is too low to tell anything.
    """
    if options.patience is None:
        return None
    warm, least = warmup_steps(options), max(options.patience + 1, MIN_SCORES)
    rows = [row for row in history if row["step"] >= warm]
    if len(rows) < least:
        return None
    name = _metric_of(history).name
    return trend_of([row["validation"][name] for row in rows[-max(least, len(rows) // 2) :]])


def _metric_of(history: History) -> Metric:
    return primary_metric(history[-1]["validation"])

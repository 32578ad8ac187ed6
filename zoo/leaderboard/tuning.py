"""Choose a learning rate. The choice depends only on the trials so far, so a suite can continue anywhere."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from zoo.leaderboard.records import Finished, Record
from zoo.scoring.metrics import merit
from zoo.settings.schema import TrainerOptions

ROUNDS = (0.5, 1, 2)  # where each ends, as a multiple of the steps that the patience spans
HOPELESS = 3  # margins behind the leader: 3 points of accuracy, or 6% of an error
MAX_ADDED = 2  # rates, beyond an end of the grid

# The record of a rate's trial, if that has taken so many steps or ended before.
TrialAt = Callable[[float, int], Record | None]


class Tuning(NamedTuple):
    steps: dict[float, int]  # for each rate that is tried, how far
    lr: float | None  # None while a trial is owed, if all diverged, or if the cell is skipped


def best_at_the_end(lrs: Sequence[float], steps: int, trial_at: TrialAt) -> Tuning:
    """Choose the rate with the best final score. Under a fixed budget, a schedule's early steps say little of that."""
    records = {lr: trial_at(lr, steps) for lr in lrs}
    merits = {lr: merit(trial.validation) for lr, trial in records.items() if isinstance(trial, Finished)}
    best = None if None in records.values() else max(merits, key=merits.__getitem__, default=None)
    return Tuning(dict.fromkeys(lrs, steps), best)


def rounds_for(options: TrainerOptions) -> list[int]:
    """Return the steps at which rates are compared. `max_steps` only caps them, so raising it keeps the trials."""
    assert options.patience is not None
    ends = (math.ceil(share * options.patience) * options.eval_every for share in ROUNDS)
    return sorted({min(steps, options.max_steps) for steps in ends})


def tune(lrs: Sequence[float], rounds: Sequence[int], trial_at: TrialAt) -> Tuning:
    """Race the rates, and race again with one more while the winner is at an end of the grid."""
    grid, (lower, higher) = sorted(lrs), beyond(lrs)
    steps: dict[float, int] = {}
    while True:
        race = _race(grid, rounds, trial_at, centre=statistics.geometric_mean(lrs))
        steps |= {lr: max(needed, steps.get(lr, 0)) for lr, needed in race.steps.items()}
        if race.lr == grid[0] and lower:
            grid.insert(0, lower.pop(0))
        elif race.lr == grid[-1] and higher:
            grid.append(higher.pop(0))
        else:
            return Tuning(steps, race.lr)


def beyond(lrs: Sequence[float]) -> tuple[list[float], list[float]]:
    """Return the rates that may be added below and above a grid, nearest first.

    A grid of two rates gets none, since its winner is always at an end.
    """
    if len(lrs) < 3:
        return [], []

    def onwards(inner: float, end: float) -> list[float]:
        return [float(f"{end * (end / inner) ** n:.3g}") for n in range(1, MAX_ADDED + 1)]

    grid = sorted(lrs)
    return onwards(grid[1], grid[0]), onwards(grid[-2], grid[-1])


def _race(grid: Sequence[float], rounds: Sequence[int], trial_at: TrialAt, centre: float) -> Tuning:
    steps: dict[float, int] = {}
    left = list(grid)
    for end in rounds:
        steps |= dict.fromkeys(left, end)
        records = {lr: trial_at(lr, end) for lr in left}
        trials = {lr: record for lr, record in records.items() if isinstance(record, Finished)}
        if None in records.values() or not trials:
            return Tuning(steps, None)
        left = _contenders(trials, end, centre)
        if len(left) == 1:
            break
    return Tuning(steps, left[0])


def _contenders(trials: Mapping[float, Finished], end: int, centre: float) -> list[float]:
    """Return the rates that are not hopeless at the step `end`, best first.

    Of rates that cannot be told apart, the best is the one nearest to `centre`. So noise does not widen a grid.
    """
    by_distance = sorted(trials, key=lambda lr: abs(math.log(lr / centre)))
    if solved := [lr for lr in by_distance if trials[lr].ending == "solved" and trials[lr].steps <= end]:
        return [min(solved, key=lambda lr: trials[lr].steps)]
    any_trial = trials[by_distance[0]]
    metric = any_trial.metric
    scores = {lr: metric.best(value for step, value in trial.curve if step <= end) for lr, trial in trials.items()}
    best = metric.best(scores.values())
    # On a steep curve a few points are only a few steps, so the lead that counts is that of the validation before.
    earlier = [value for trial in trials.values() for step, value in trial.curve if step < end]
    lead = metric.best(earlier) if earlier else best

    def within(margins: int, of: float) -> list[float]:
        one_example = 1 / any_trial.validation["examples"] if metric.is_share else 0
        reach = margins * max(metric.margin(of), one_example)
        return [lr for lr in by_distance if metric.merit(of - scores[lr]) <= reach]

    if metric.is_guessing(best, any_trial.validation):  # any of them may still leap
        return list(dict.fromkeys(within(HOPELESS, of=best) + by_distance))
    return list(dict.fromkeys(within(1, of=best) + within(HOPELESS, of=lead)))
